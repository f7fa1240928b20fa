/** Searches and sorts all the rows of a table, of which the page shows the first. */
function searchableTable(figure, { header, numeric, rows, file }, page) {
  const [body, search, only, status] = ["tbody", "input", "select", "output"].map((tag) =>
    figure.querySelector(tag));
  const headings = [...figure.querySelectorAll("th")], isOfTypes = header[0] === "Type";
  const collator = new Intl.Collator("en", { numeric: true });

  function describe(nFound) {
    const nShown = body.rows.length, elsewhere = file ? ` The run's ${file} has the full table.` : "";
    status.value = nFound > nShown ? `${rounded(nShown)} of ${rounded(nFound)} rows are shown. Search for others.`
      : nFound ? "" : `No row holds “${search.value.trim()}”.${elsewhere}`;
  }

  function draw() {
    const wanted = search.value.trim().toLowerCase();
    const found = rows.filter((row) => (!only.selectedIndex || row[0] === only.value) &&
      row.some((text) => text.toLowerCase().includes(wanted)));
    body.replaceChildren(...found.slice(0, figure.dataset.most).map((row) =>
      element("tr", isOfTypes ? { tabIndex: 0 } : {}, ...header.map((_, i) =>
        element("td", { className: numeric[i] ? "number" : "" }, row[i])))));
    describe(found.length);
  }

  headings.forEach((heading, i) => (heading.onclick = () => {
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    const number = (text) => parseFloat(text.replaceAll(",", ""));
    const order = numeric[i] ? (a, b) => number(a) - number(b) || 0 : collator.compare;
    for (const other of headings) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    rows = rows.toSorted((a, b) => (a[i] === BLANK) - (b[i] === BLANK) || sign * order(a[i], b[i]));
    draw();
  }));
  search.oninput = only.onchange = draw;
  describe(rows.length);
  if (!isOfTypes) return;
  const present = new Set(rows.map((row) => row[0]));
  only.hidden = present.size === rows.length;
  if (!only.hidden) only.append(...page.types.labels.filter((name) => present.has(name)).map(option));
  body.onclick = ({ target }) => {
    const text = (heading) => target.closest("tr")?.cells[header.indexOf(heading)]?.textContent;
    const type = page.types.labels.indexOf(text("Type"));
    if (type < 0 || !getSelection().isCollapsed) return;
    if (text("Gene")) page.showGene(text("Gene"));
    page.choose(type, true);
  };
}

/** A plot is drawn when it comes near the window, so that the page opens at once. */
function lazyPlot(figure, choices) {
  const select = figure.querySelector("select"), drawing = figure.querySelector(".drawing");
  select.onchange = () => {
    const { data, layout } = structuredClone(choices[select.selectedIndex]);
    Plotly.newPlot(drawing, data, { ...PLOT_LAYOUT, width: 820, height: 340, ...layout }, PLOT_CONFIG);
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
