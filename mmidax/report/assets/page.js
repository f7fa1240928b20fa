/** The controls hold the reader's choices, and all else is drawn from them. */
async function main() {
  const data = await unpacked(byId("data").textContent).json(), types = data.columns[0];
  const { genes, nLevels, note } = JSON.parse(byId("genes").textContent);
  const page = { data, types, genes: new Map(genes.map((gene) => [gene.name, gene])) };
  const map = cellMap(page), tree = byId("tree") && typeTree(page);
  const geneNames = [...page.genes.keys()].sort(), programmes = new Map(data.programmes);
  const controls = ["colour", "gene", "view", "type"].map(byId);
  let latest = 0;

  const axisOf = (name) => name.replace("State: ", "");
  const programmeOn = (name) => (!data.programmes ? "" :
    ` (${programmes.get(types.labels[page.type])?.[name.replace("State: axis ", "")] ?? "may be noise"})`);
  page.axisName = ({ name }) => `${axisOf(name)} of type ${shortened(types.labels[page.type])}${programmeOn(name)}`;

  async function typedGene() {
    const typed = byId("gene").value.trim(), lower = typed.toLowerCase();
    const gene = page.genes.get(typed) ??
      page.genes.get(geneNames.find((name) => name.toLowerCase() === lower));
    byId("gene-note").value = gene || !typed ? "" :
      `${typed} is not on this page. To add it, run mmidax report with --gene ${typed}`;
    if (!gene) return;
    const [low, high] = gene.limits, levels = new Uint8Array(await unpacked(gene.levels).arrayBuffer());
    const values = Array.from(levels, (i) => (i < nLevels ? low + (i * (high - low)) / (nLevels - 1) : null));
    return { group: "Genes", name: gene.name + note, values };
  }

  /** The browser's Back restores this. */
  page.remember = () => history.replaceState(
    { values: controls.map(({ value }) => value), highlight: page.highlight, zoom: page.zoom }, "");

  async function update({ reveal = false } = {}) {
    const turn = ++latest, isNewType = page.type !== byId("type").selectedIndex;
    const column = data.columns[byId("colour").selectedIndex];
    page.type = byId("type").selectedIndex;
    page.highlight = byId("highlight").checked;
    if (isNewType) {
      drawPanel(page);
      for (const axis of document.querySelectorAll("[label=State] option")) axis.text = axis.value + programmeOn(axis.value);
    }
    const gene = byId("gene").value && (await typedGene());
    if (turn !== latest) return;
    if (!byId("gene").value) byId("gene-note").value = "";
    byId("colour").classList.toggle("unused", Boolean(gene));
    page.column = gene || column;
    await map.draw(reveal);
    page.remember();
  }

  page.choose = (code, scroll = false) => {
    byId("type").selectedIndex = code;
    byId("highlight").checked = true;
    update({ reveal: true });
    tree?.reveal();
    if (!scroll) return;
    byId("type").focus({ preventScroll: true });
    byId("explore").scrollIntoView();
  };
  page.restore = ({ type, highlight }) => {
    byId("type").selectedIndex = type;
    byId("highlight").checked = highlight;
    update();
  };
  page.colour = (index) => {
    byId("colour").selectedIndex = index;
    page.showGene("");
  };
  page.showGene = (name) => {
    byId("gene").value = name;
    update();
  };

  for (const label of new Set(data.columns.map((column) => column.group))) {
    const own = data.columns.filter((column) => column.group === label);
    byId("colour").append(element("optgroup", { label }, ...own.map(({ name }) => option(name))));
  }
  byId("gene-names").append(...geneNames.map(option));
  byId("gene").placeholder = genes[0]?.name ?? "";
  byId("type").append(...types.labels.map(option));
  if (history.state) {
    controls.forEach((control, i) => (control.value = history.state.values[i]));
    for (const control of controls) if (control.selectedIndex < 0) control.selectedIndex = 0;
    byId("highlight").checked = history.state.highlight;
    page.zoom = history.state.zoom;
  }
  byId("colour").onchange = ({ target }) => page.colour(target.selectedIndex);
  byId("type").onchange = ({ target }) => page.choose(target.selectedIndex);
  byId("highlight").onchange = byId("view").onchange = byId("gene").oninput = () => update();
  letFingersScroll();
  onhashchange = page.remember;
  onkeydown = (event) => {
    if (!["Enter", " "].includes(event.key) || !event.target.matches("tr, #tree *")) return;
    event.preventDefault();
    event.target.dispatchEvent(new MouseEvent("click", { bubbles: true }));
  };
  document.querySelectorAll("figure.table").forEach((figure, i) => searchableTable(figure, data.tables[i], page));
  document.querySelectorAll("figure.plot").forEach((figure, i) => lazyPlot(figure, data.plots[i]));
  await update();
  map.listen();
  document.body.dataset.ready = "true";
}

main();
