const MOST_NAMES = 60;
// Beyond this, dots need WebGL. A browser without it gets this many.
const MOST_SVG_POINTS = 6000;
const DOUBLE_CLICK_MS = 400;
const SEQUENTIAL = [[0, "#d9dee4"], [0.35, "#f3a45c"], [0.7, "#c2412d"], [1, "#4f0d2b"]];
const DIVERGING = [[0, "#1d5c9c"], [0.5, "#e4e4e4"], [1, "#b3261e"]];
const OWN_AXES = "Each type has its own axes, so only the chosen type is coloured.";
const SCALES = "Counts are shown as normalised logs, and other measurements as they were given.";

/** The map of cells. `page` is the state that it shares with the panel and the tree. */
function cellMap(page) {
  const { data, types } = page, map = byId("map"), tooltip = byId("tooltip");
  // A fixed shuffle, so that no type or batch is always on top.
  const scatter = (cell) => Math.imul(cell + 1, 2654435761) >>> 0;
  const everyCell = data.cells.map((_, cell) => cell);
  const isLarge = everyCell.length > MOST_SVG_POINTS;
  const hasWebGL = isLarge && document.createElement("canvas").getContext("webgl") !== null;
  const states = data.columns.filter(({ group, name }) => group === "State" && /axis [12]$/.test(name));
  const views = [...data.views], isChosen = ({ cell }) => types.values[cell] === page.type;
  if (states.length === 2) {
    views.push({ name: "State of the type", x: states[0].values, y: states[1].values, axes: states });
  }
  byId("view").append(...views.map(({ name }) => option(name)));
  let inLegend;
  const current = () => views[byId("view").selectedIndex];
  const frame = () => current().name + (current().axes ? page.type : "");
  const title = (column) => (column.group === "State" ? page.axisName(column) : column.name);
  const valueOf = (column, point) =>
    (column.group === "State" && !isChosen(point) ? null : column.values[point.cell]);

  function points(view) {
    let all = (view.cells ?? everyCell).map((cell, i) => ({ cell, x: view.x[i], y: view.y[i] }));
    all = all.filter((point) => point.x !== null && (!view.axes || isChosen(point)));
    all.sort((a, b) => scatter(a.cell) - scatter(b.cell));
    if (hasWebGL || all.length <= MOST_SVG_POINTS) return all;
    // Each type's first few cells are kept, and the others as far as there is room.
    const seen = types.labels.map(() => 0), few = MOST_SVG_POINTS / 2 / seen.length;
    return all.filter(({ cell }, i) => seen[types.values[cell]]++ < few || i < MOST_SVG_POINTS / 2);
  }

  function colourAxis(column, known) {
    const sorted = Float64Array.from(known, ({ cell }) => column.values[cell]).sort();
    const isState = column.group === "State", tail = isState ? Math.floor(sorted.length / 200) : 0;
    const colorbar = { thickness: 12, len: 0.5, title: { text: escaped(title(column)), side: "right" } };
    const colorscale = isState ? DIVERGING : SEQUENTIAL;
    return { cmin: sorted[tail], cmax: sorted.at(-1 - tail), colorbar, colorscale };
  }

  function trace(some, marker) {
    const { labels, values } = page.column;
    if (!marker.color && !labels) marker.coloraxis = "coloraxis";
    marker.color ??= some.map(({ cell }) => (labels ? colourOf(values[cell]) : values[cell]));
    const [x, y, customdata] = ["x", "y", "cell"].map((name) => some.map((point) => point[name]));
    const type = hasWebGL ? "scattergl" : "scatter";
    return { type, mode: "markers", hoverinfo: "none", x, y, customdata, marker };
  }

  /** The labels of a few groups, or else of the chosen type, where their own cells lie thickest. */
  function names(all) {
    const isFew = page.column.labels?.length <= MOST_NAMES;
    if (isFew && page.column.group !== "Results") return [];
    const { labels, values } = isFew ? page.column : types, placed = [];
    const isLit = (point) => page.highlight && values === types.values && isChosen(point);
    const groups = grouped(isFew ? all : all.filter(isLit), ({ cell }) => values[cell]);
    groups.delete(-1);
    if (!groups.size) return [];
    const [across, up] = ["x", "y"].map((a) => {
      const sorted = Float64Array.from(all, (point) => point[a]).sort();
      return { span: sorted.at(-1) - sorted[0], middle: (sorted.at(-1) + sorted[0]) / 2 };
    });
    const pixel = Math.max(across.span / map.clientWidth, up.span / map.clientHeight) * 1.15 || 1;
    const near = (some, at, most, half = 24) => some.slice(0, most).filter(({ x, y }) =>
      Math.abs(x - at.x) < half * pixel && Math.abs(y - at.y) < 12 * pixel).length * Math.max(some.length / most, 1);
    return [...groups].sort(([, a], [, b]) => isLit(b[0]) - isLit(a[0]) || b.length - a.length).flatMap(([code, own]) => {
      const scored = own.slice(0, 30).map((point) => {
        const mine = near(own, point, 300), purity = Math.min(mine / near(all, point, 1500), 1);
        return { ...point, mine, score: mine * purity ** 4 };
      }).sort((a, b) => b.score - a.score);
      // A label that would hide its cells, or another label, points at them from the emptiest side.
      const [best] = scored, text = shortened(labels[code]), half = 3.6 * text.length + 4;
      const wouldHide = isLit(best) || own.length < 30 || best.mine > 0.5 * own.length;
      const others = all.filter(({ cell }) => values[cell] !== code);
      const ranked = (places, kept) => places.map(([{ x, y }, ax, ay]) => {
        const at = { x: x + ax * pixel, y: y - ay * pixel };
        return { x, y, ax, ay, half, at, covered: near(kept, at, 1500, Math.max(half, 24)) };
      }).sort((a, b) => a.covered - b.covered);
      const inside = scored.filter(({ score }) => !wouldHide && score > best.score / 2).map((point) => [point, 0, 0]);
      const outside = [28, 48].flatMap((far) => [[0, -far], [0, far], ...[0, -far, far].flatMap((ay) =>
        [-1, 1].map((side) => [side * (half + (ay ? 0 : far)), ay]))]).map((offset) => [best, ...offset]);
      const options = [...ranked(inside, others), ...ranked(outside, isLit(best) ? own : all)];
      const isApart = (at, other) =>
        Math.abs(at.x - other.at.x) / pixel > half + other.half || Math.abs(at.y - other.at.y) / pixel > 20;
      const fits = ({ at, covered }) => covered < all.length / 20 && placed.every((other) => isApart(at, other)) &&
        Math.abs(at.x - across.middle) / pixel + half < map.clientWidth / 2;
      // A label with no room, as on a phone, is left to the legend.
      const place = options.find(fits) ?? (isLit(best) && options[0]);
      if (!place) return [];
      placed.push(place);
      const { x, y, ax, ay } = place;
      const arrow = { showarrow: ax !== 0 || ay !== 0, ax, ay, standoff: 6, arrowwidth: 1, arrowhead: 0 };
      return { x, y, text: escaped(text), ...arrow, bgcolor: "rgba(255, 255, 255, 0.75)", borderpad: 1 };
    });
  }

  function describe(view, all) {
    const { labels = [], group, name } = page.column;
    if (inLegend !== page.column) {
      byId("legend").replaceChildren(...labels.map((label, code) => page.column === types
        ? element("button", { onclick: () => page.choose(code) }, swatch(code), label)
        : element("span", {}, swatch(code), label)));
    }
    inLegend = page.column;
    const total = view.axes ? data.sizes[page.type] : data.nCells;
    byId("map-note").value = [
      { State: OWN_AXES, Results: data.meanings[name], Genes: SCALES }[group],
      all.length < total && `${rounded(all.length)} of ${rounded(total)} cells are drawn.`,
      page.highlight && !all.some(isChosen) && "The chosen type has no cell in this view.",
    ].filter(Boolean).join(" ");
  }

  /** With `reveal`, a zoom that leaves out most of the chosen type is undone. */
  function draw(reveal) {
    const view = current(), all = points(view), column = page.column, chosen = all.filter(isChosen);
    const isInside = (point) => ["x", "y"].every((a) => page.zoom[a][0] < point[a] && point[a] < page.zoom[a][1]);
    if (page.zoom?.frame !== frame() || (reveal && chosen.filter(isInside).length < chosen.length / 2)) {
      page.zoom = null;
    }
    const size = Math.min(8, Math.max(3, 280 / Math.sqrt(all.length)));
    const known = all.filter((point) => valueOf(column, point) !== null);
    if (column.group === "Genes") known.sort((a, b) => column.values[a.cell] - column.values[b.cell]);
    const isFront = (point) => !page.highlight || isChosen(point);
    const lit = { size: chosen.length < 100 ? 11 : Math.max(size, 6), line: { width: 0.7, color: "#1f2933" } };
    const traces = [
      trace(all.filter((point) => valueOf(column, point) === null), { opacity: 0.4, size, color: MISSING }),
      trace(known.filter((point) => !isFront(point)), { opacity: column === types ? 0.15 : 0.5, size }),
      trace(known.filter(isFront), { opacity: 0.9, size, ...(page.highlight && lit) }),
    ];
    const axis = (i, range) => ({
      ...(range ? { range: [...range] } : { autorange: true }),
      ...(view.axes ? { title: { text: escaped(title(view.axes[i])) }, automargin: true } : { visible: false }),
    });
    const layout = {
      ...PLOT_LAYOUT,
      xaxis: axis(0, page.zoom?.x),
      yaxis: { ...axis(1, page.zoom?.y), scaleanchor: "x" },
      annotations: view.axes ? [] : names(all),
      coloraxis: column.labels ? {} : colourAxis(column, known),
      showlegend: false,
      dragmode: map.layout?.dragmode,
    };
    describe(view, all);
    const save = { name: "Download a picture", icon: Plotly.Icons.camera, click: download };
    return Plotly.react(map, traces, layout, {
      ...PLOT_CONFIG,
      modeBarButtons: [[save, "zoom2d", "pan2d", "autoScale2d"]],
      responsive: true,
      doubleClick: false,
    });
  }

  /** The map with its whole legend beside it, which Plotly's own legend would cut short. */
  async function download() {
    const labels = page.column.labels ?? [], [width, height, perColumn] = [1000, 800, 40];
    const image = element("img", { src: await Plotly.toImage(map, { width, height, scale: 2 }) });
    await image.decode();
    const canvas = element("canvas", {}), pen = canvas.getContext("2d"), font = "13px system-ui";
    pen.font = font;
    const step = 40 + Math.max(...[page.column.name, ...labels].map((label) => pen.measureText(shortened(label)).width));
    const across = width + step * Math.ceil(labels.length / perColumn);
    Object.assign(canvas, { width: 2 * across, height: 2 * height });
    pen.scale(2, 2);
    Object.assign(pen, { font, fillStyle: "#fff" }).fillRect(0, 0, across, height);
    pen.drawImage(image, 0, 0, width, height);
    if (labels.length) Object.assign(pen, { fillStyle: "#1f2933" }).fillText(shortened(page.column.name), width, 15);
    labels.forEach((label, code) => {
      const x = width + step * Math.floor(code / perColumn), y = 38 + 19 * (code % perColumn);
      Object.assign(pen, { fillStyle: colourOf(code) }).fillRect(x, y - 10, 11, 11);
      Object.assign(pen, { fillStyle: "#1f2933" }).fillText(shortened(label), x + 16, y);
    });
    element("a", { href: canvas.toDataURL(), download: "map.png" }).click();
  }

  function hover({ points: [{ customdata: cell }], event }) {
    const lines = [...new Set([types, page.column])].map((column) => {
      const value = valueOf(column, { cell });
      return `${title(column)}: ${(column.labels ? column.labels[value] : rounded(value)) ?? "none"}`;
    });
    tooltip.textContent = [data.cells[cell], ...lines].join("\n");
    tooltip.hidden = false;
    const left = Math.max(0, Math.min(event.clientX + 14, document.body.clientWidth - tooltip.offsetWidth));
    tooltip.style = `left: ${left}px; top: ${event.clientY + 14}px`;
  }

  function listen() {
    // The browser counts the clicks. Plotly times them, and misses a pair when the page is busy.
    let waiting, before, clicks;
    map.addEventListener("mousedown", ({ detail, target }) => {
      clearTimeout(waiting);
      clicks = detail;
      if (clicks === 1) before = { type: page.type, highlight: page.highlight };
      if (clicks !== 2 || !target.matches(".drag")) return;
      page.zoom = null;
      page.restore(before); // The first of a slow pair has already chosen a type.
    }, true);
    map.on("plotly_click", ({ points: [point] }) => {
      if (clicks === 1) waiting = setTimeout(() => page.choose(types.values[point.customdata]), DOUBLE_CLICK_MS);
    });
    map.on("plotly_relayout", () => {
      const { xaxis: x, yaxis: y } = map.layout;
      page.zoom = x.autorange ? null : { frame: frame(), x: [...x.range], y: [...y.range] };
      page.remember();
    });
    map.on("plotly_hover", hover);
    map.on("plotly_unhover", () => (tooltip.hidden = true));
  }

  return { draw, listen };
}
