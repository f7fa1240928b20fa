const ROW_HEIGHT = 20, TREE_WIDTH = 420, FIRST_ROWS = 30;

/** The tree over the types, from SciPy's linkage: node n + i is the join in row i. */
function typeTree(page) {
  const { leaves, tree, sizes } = page.data, n = leaves.length, svg = byId("tree");
  const codes = new Map(page.types.labels.map((name, code) => [name, code]));
  const nodes = leaves.map((name) =>
    ({ name, names: [name], nTypes: 1, nCells: sizes[codes.get(name)] ?? 0, height: 0 }));
  for (const [left, right, height] of tree) {
    const children = [nodes[left], nodes[right]], [a, b] = children;
    const node = { children, height, nTypes: a.nTypes + b.nTypes, nCells: a.nCells + b.nCells };
    node.names = [...a.names, ...b.names].slice(0, 4);
    node.isFolded = nodes.length < 2 * n - FIRST_ROWS;
    a.parent = b.parent = node;
    nodes.push(node);
  }
  const top = nodes.reduce((most, node) => Math.max(most, node.height), 0) || 1;

  function shape(tag, attributes, onclick, text = "") {
    const made = document.createElementNS(svg.namespaceURI, tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
    return Object.assign(made, { onclick, textContent: text }, onclick && { tabIndex: 0, role: "button" });
  }

  function draw() {
    const lines = [], marks = [];
    let nRows = 0;
    function place(node) {
      const x = 12 + TREE_WIDTH * (1 - node.height / top);
      const toggle = () => { node.isFolded = !node.isFolded; draw(); node.circle.focus(); };
      const cells = `${node.nCells.toLocaleString("en")} cells`;
      let y;
      if (node.children && !node.isFolded) {
        const [a, b] = node.children.map(place);
        lines.push(`M${a.x},${a.y}H${x}V${b.y}H${b.x}`);
        y = (a.y + b.y) / 2;
      } else if (node.children) {
        y = ROW_HEIGHT * ++nRows;
        const names = node.names.join(", ") + (node.nTypes > node.names.length ? ", …" : "");
        const text = `${node.nTypes} types (${names}) · ${cells}`;
        marks.push(shape("text", { x: x + 10, y: y + 4 }, toggle, text));
      } else {
        y = ROW_HEIGHT * ++nRows;
        const code = codes.get(node.name), style = code === page.type ? "leaf chosen" : "leaf";
        const show = () => code === undefined || page.choose(code, true);
        marks.push(shape("text", { x: x + 6, y: y + 4, class: style }, show, `${node.name} · ${cells}`));
      }
      const style = node.isFolded ? "folded" : "open";
      const label = { "aria-label": `${node.nTypes} types`, "aria-expanded": !node.isFolded };
      if (node.children) marks.push(node.circle = shape("circle", { cx: x, cy: y, r: 5, class: style, ...label }, toggle));
      return { x, y };
    }
    place(nodes.at(-1));
    svg.replaceChildren(shape("path", { d: lines.join("") }, null), ...marks);
    svg.setAttribute("height", ROW_HEIGHT * (nRows + 1));
    svg.setAttribute("width", Math.max(TREE_WIDTH + 200, svg.getBBox().width + 30));
  }

  function foldAll(isFolded) {
    for (const node of nodes) node.isFolded = isFolded;
    draw();
  }

  function reveal() {
    const leaf = nodes[leaves.indexOf(page.types.labels[page.type])];
    for (let node = leaf; node; node = node.parent) node.isFolded = false;
    draw();
  }

  byId("fold").onclick = () => foldAll(true);
  byId("unfold").onclick = () => foldAll(false);
  draw();
  return { reveal };
}
