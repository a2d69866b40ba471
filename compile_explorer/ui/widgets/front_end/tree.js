// The module tree. Only the rows in view exist in the page. Names reach it through textContent alone.

const ROW_HEIGHT = 26;
const ROWS_IN_VIEW = 14;
const SPARE_ROWS = 6;
const CLASSES_IN_LEGEND = 10;
const CHECKED = { on: "true", inside: "true", mixed: "mixed", off: "false", none: "false" };

/** @param {Element} parent @param {string} tag @param {string} className @param {object} attributes */
function add(parent, tag, className, attributes = {}) {
  const element = parent.appendChild(document.createElement(tag));
  element.className = className;
  setAttributes(element, attributes);
  return element;
}

function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    // Writing an unchanged value would still cost a layout.
    if (name === "text") {
      if (element.textContent !== value) element.textContent = value;
    } else if (value === null) element.removeAttribute(name);
    else if (element.getAttribute(name) !== String(value)) element.setAttribute(name, value);
  }
}

function addBar(parent, kind, fraction, text) {
  const cell = add(parent, "span", `ce-bar ce-bar-${kind}`);
  cell.style.setProperty("--fraction", fraction);
  add(cell, "span", "", { text });
}

const fillings = new WeakMap();

function fillIfChanged(parent, items, addItem) {
  const filling = JSON.stringify(items);
  if (fillings.get(parent) === filling) return;
  fillings.set(parent, filling);
  parent.replaceChildren();
  items.forEach(addItem);
}

