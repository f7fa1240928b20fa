const MOST_NAMES = 60;
// Beyond this, dots need WebGL. A browser without it gets this many.
const MOST_SVG_POINTS = 6000;
const SEQUENTIAL = [[0, "#d9dee4"], [0.35, "#f3a45c"], [0.7, "#c2412d"], [1, "#4f0d2b"]];
const DIVERGING = [[0, "#1d5c9c"], [0.5, "#e4e4e4"], [1, "#b3261e"]];

/** The map of cells. `page` is the state that it shares with the panel and the tree. */
function cellMap(page) {
  const { data, types } = page, map = byId("map"), tooltip = byId("tooltip");
  // A fixed shuffle, so that no type or batch is always on top.
  const scatter = (cell) => Math.imul(cell + 1, 2654435761) >>> 0;
  const everyCell = data.cells.map((_, cell) => cell);
  const isLarge = everyCell.length > MOST_SVG_POINTS;
  const hasWebGL = isLarge && document.createElement("canvas").getContext("webgl") !== null;
  const states = data.columns.filter((column) => column.group === "State").slice(1, 3);
  const views = [...data.views];
  if (states.length === 2) {
    views.push({ name: "State of the type", x: states[0].values, y: states[1].values, axes: states });
  }
  byId("view").append(...views.map((view) => new Option(view.name)));
  byId("view").onchange = draw;

  function points(view) {
    let all = (view.cells ?? everyCell).map((cell, i) => ({ cell, x: view.x[i], y: view.y[i] }));
    if (view.axes) all = all.filter(({ cell }) => types.values[cell] === page.type);
    all.sort((a, b) => scatter(a.cell) - scatter(b.cell));
    if (hasWebGL || all.length <= MOST_SVG_POINTS) return all;
    // Each type's first few cells are kept, and the others as far as there is room.
    const seen = types.labels.map(() => 0), few = MOST_SVG_POINTS / 2 / seen.length;
    return all.filter(({ cell }, i) => seen[types.values[cell]]++ < few || i < MOST_SVG_POINTS / 2);
  }

  function colourAxis(column) {
    const sorted = Float64Array.from(column.values.filter((value) => value !== null)).sort();
    const tail = Math.floor(sorted.length / 200);
    const isState = column.group === "State";
    const [cmin, cmax] = isState ? [sorted[tail], sorted.at(-1 - tail)] : [sorted[0], sorted.at(-1)];
    const colorbar = { thickness: 12, len: 0.5, title: { text: escaped(column.name), side: "right" } };
    return { cmin, cmax, colorbar, colorscale: isState ? DIVERGING : SEQUENTIAL };
  }

  function trace(some, opacity, size, isBlank) {
    const { labels, values } = page.column;
    const marker = { size, opacity, color: MISSING };
    if (!isBlank) {
      marker.color = some.map(({ cell }) => (labels ? colourOf(values[cell]) : values[cell]));
      if (!labels) marker.coloraxis = "coloraxis";
    }
    const [x, y, customdata] = ["x", "y", "cell"].map((name) => some.map((point) => point[name]));
    const type = hasWebGL ? "scattergl" : "scatter";
    return { type, mode: "markers", hoverinfo: "none", x, y, customdata, marker };
  }

  /** Each label on the middle of its cells: all of a few, or else that of the chosen type. */
  function names(all) {
    const isFew = page.column.labels?.length <= MOST_NAMES;
    const { labels, values } = isFew ? page.column : types, groups = new Map();
    for (const point of all) {
      const code = values[point.cell];
      if (code < 0 || !(isFew || (page.highlight && code === page.type))) continue;
      (groups.get(code) ?? groups.set(code, []).get(code)).push(point);
    }
    if (isFew && page.column.group !== "Results") return [];
    return [...groups].map(([code, own]) => {
      const [x, y] = ["x", "y"].map((a) => own.map((p) => p[a]).sort((u, v) => u - v)[own.length >> 1]);
      const text = escaped(labels[code].length > 24 ? `${labels[code].slice(0, 23)}…` : labels[code]);
      return { x, y, text, showarrow: !isFew, bgcolor: "rgba(255, 255, 255, 0.75)", borderpad: 1 };
    });
  }

  function legend() {
    const labels = page.column.labels ?? [];
    const entries = labels.slice(0, MOST_NAMES).map((name, code) =>
      page.column === types
        ? element("button", { onclick: () => page.choose(code) }, swatch(code), name)
        : element("span", {}, swatch(code), name));
    if (labels.length > MOST_NAMES) entries.push(`and ${labels.length - MOST_NAMES} more`);
    byId("legend").replaceChildren(...entries);
  }

  function draw() {
    const view = views[byId("view").selectedIndex], all = points(view), column = page.column;
    if (column.group === "Genes") all.sort((a, b) => column.values[a.cell] - column.values[b.cell]);
    const size = Math.min(8, Math.max(3, 280 / Math.sqrt(all.length)));
    const isFront = ({ cell }) => !page.highlight || types.values[cell] === page.type;
    const isBlank = ({ cell }) => column.values[cell] === null;
    const known = all.filter((point) => !isBlank(point));
    const traces = [
      trace(all.filter(isBlank), 0.4, size, true),
      trace(known.filter((point) => !isFront(point)), 0.2, size, column === types),
      trace(known.filter(isFront), 0.9, page.highlight ? Math.max(size, 6) : size, false),
    ];
    const axis = (i) => view.axes
      ? { title: { text: view.axes[i].name }, automargin: true, zeroline: false }
      : { visible: false };
    const layout = {
      ...PLOT_LAYOUT,
      xaxis: axis(0),
      yaxis: { ...axis(1), scaleanchor: "x" },
      annotations: view.axes ? [] : names(all),
      coloraxis: column.labels ? {} : colourAxis(column),
      showlegend: false,
      uirevision: view.name + (view.axes ? page.type : ""),
    };
    legend();
    return Plotly.react(map, traces, layout, { ...PLOT_CONFIG, responsive: true, scrollZoom: true });
  }

  function hover({ points: [{ customdata: cell }], event }) {
    const lines = [...new Set([types, page.column])].map(({ name, labels, values }) =>
      `${name}: ${(labels ? labels[values[cell]] : values[cell]) ?? "none"}`);
    tooltip.textContent = [data.cells[cell], ...lines].join("\n");
    tooltip.style = `left: ${event.clientX + 14}px; top: ${event.clientY + 14}px`;
    tooltip.hidden = false;
  }

  async function start() {
    await draw();
    map.on("plotly_hover", hover);
    map.on("plotly_unhover", () => (tooltip.hidden = true));
    map.on("plotly_click", ({ points: [point] }) => page.choose(types.values[point.customdata]));
  }

  return { start, draw };
}
