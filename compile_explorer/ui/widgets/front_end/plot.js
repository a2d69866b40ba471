// A figure that answers the hand: hovering reads values, dragging zooms, and a bar or a compile's mark selects its layers.

const MARGIN = { left: 46, right: 12, top: 20, bottom: 22 };
const SHORTEST_DRAG = 6;
const FEWEST_STEPS = 4;

/** Whether one of the modules is the other, or holds it. */
const overlap = (one, other) => !one || !other || `${one}.`.startsWith(`${other}.`) || other.startsWith(`${one}.`);

export default linked((link, el) => {
  const head = add(el, "div", "ce-plot-head");
  const title = add(head, "b");
  const showAll = add(head, "button", "ce-link", { text: "Show all" });
  const hint = add(head, "span", "ce-soft ce-plot-hint", { text: "Drag to zoom" });
  const empty = add(el, "p", "ce-soft");
  const bars = add(el, "div", "ce-plot-bars");
  const area = add(el, "div", "ce-plot-area");
  const svg = addShape(area, "svg", { role: "img", tabindex: 0 });
  const picture = addShape(svg, "g");
  const band = addShape(svg, "path", { class: "ce-plot-band" });
  const compiles = add(area, "div");
  const tip = add(area, "div", "ce-plot-tip", { role: "status", hidden: "" });
  const legend = add(el, "div", "ce-plot-legend");
  const caption = add(el, "p", "ce-soft ce-plot-caption");
  let [figure, x, y, pointer, dragFrom] = [null, null, null, null, null];

  function makeSelecting(button, { paths }) {
    const isSelected = link.get("selected").some((selected) => paths.some((path) => overlap(path, selected)));
    setAttributes(button, { "aria-pressed": isSelected });
    button.onclick = async () => {
      await Promise.all([link.ask({ paths }), new Promise((done) => setTimeout(done, DOUBLE_CLICK_MS))]);
      const tree = el.closest(".ce-explorer")?.querySelector(".ce-tree");
      if (button.getAttribute("aria-pressed") === "true") tree?.dispatchEvent(new Event("ce-reveal"));
    };
  }

  function drawBars() {
    const addBar = () => {
      const button = add(bars, "button", "", { title: "Select in the tree" });
      add(button, "span");
      add(button, "i");
    };
    keptChildren(bars, figure.bars.length, addBar).forEach((button, at) => {
      const bar = figure.bars[at];
      setAttributes(button.firstChild, { text: bar.label });
      const width = `${(100 * bar.value) / figure.x.span[1]}%`;
      Object.assign(button.lastChild.style, { width, background: bar.colour, opacity: bar.is_faint ? 0.45 : 1 });
      makeSelecting(button, bar);
    });
  }

  function makeScales() {
    const zoom = link.get("zoom");
    const { width, height } = svg.getBoundingClientRect();
    const span = zoom ? [zoom[0], zoom[1] ?? Math.max(figure.x.span[1], zoom[0] + 1)] : figure.x.span;
    x = makeScale(figure.x.scale, span, [MARGIN.left, width - MARGIN.right], 75, Boolean(zoom));
    const values = figure.series.flatMap(({ points }) => points.filter(([at]) => x.holds(at)).map(([, value]) => value));
    const [low, high] = [Math.min(...values), Math.max(...values)];
    // Zoomed in, even the slowest step is on the scale.
    const fitted = figure.y.scale === "log" ? [low / 1.2, high * 1.2] : [0, high];
    const heights = values.length && (zoom || !figure.y.span) ? fitted : (figure.y.span ?? [1, 10]);
    y = makeScale(figure.y.scale, heights, [height - MARGIN.bottom, MARGIN.top], 28, false);
  }

  function drawSeries() {
    makeScales();
    picture.replaceChildren();
    addAxes(picture, x, y);
    for (const series of figure.series) {
      // What lies above the scale stands at its top.
      const inView = series.points.filter(([at]) => x.holds(at));
      addSeries(picture, series, inView.map(([at, value]) => [x.pixel(at), Math.max(y.to, y.pixel(value))]));
    }
    const [dividers, marks, points] = [figure.dividers, figure.compiles, figure.points].map((all) => all.filter((mark) => x.holds(mark.x)));
    for (const mark of dividers) addShape(picture, "path", { class: "ce-divider", d: `M${x.pixel(mark.x)} ${y.from}V${y.to}` });
    addLabels(picture, dividers, x, y.to + 12);
    addLabels(picture, marks, { ...x, pixel: (at) => x.pixel(at) + 7 }, y.to - 6);
    addPoints(picture, points, x, y);
    keptChildren(compiles, marks.length, () => add(compiles, "button", "ce-compile-mark")).forEach((button, at) => {
      const mark = marks[at];
      setAttributes(button, { "aria-label": mark.tip });
      button.style.left = `${x.pixel(mark.x)}px`;
      // Close marks overlap, so each ends halfway to its neighbour, and a click hits the nearest.
      const offsets = marks.map((other) => x.pixel(other.x) - x.pixel(mark.x));
      const [right, left] = [1, -1].map((side) => Math.min(99, ...offsets.map((gap) => side * gap).filter((gap) => gap > 0)) / 2);
      button.style.clipPath = `inset(-4px calc(50% - ${right}px) -4px calc(50% - ${left}px))`;
      button.onpointerenter = button.onfocus = () => showTip(x.pixel(mark.x), mark.tip);
      button.onpointerleave = button.onblur = drawPointer;
      makeSelecting(button, mark);
    });
    if (!compiles.matches(":hover, :has(:focus-visible)")) drawPointer();
  }

  function draw() {
    el.hidden = !figure;
    if (!figure) return;
    const hasSeries = figure.series.length > 0;
    setAttributes(title, { text: figure.title });
    setAttributes(svg, { "aria-label": `${figure.title}. The arrow keys read its values.` });
    setAttributes(empty, { text: hasSeries || figure.bars.length ? "" : figure.if_empty });
    setAttributes(caption, { text: figure.caption });
    [area.hidden, legend.hidden] = [!hasSeries, !hasSeries];
    [showAll.hidden, hint.hidden] = [!hasSeries || !link.get("zoom"), !hasSeries || Boolean(link.get("zoom"))];
    drawBars();
    if (!hasSeries || !area.clientWidth) return;
    drawSeries();
    legend.replaceChildren();
    add(legend, "span", "ce-plot-axes ce-soft", { text: [figure.y.label, figure.x.label].filter(Boolean).join(" by ") });
    for (const series of figure.series) if (series.name) addKey(legend, series, series.name);
    if (figure.compiles.length) addKey(legend, null, "compile");
  }

  /** Beside the place, on the side that has more room. */
  function showTip(pixel, text) {
    tip.hidden = false;
    tip.replaceChildren();
    add(tip, "div", "", { text });
    const room = area.clientWidth - pixel;
    const sides = pixel > room ? ["auto", `${room + 10}px`] : [`${pixel + 10}px`, "auto"];
    [tip.style.left, tip.style.right] = sides;
  }

  /** Every x in view that has a value to read. */
  function places() {
    const all = figure.series.flatMap(({ tip, points }) => (tip ? points.map(([at]) => at) : []));
    return [...new Set(all)].filter(x.holds).sort((one, other) => one - other);
  }

  function nearest(all, pixel) {
    const distance = (at) => Math.abs(x.pixel(at) - pixel);
    return all.reduce((best, at) => (distance(at) < distance(best) ? at : best), all[0]);
  }

  function drawPointer() {
    const shade = (from, to) => setAttributes(band, { d: `M${from} ${y.from}V${y.to}H${to}V${y.from}z` });
    tip.hidden = true;
    if (dragFrom !== null && Math.abs(pointer - dragFrom) >= SHORTEST_DRAG) return shade(dragFrom, pointer);
    const place = pointer === null ? undefined : nearest(places(), pointer);
    if (place === undefined) return setAttributes(band, { d: null });
    shade(x.pixel(place) - 1, x.pixel(place) + 1);
    showTip(x.pixel(place), `${figure.x.label} ${digits(place)}`);
    for (const series of figure.series) {
      const point = series.tip && series.points.find(([at]) => at === place);
      if (point) addKey(tip, series, `${series.tip}: ${digits(point[1])} ${figure.y.unit}`);
    }
    const divider = figure.dividers.findLast((mark) => mark.x <= place);
    if (divider?.tip) add(tip, "div", "ce-soft", { text: divider.tip });
  }

  function zoomTo(fromPixel, toPixel) {
    const isWhole = figure.x.scale === "whole";
    const last = figure.x.span[1];
    const [from, to] = [x.value(fromPixel), x.value(toPixel)];
    if (!isWhole) return to / from > 1.01 && link.save("zoom", [from, to]);
    const start = Math.max(figure.x.span[0], Math.min(Math.floor(from), last - FEWEST_STEPS));
    // A drag to the last step goes on following new ones.
    const isOpen = to >= last - 1 || toPixel >= x.to;
    link.save("zoom", [start, isOpen ? null : Math.max(Math.ceil(to), start + FEWEST_STEPS)]);
  }

  function moveTo(event) {
    pointer = Math.max(x.from, Math.min(x.to, event.clientX - svg.getBoundingClientRect().left));
    drawPointer();
  }
  function leave() {
    [pointer, dragFrom] = [null, null];
    drawPointer();
  }
  svg.onpointermove = moveTo;
  svg.onpointerleave = svg.onpointercancel = leave;
  svg.onblur = () => dragFrom === null && leave();
  svg.onpointerdown = (event) => {
    if (event.button !== 0) return;
    moveTo(event);
    dragFrom = pointer;
    svg.setPointerCapture(event.pointerId);
  };
  svg.onpointerup = () => {
    if (dragFrom === null) return;
    const [from, to] = [Math.min(dragFrom, pointer), Math.max(dragFrom, pointer)];
    dragFrom = null;
    if (to - from >= SHORTEST_DRAG) zoomTo(from, to);
    drawPointer();
  };
  showAll.onclick = svg.ondblclick = () => link.save("zoom", null);
  svg.onkeydown = (event) => {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (event.key === "Escape") link.save("zoom", null);
    if (!by) return;
    event.preventDefault();
    const all = places();
    const place = pointer === null ? all.at(by > 0 ? 0 : -1) : all[all.indexOf(nearest(all, pointer)) + by];
    if (place !== undefined) pointer = x.pixel(place);
    drawPointer();
  };

  function read() {
    figure = JSON.parse(link.get("figure"));
    draw();
  }
  link.on("change:figure", read);
  link.on("change:zoom change:selected", draw);
  read();
  const resizes = new ResizeObserver(draw);
  resizes.observe(area);
  return () => resizes.disconnect();
});
