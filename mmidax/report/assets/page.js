function sortableTable(figure, page) {
  const table = figure.querySelector("table"), body = table.tBodies[0], rows = [...body.rows];
  const headings = [...table.tHead.rows[0].cells], collator = new Intl.Collator("en", { numeric: true });
  headings.forEach((heading, column) => (heading.onclick = () => {
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    const text = (row) => row.cells[column].textContent;
    const number = (row) => parseFloat(text(row).replaceAll(",", ""));
    const order = heading.classList.contains("number")
      ? (a, b) => number(a) - number(b) || 0
      : (a, b) => collator.compare(text(a), text(b));
    for (const other of headings) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const blankLast = (a, b) => (text(a) === "–") - (text(b) === "–");
    body.replaceChildren();
    body.append(...rows.toSorted((a, b) => blankLast(a, b) || sign * order(a, b)));
  }));
  figure.querySelector("input").oninput = ({ target }) => {
    const wanted = target.value.trim().toLowerCase();
    for (const row of rows) {
      row.hidden = ![...row.cells].some((cell) => cell.textContent.toLowerCase().includes(wanted));
    }
  };
  if (headings[0].textContent !== "Type") return;
  table.className = "of-types";
  body.onclick = ({ target }) => {
    const code = page.types.labels.indexOf(target.closest("tr")?.cells[0].textContent);
    if (code >= 0 && getSelection().isCollapsed) page.choose(code, true);
  };
}

/** A plot is drawn when it comes near the window, so that the page opens at once. */
function lazyPlot(figure, choices) {
  const select = figure.querySelector("select"), drawing = figure.querySelector(".drawing");
  select.onchange = () => {
    const { data, layout } = structuredClone(choices[select.selectedIndex]);
    const size = { width: Math.min(layout.width ?? 820, Math.max(drawing.clientWidth, 700)) };
    Plotly.newPlot(drawing, data, { ...PLOT_LAYOUT, height: 340, ...layout, ...size }, PLOT_CONFIG);
  };
  if (!choices.length) return;
  drawing.style.minHeight = `${choices[0].layout.height ?? 340}px`;
  const observer = new IntersectionObserver((entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    observer.disconnect();
    select.onchange();
  }, { rootMargin: "300px" });
  observer.observe(drawing);
}

async function main() {
  const data = await unpacked(byId("data").textContent).json(), types = data.columns[0];
  const { genes, nLevels, note } = JSON.parse(byId("genes").textContent);
  const page = { data, types, type: 0, highlight: false, column: types };
  page.genes = new Map(genes.map((gene) => [gene.name, gene]));
  const map = cellMap(page), tree = byId("tree") && typeTree(page);

  page.choose = (code, scroll = false) => {
    byId("type").selectedIndex = page.type = code;
    byId("highlight").checked = page.highlight = true;
    drawPanel(page);
    tree?.reveal();
    map.draw();
    if (scroll) byId("explore").scrollIntoView();
  };
  page.colour = (column) => {
    page.column = column;
    byId("colour").selectedIndex = data.columns.indexOf(column);
    byId("gene").value = column.gene ?? "";
    map.draw();
  };
  page.colourByGene = async (gene) => {
    const { limits: [low, high], levels } = page.genes.get(gene);
    const steps = Array.from({ length: nLevels }, (_, level) =>
      Number((low + (level * (high - low)) / (nLevels - 1)).toPrecision(3)));
    const bytes = new Uint8Array(await unpacked(levels).arrayBuffer());
    const values = Array.from(bytes, (level) => steps[level] ?? null);
    page.colour({ group: "Genes", gene, name: gene + note, values });
  };

  for (const label of new Set(data.columns.map((column) => column.group))) {
    const own = data.columns.filter((column) => column.group === label);
    byId("colour").append(element("optgroup", { label }, ...own.map(({ name }) => new Option(name))));
  }
  const geneNames = [...page.genes.keys()].sort();
  byId("gene-names").append(...geneNames.map((name) => new Option(name, name)));
  byId("gene").disabled = !genes.length;
  byId("gene").placeholder = genes[0]?.name ?? "needs --input";
  byId("type").append(...types.labels.map((name) => new Option(name)));
  byId("colour").onchange = ({ target }) => page.colour(data.columns[target.selectedIndex]);
  byId("type").onchange = ({ target }) => page.choose(target.selectedIndex);
  byId("highlight").onchange = ({ target }) => { page.highlight = target.checked; map.draw(); };
  byId("gene").oninput = ({ target }) => page.genes.has(target.value) && page.colourByGene(target.value);
  byId("gene").onchange = ({ target }) => {
    const typed = target.value.trim().toLowerCase();
    const gene = geneNames.find((name) => name.toLowerCase() === typed);
    if (!typed) page.colour(page.column.gene ? types : page.column);
    else if (!gene) byId("legend").textContent = `${target.value} is not among this page's genes.`;
    else if (!page.genes.has(target.value)) page.colourByGene(gene);
  };
  for (const figure of document.querySelectorAll("figure.table")) sortableTable(figure, page);
  document.querySelectorAll("figure.plot").forEach((figure, i) => lazyPlot(figure, data.plots[i]));
  drawPanel(page);
  await map.start();
  document.body.dataset.ready = "true";
}

main();