function render({ model, el }) {
  const { names, parents, kinds, sizes, repeats, tags, labels, classes } = model.get("outline");
  const children = names.map(() => []);
  const depths = [0];
  for (let row = 1; row < names.length; row++) {
    children[parents[row]].push(row);
    depths[row] = depths[parents[row]] + 1;
  }
  const id = `ce-${Math.random().toString(36).slice(2)}`;
  const drawn = new Map();
  let [shown, kept, expanded, matches, matchesBelow, cursor] = [[], [], new Set(), new Set(), [], 0];

  const frame = add(el, "div", "ce-tree", { "data-lm-suppress-shortcuts": "true" });
  const head = add(frame, "div", "ce-head");
  add(head, "span", "ce-head-switch", { text: "Compile" });
  const search = add(add(head, "span", "ce-module"), "input", "ce-search", {
    type: "search", placeholder: "Find by name or class", "aria-label": "Find modules",
  });
  add(head, "span", "ce-bar", { text: "Parameters" });
  const barTitles = add(head, "span", "ce-bars");
  add(head, "span", "ce-backend", { text: "Backend" });
  add(head, "span", "ce-state", { text: "What ran" });
  const viewport = add(frame, "div", "ce-rows", { role: "tree", tabindex: 0, "aria-label": "Modules" });
  const sheet = add(viewport, "div", "ce-sheet", { role: "presentation" });
  const nothing = add(frame, "div", "ce-nothing", { text: "No module has that in its name or class." });
  const legend = add(frame, "div", "ce-legend");
  add(legend, "span", "ce-key ce-key-repeat", { text: "repeated block" });
  add(legend, "span", "ce-key ce-key-holds", { text: "holds repeats" });
  add(legend, "span", "ce-key ce-key-match", { text: "selector match" });
  const classKeys = add(legend, "span", "ce-class-keys");

  function drawLegend() {
    classKeys.replaceChildren();
    for (const kind of [...new Set(shown.map((row) => kinds[row]))].sort((a, b) => a - b).slice(0, CLASSES_IN_LEGEND)) {
      const [name, hue] = classes[kind];
      const key = add(classKeys, "button", "ce-class", { text: name, title: `Select every ${name}`, tabindex: -1 });
      key.style.setProperty("--hue", hue);
      key.onclick = () => model.send({ action: "class", name });
    }
  }

  const label = (row) => labels[row] ?? classes[kinds[row]][0];
  const isOpen = (row) => children[row].some((child) => kept[child]);

  function listRows() {
    const wanted = search.value.trim().toLowerCase();
    kept = names.map((name, row) =>
      wanted ? `${name}\n${label(row)}`.toLowerCase().includes(wanted) : row === 0,
    );
    if (wanted) for (let row = names.length - 1; row > 0; row--) kept[parents[row]] ||= kept[row];
    else for (let row = 1; row < names.length; row++) kept[row] = kept[parents[row]] && expanded.has(parents[row]);
    shown = [...kept.keys()].filter((row) => kept[row]);
    while (cursor > 0 && !kept[cursor]) cursor = parents[cursor];
    sheet.style.height = `${shown.length * ROW_HEIGHT}px`;
    viewport.style.maxHeight = `${(ROWS_IN_VIEW - 0.5) * ROW_HEIGHT}px`; // Half a row shows that more follow.
    nothing.hidden = shown.length > 0;
    drawLegend();
    draw();
  }

  function makeRow(row) {
    const element = add(sheet, "div", "ce-row", {
      role: "treeitem", id: `${id}-${row}`, "aria-level": depths[row] + 1, "data-repeat": repeats[row],
      "aria-setsize": row ? children[parents[row]].length : 1,
      "aria-posinset": row ? children[parents[row]].indexOf(row) + 1 : 1,
    });
    const name = names[row] || label(row);
    const toggle = add(element, "button", "ce-switch", { role: "checkbox", tabindex: -1, "aria-label": `Compile ${name}` });
    const module = add(element, "span", "ce-module", { title: `${names[row]} ${label(row)}` });
    module.style.paddingLeft = `${Math.min(depths[row], 12) * 14}px`;
    const twisty = add(module, "span", "ce-twisty", { "aria-hidden": true });
    if (names[row]) add(module, "span", "ce-name", { text: names[row] });
    add(module, "span", "ce-class", { text: label(row) }).style.setProperty("--hue", classes[kinds[row]][1]);
    for (const [text, title] of tags[row] ?? []) add(module, "span", "ce-tag", { text, title });
    const hidden = add(module, "span", "ce-tag ce-tag-match", { title: "Unfold to show them" });
    addBar(element, "size", sizes[row][0], sizes[row][1]);
    const bars = add(element, "span", "ce-bars");
    const backend = add(element, "select", "ce-backend", { "aria-label": `Backend of ${name}` });
    const current = add(backend, "option", "", { hidden: "", value: "" });
    for (const [text, reason] of model.get("backends")) {
      add(backend, "option", "", { value: text, text: reason ? `${text}: ${reason}` : text, disabled: reason ? "" : null });
    }
    const state = add(add(element, "span", "ce-state"), "span", "ce-chip");

    backend.onchange = () => {
      model.send({ action: "backend", row, name: backend.value });
      backend.value = ""; // The kernel's answer says what the plan holds.
    };
    element.onclick = ({ target }) => {
      if (backend.contains(target)) return;
      cursor = row;
      if (target === toggle) model.send({ action: "toggle", row });
      else if (target === hidden) setExpanded([...expanded, ...[...names.keys()].filter((above) => matchesBelow[above])]);
      else if (target === twisty) fold(row, !expanded.has(row));
      else model.send({ action: "inspect", row });
      viewport.focus({ preventScroll: true });
      draw();
    };
    return { element, toggle, hidden, bars, backend, current, state };
  }

  function update(row, { element, toggle, hidden, bars, backend, current, state }) {
    const { kinds: switchKinds, rows: switchOf } = model.get("switches");
    const [position, backendName] = switchKinds[switchOf[row]];
    const open = children[row].length ? isOpen(row) : null;
    const chip = model.get("chips")[row];
    const [stateName, stateText] = chip && !(chip[2] && open) ? chip : ["", ""];
    const inside = open === false ? matchesBelow[row] : 0;
    setAttributes(element, {
      "aria-expanded": open, "aria-checked": CHECKED[position], "data-position": position,
      "aria-label": [names[row], label(row), matches.has(row) && "selector match", stateText].filter(Boolean).join(", "),
      "aria-current": row === model.get("inspected"),
    });
    element.classList.toggle("ce-match", matches.has(row));
    element.classList.toggle("ce-cursor", row === cursor);
    setAttributes(toggle, {
      "aria-checked": CHECKED[position], disabled: position === "none" ? "" : null,
      title: { inside: "Compiled as part of a region above", mixed: "Partly compiled" }[position] ?? null,
    });
    setAttributes(hidden, { text: inside ? `${inside} ${inside === 1 ? "match" : "matches"}` : "" });
    setAttributes(current, { text: backendName || (CHECKED[position] === "false" ? "not compiled" : "several") });
    backend.disabled = position === "none";
    backend.tabIndex = row === cursor ? 0 : -1;
    setAttributes(state, { text: stateText, "data-state": stateName });
    const cells = model.get("bars").map(({ kind, rows }) => [kind, ...(rows[row] ?? [0, ""])]);
    fillIfChanged(bars, cells, (cell) => addBar(bars, ...cell));
  }

  function draw() {
    const first = Math.max(0, Math.floor(viewport.scrollTop / ROW_HEIGHT) - SPARE_ROWS);
    const inView = shown.slice(first, first + ROWS_IN_VIEW + 2 * SPARE_ROWS);
    for (const [row, { element }] of drawn) {
      if (inView.includes(row)) continue;
      element.remove();
      drawn.delete(row);
    }
    // Rows are updated in place: rebuilding one would close its open backend list.
    inView.forEach((row, offset) => {
      if (!drawn.has(row)) drawn.set(row, makeRow(row));
      const parts = drawn.get(row);
      if (sheet.children[offset] !== parts.element) sheet.insertBefore(parts.element, sheet.children[offset]);
      parts.element.style.top = `${(first + offset) * ROW_HEIGHT}px`;
      update(row, parts);
    });
    const titles = model.get("bars").map(({ title }) => title);
    fillIfChanged(barTitles, titles, (text) => add(barTitles, "span", "ce-bar", { text }));
    head.style.marginRight = `${viewport.offsetWidth - viewport.clientWidth}px`;
    setAttributes(viewport, { "aria-activedescendant": drawn.has(cursor) ? `${id}-${cursor}` : null });
  }

  function setExpanded(rows) {
    model.set("expanded", [...new Set(rows)]);
    model.save_changes();
  }

  function fold(row, open) {
    if (children[row].length) setExpanded(open ? [...expanded, row] : [...expanded].filter((other) => other !== row));
  }

  function scrollTo(row) {
    const top = shown.indexOf(row) * ROW_HEIGHT;
    if (top < 0) return;
    viewport.scrollTop = Math.min(top, Math.max(viewport.scrollTop, top + ROW_HEIGHT - viewport.clientHeight));
  }

  function readMatches() {
    matches = new Set(model.get("matches"));
    matchesBelow = names.map(() => 0);
    for (let row = names.length - 1; row > 0; row--) matchesBelow[parents[row]] += matchesBelow[row] + matches.has(row);
    draw();
  }

  viewport.onscroll = draw;
  viewport.onkeydown = (event) => {
    if (event.target !== viewport || event.ctrlKey || event.metaKey || event.altKey || event.shiftKey) return;
    const move = (by) => (cursor = shown[Math.max(0, Math.min(shown.length - 1, shown.indexOf(cursor) + by))] ?? 0);
    const open = children[cursor].length > 0 && isOpen(cursor);
    const action = {
      ArrowDown: () => move(1),
      ArrowUp: () => move(-1),
      PageDown: () => move(ROWS_IN_VIEW),
      PageUp: () => move(-ROWS_IN_VIEW),
      Home: () => move(-Infinity),
      End: () => move(Infinity),
      ArrowRight: () => (open ? move(1) : fold(cursor, true)),
      ArrowLeft: () => (open ? fold(cursor, false) : (cursor = Math.max(0, parents[cursor]))),
      " ": () => model.send({ action: "toggle", row: cursor }),
      Enter: () => model.send({ action: "inspect", row: cursor }),
      "/": () => search.focus(),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    event.stopPropagation();
    action();
    scrollTo(cursor);
    draw();
  };
  search.oninput = () => {
    model.set("search", search.value);
    model.save_changes();
  };

  function readView() {
    expanded = new Set(model.get("expanded"));
    if (search.value !== model.get("search")) search.value = model.get("search");
    listRows();
  }
  model.on("change:expanded", readView);
  model.on("change:search", readView);
  model.on("change:matches", readMatches);
  for (const trait of ["switches", "chips", "bars"]) model.on(`change:${trait}`, draw);
  model.on("change:inspected", () => {
    readView();
    scrollTo(model.get("inspected"));
  });
  readView();
  readMatches();
  const resizes = new ResizeObserver(draw);
  resizes.observe(viewport);

  const stops = [pollKernel(model), reportTheme(model, frame), () => resizes.disconnect()];
  return () => stops.forEach((stop) => stop());
}

export default () => ({ render: reportingRemoval(render) });
