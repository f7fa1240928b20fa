"use strict";
// These files are joined into one script. Users' text reaches the page only as text nodes.

const byId = (id) => document.getElementById(id);

const PALETTE = ["#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2",
  "#7f7f7f", "#bcbd22", "#17becf", "#aec7e8", "#ffbb78", "#98df8a", "#ff9896", "#c5b0d5", "#c49c94",
  "#f7b6d2", "#393b79", "#dbdb8d", "#9edae5"];
const MISSING = "#d5dae0", BLANK = "–";
const PLOT_CONFIG = {
  displaylogo: false,
  displayModeBar: true,
  modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
};
const PLOT_LAYOUT = {
  colorway: PALETTE,
  font: { family: "system-ui, sans-serif", color: "#1f2933" },
  hovermode: "closest",
  margin: { l: 10, r: 10, t: 28, b: 10 },
};

/** Beyond the palette, hues step by the golden angle so that neighbours differ. */
function colourOf(code) {
  if (code < 0) return MISSING;
  const hue = Math.round(code * 137.508) % 360;
  return PALETTE[code] ?? `hsl(${hue}, ${[70, 55, 80][code % 3]}%, ${[45, 65, 32][code % 3]}%)`;
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const option = (name) => new Option(name, name);
const shortened = (name) => (name.length > 32 ? `${name.slice(0, 19)}…${name.slice(-12)}` : name);
const rounded = (x) => x?.toLocaleString("en", Math.abs(x) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) (groups.get(keyOf(item)) ?? groups.set(keyOf(item), []).get(keyOf(item))).push(item);
  return groups;
}

function swatch(code) {
  return element("span", { className: "swatch", style: `background: ${colourOf(code)}` });
}

/** Plotly takes every touch for a drag. Kept from it, a finger scrolls, and its taps become clicks. */
function letFingersScroll() {
  let hasTool = false; // A plot's button to zoom or pan gives it the next touch.
  addEventListener("click", ({ target }) => (hasTool = target.closest("[data-attr=dragmode]")), true);
  addEventListener("touchstart", (event) => {
    if (!hasTool) event.stopPropagation();
    hasTool = false;
    byId("tooltip").hidden = true;
  }, true);
}

/** Plotly reads tags in its texts. */
function escaped(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function unpacked(base64) {
  const text = atob(base64), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate")));
}
