/** Fills the panel with what is known of the chosen type. */
function drawPanel(page) {
  const { data, types } = page, name = types.labels[page.type];
  const link = (text, onclick) => element("button", { className: "link", onclick }, text);

  /** A cell's text, in which genes, axes and types that the map can show are links. */
  function linked(text, heading) {
    const axis = data.columns.find((column) => column.group === "State" &&
      [`State: axis ${text}`, `State: ${text} axis`].includes(column.name));
    if (/axis$/i.test(heading) && axis) return [link(text, () => page.colour(axis))];
    if (/^(Nearest|Runs into)$/.test(heading) && types.labels.includes(text)) {
      return [link(text, () => page.choose(types.labels.indexOf(text)))];
    }
    if (!/gene/i.test(heading)) return [text];
    return text.split(", ").flatMap((gene, i, all) => [" ", element("span", { className: "whole" },
      page.genes.has(gene) ? link(gene, () => page.colourByGene(gene)) : gene,
      i + 1 < all.length ? "," : "")]);
  }

  function facts({ header }, row) {
    const pairs = row.map((text, i) => [header[i], text]).filter(([, text]) => text !== "–");
    return element("dl", {}, ...pairs.map(([heading, text]) => element("div", {},
      element("dt", {}, heading), element("dd", {}, ...linked(text, heading)))));
  }

  function grid({ header, numeric }, rows) {
    const style = (i) => ({ className: numeric[i] ? "number" : "" });
    const line = (row) => element("tr", {}, ...row.map((text, i) =>
      element("td", style(i), ...linked(text, header[i]))));
    return element("table", {},
      element("thead", {}, element("tr", {}, ...header.map((h, i) => element("th", style(i), h)))),
      element("tbody", {}, ...rows.map(line)));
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
  for (const table of data.panel.filter((each) => Object.hasOwn(each.rows, name))) {
    const rows = table.rows[name], isWide = table.title === "Evidence" || table.header.length > 5;
    parts.push(element("h4", { title: table.caption }, table.title));
    parts.push(...(isWide ? rows.map((row) => facts(table, row)) : [grid(table, rows)]));
  }
  const bars = Object.entries(data.makeUp).map(makeUp);
  if (bars.length) parts.push(element("h4", {}, "Make-up"), ...bars);
  byId("panel").replaceChildren(...parts);
}
