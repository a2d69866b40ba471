// The marks of a figure, as present/figure.py describes them.

const LINES = { solid: "none", dashed: "6 4", dotted: "2 3" };
const SIGNS = { dots: "h0", pluses: "m-2.5 0h5m-2.5-2.5v5", crosses: "m-2-2l4 4m0-4l-4 4", ticks: "m-2.5 0h5" };
const COMPILE_COLOUR = "#e08600";
const LETTER_WIDTH = 6.5;

function addShape(parent, tag, attributes = {}) {
  const shape = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  setAttributes(shape, attributes);
  return shape;
}

/** One path, however many `pixels` there are. */
function addSeries(parent, { style, colour }, pixels) {
  const isLine = style in LINES;
  const d = pixels.map(([x, y], at) => (isLine ? `${at ? "L" : "M"}${x} ${y}` : `M${x} ${y}${SIGNS[style]}`)).join("");
  const look = isLine
    ? { "stroke-width": 2, "stroke-dasharray": LINES[style] }
    : { "stroke-width": style === "dots" ? 3.5 : 1, "stroke-linecap": "round", opacity: 0.55 };
  addShape(parent, "path", { d, fill: "none", stroke: colour, "data-style": style, ...look });
}

function addAxes(svg, x, y) {
  for (const tick of y.ticks) {
    addShape(svg, "path", { class: "ce-grid", d: `M${x.from} ${y.pixel(tick)}H${x.to}` });
    addShape(svg, "text", { x: x.from - 6, y: y.pixel(tick) + 4, "text-anchor": "end", text: y.text(tick) });
  }
  for (const tick of x.ticks) {
    const [at, text] = [x.pixel(tick), x.text(tick)];
    const anchor = at + (text.length * LETTER_WIDTH) / 2 > x.to + 8 ? "end" : "middle";
    addShape(svg, "path", { class: "ce-grid", d: `M${at} ${y.from}v4` });
    addShape(svg, "text", { class: "ce-x-tick", x: at, y: y.from + 16, "text-anchor": anchor, text });
  }
}

/** From the right, so that the newest has its label where there is no room for all. */
function addLabels(svg, marks, x, height) {
  let takenFrom = Infinity;
  for (const mark of [...marks].reverse()) {
    const widthOf = (label) => label.length * LETTER_WIDTH + 5;
    const leftOf = (label) => Math.min(x.pixel(mark.x) + 3, x.to + 10 - widthOf(label));
    const text = mark.labels.find((label) => leftOf(label) + widthOf(label) <= takenFrom);
    if (text) addShape(svg, "text", { class: "ce-mark-label", x: (takenFrom = leftOf(text)), y: height, text });
  }
}

function addPoints(svg, points, x, y) {
  points.forEach(({ label: text, colour: fill, shape, ...point }, index) => {
    const [left, top] = [x.pixel(point.x), y.pixel(point.y)];
    const outline = shape === "dot" ? "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0" : "m-5 0l5-5 5 5-5 5z";
    // Neighbours go to different heights, so that close ones stay readable.
    const height = top - 14 - 13 * (index % 3);
    addShape(svg, "path", { d: `M${left} ${top}L${left - 7} ${height + 2}`, stroke: fill });
    addShape(svg, "path", { d: `M${left} ${top}${outline}`, fill, stroke: "currentColor" });
    addShape(svg, "text", { x: left - 8, y: height, "text-anchor": "end", text }).style.fill = fill;
  });
}

function addKey(parent, series, text) {
  const key = add(parent, "span", "ce-plot-key");
  const sign = addShape(key, "svg", { width: 16, height: 10, "aria-hidden": true });
  if (series) addSeries(sign, series, series.style in LINES ? [[0, 5], [16, 5]] : [[8, 5]]);
  else addShape(sign, "path", { d: "M3 1h10l-5 8z", fill: COMPILE_COLOUR });
  add(key, "span", "", { text });
}

/** Makes `parent` hold `count` children. Those that stay keep the focus, and a click that has begun. */
function keptChildren(parent, count, addChild) {
  while (parent.children.length > count) parent.lastChild.remove();
  while (parent.children.length < count) addChild();
  return [...parent.children];
}
