const MOST_PANEL_ROWS = 10;

/** Fills the panel with what is known of the chosen type. */
function drawPanel(page) {
  const { data, types } = page, name = types.labels[page.type];
  const link = (text, onclick) => element("button", { className: "link", onclick }, text);

  /** A cell's text, in which genes, axes and types that the map can show are links. */
  function linked(text, heading, title) {
    const axis = data.columns.findIndex((column) => column.group === "State" &&
      [`State: axis ${text}`, `State: ${text} axis`].includes(column.name));
    if (/axis$/i.test(heading) && axis >= 0) return [link(text, () => page.colour(axis))];
    if (/^(Nearest|Runs into)$/.test(heading) && types.labels.includes(text)) {
      return [link(text, () => page.choose(types.labels.indexOf(text)))];
    }
    if (text === BLANK || /up$|down$/.test(heading) || !/gene|^(feature|high|low)/i.test(heading)) return [text];
    // A protein that bears its gene's name is on the map as "CD4 (protein)".
    const modality = (/ in (.+)$/.exec(heading) ?? / in (.+)$/.exec(title))?.[1];
    const onMap = (gene) => (page.genes.has(`${gene} (${modality})`) ? `${gene} (${modality})` : gene);
    return (page.genes.has(onMap(text)) ? [text] : text.split(", ")).flatMap((gene, i, all) => [" ", element("span", { className: "whole" },
      link(gene, () => page.showGene(onMap(gene))), i + 1 < all.length ? "," : "")]);
  }

  function facts({ header, title }, row) {
    return element("dl", { className: header.includes("Axis") ? "programme" : "" }, ...header.flatMap((heading, i) => (!i || row[i] === BLANK || /^(Markers|High|Low)\b/.test(heading) ? [] :
      element("div", {}, element("dt", {}, heading), element("dd", {}, ...linked(row[i], heading, title))))));
  }

  function grid({ header, numeric, title }, rows) {
    const line = (tag, content) => element("tr", {}, ...header.map((_, i) =>
      element(tag, { className: numeric[i] ? "number" : "" }, ...content(i))).slice(1));
    return element("table", {}, element("thead", {}, line("th", (i) => [header[i]])),
      element("tbody", {}, ...rows.map((row) => line("td", (i) => linked(row[i], header[i], title)))));
  }

  function makeUp([column, byType]) {
    const { labels } = data.columns.findLast((each) => each.name === column);
    const shares = byType[page.type];
    const piece = ([code, share]) =>
      element("span", { style: `width: ${100 * share}%; background: ${colourOf(code)}` });
    const entry = ([code, share]) =>
      element("span", {}, swatch(code), `${labels[code] ?? "none"} (${Math.round(100 * share)}%)`);
    return element("div", {},
      element("div", { className: "note" }, column),
      element("div", { className: "bar" }, ...shares.map(piece)),
      element("div", { className: "shares" }, ...shares.filter(([, s]) => s >= 0.005).map(entry)));
  }

  const parts = [];
  const isMarkers = ({ title }) => title.startsWith("Markers");
  const [first, ...others] = data.tables.filter((table) => table.in_panel);
  for (const table of [first, ...others.sort((a, b) => isMarkers(b) - isMarkers(a))]) {
    const rows = table.rows.filter((row) => row[0] === name), shown = rows.slice(0, MOST_PANEL_ROWS);
    if (!rows.length) continue;
    const heading = table === first ? `Type ${name}` : table.title;
    const more = rows.length > shown.length ? ` (the first ${shown.length} of ${rounded(rows.length)})` : "";
    parts.push(element("details", {}, element("summary", {}, element("h4", {}, heading + more)), table.caption));
    const isWide = table === first || table.header.length > 7 || table.header.includes("Axis");
    parts.push(...(isWide ? shown.map((row) => facts(table, row)) : [grid(table, shown)]));
  }
  const bars = Object.entries(data.makeUp).map(makeUp);
  if (bars.length) parts.push(element("h4", {}, "Make-up"), ...bars);
  byId("panel").replaceChildren(...parts);
}
