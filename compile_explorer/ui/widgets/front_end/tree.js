// The module tree. Only the rows in view exist in the page.

const ROW_HEIGHT = 26;
const ROWS_IN_VIEW = 14;
const SPARE_ROWS = 6;
const CLASSES_IN_LEGEND = 10;
const CHECKED = { on: "true", inside: "true", mixed: "mixed", off: "false", none: "false" };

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

export default linked((link, el) => {
  const { names, parents, kinds, sizes, repeats, tags, labels, classes } = link.get("outline");
  const children = names.map(() => []);
  const depths = [0];
  for (let row = 1; row < names.length; row++) {
    children[parents[row]].push(row);
    depths[row] = depths[parents[row]] + 1;
  }
  const id = uniqueId();
  const drawn = new Map();
  let [shown, kept, unfoldable, expanded, matches, matchesBelow, cursor] = [[], [], [], new Set(), new Set(), [], 0];

  const frame = add(el, "div", "ce-tree");
  const head = add(frame, "div", "ce-head");
  add(head, "span", "ce-head-switch", { text: "Compile" });
  const search = add(add(head, "span", "ce-module"), "input", "ce-search", {
    type: "search", placeholder: "Find by name, path or class", "aria-label": "Find modules",
  });
  add(head, "span", "ce-bar ce-bar-size", { text: "Parameters" });
  const barTitles = add(head, "span", "ce-bars");
  add(head, "span", "ce-backend", { text: "Backend" });
  const stateTitle = add(head, "span", "ce-state");
  add(stateTitle, "span", "ce-words", { text: "What ran" });
  add(stateTitle, "span", "ce-brief", { text: "Ran" });
  const viewport = add(frame, "div", "ce-rows", { role: "tree", tabindex: 0, "aria-label": "Modules" });
  const sheet = add(viewport, "div", "ce-sheet", { role: "presentation" });
  const nothing = add(frame, "div", "ce-nothing", { text: "No module has that in its name, path or class." });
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
      key.onclick = () => link.send({ action: "class", name });
    }
  }

  const label = (row) => labels[row] ?? classes[kinds[row]][0];
  const isOpen = (row) => children[row].some((child) => kept[child]);
  const finds = rowFinder(link.get("outline"), label);

  function listRows() {
    const wanted = search.value.trim().toLowerCase();
    // Without a search, only the root is found. Below what is found, rows fold as usual.
    unfoldable = [];
    names.forEach((_, row) => {
      const isUnfolded = unfoldable[parents[row]] && expanded.has(parents[row]);
      unfoldable[row] = isUnfolded || (wanted ? finds(row, wanted) : row === 0);
    });
    kept = [...unfoldable];
    for (let row = names.length - 1; row > 0; row--) kept[parents[row]] ||= kept[row];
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
    module.style.setProperty("--depth", Math.min(depths[row], 12));
    const twisty = add(module, "span", "ce-twisty", { "aria-hidden": true });
    if (names[row]) add(module, "span", "ce-name", { text: names[row] });
    const [className, hue] = classes[kinds[row]];
    const kind = add(module, "span", "ce-class");
    kind.style.setProperty("--hue", hue);
    add(kind, "span", "", { text: className });
    kind.append(label(row).slice(className.length)); // A group's size stays in view when its class is cut.
    const settings = add(module, "span", "ce-tag ce-tag-settings");
    for (const [text, title] of tags[row] ?? []) add(module, "span", "ce-tag", { text, title });
    const hidden = add(module, "span", "ce-tag ce-tag-match", { title: "Unfold to show them" });
    addBar(element, "size", sizes[row][0], sizes[row][1]);
    const bars = add(element, "span", "ce-bars");
    const backend = add(element, "select", "ce-backend", { "aria-label": `Backend of ${name}` });
    const choose = addChoices(backend, link.get("backends"), async (name) => {
      await link.ask({ action: "backend", row, name });
      if (backend.value === name) choose(parts.chosen); // The kernel's answer says what the plan holds.
    });
    const state = add(add(element, "span", "ce-state"), "span", "ce-chip");
    const [sign, words] = [add(state, "span"), add(state, "span", "ce-words")];
    const parts = { element, toggle, settings, hidden, bars, backend, choose, state, sign, words };

    element.onclick = ({ target }) => {
      if (backend.contains(target)) return;
      cursor = row;
      if (target === toggle) link.send({ action: "toggle", row });
      else if (target === hidden) unfoldMatches(row);
      else if (target === twisty && children[row].length) fold(row, !expanded.has(row));
      else link.send({ action: "inspect", row });
      viewport.focus({ preventScroll: true });
      draw();
    };
    return parts;
  }

  function update(row, parts) {
    const { element, toggle, settings, hidden, bars, backend, state, sign, words } = parts;
    const { kinds: switchKinds, rows: switchOf } = link.get("switches");
    const [position, backendName, otherSettings] = switchKinds[switchOf[row]];
    const open = children[row].length ? isOpen(row) : null;
    const chip = link.get("chips")[row];
    const [stateName, stateText] = chip && !(chip[2] && open) ? chip : ["", ""];
    const inside = open === false ? matchesBelow[row] : 0;
    setAttributes(element, {
      "aria-expanded": open, "aria-checked": CHECKED[position], "data-position": position,
      "aria-label": [names[row], label(row), matches.has(row) && "selector match", stateText].filter(Boolean).join(", "),
      "aria-current": row === link.get("inspected"),
    });
    element.classList.toggle("ce-match", matches.has(row));
    element.classList.toggle("ce-cursor", row === cursor);
    setAttributes(toggle, {
      "aria-checked": CHECKED[position], disabled: position === "none" ? "" : null,
      title: { inside: "Compiled as part of a region above", mixed: "Partly compiled" }[position] ?? null,
    });
    setAttributes(hidden, { text: inside ? `${inside} ${inside === 1 ? "match" : "matches"}` : "" });
    const settingsText = position === "mixed" && open ? "" : otherSettings;
    setAttributes(settings, { text: settingsText, title: settingsText });
    const chosen = backendName || (CHECKED[position] === "false" ? "not compiled" : "several");
    if (chosen !== parts.chosen) parts.choose((parts.chosen = chosen));
    backend.disabled = position === "none";
    backend.tabIndex = row === cursor ? 0 : -1;
    const wordsAt = stateText.search(/ [a-z]|$/);
    setAttributes(state, { "data-state": stateName, title: stateText });
    setAttributes(sign, { text: stateText.slice(0, wordsAt) });
    setAttributes(words, { text: stateText.slice(wordsAt) });
    const cells = link.get("bars").map(({ kind, rows }) => [kind, ...(rows[row] ?? [0, ""])]);
    fillIfChanged(bars, cells, (cell) => addBar(bars, ...cell));
  }

  function drawColumns() {
    const titles = link.get("bars").map(({ kind, title }) => [kind, title]);
    fillIfChanged(barTitles, titles, ([kind, text]) => add(barTitles, "span", `ce-bar ce-bar-${kind}`, { text }));
    const count = (wanted) => titles.filter(([kind]) => kind === wanted).length;
    const states = Math.sign(Object.keys(link.get("chips")).length);
    const wanted = { signs: states, words: states, backend: 1, size: 1, error: count("error"), ceiling: count("ceiling"), heat: count("heat"), compile: count("compile") };
    setAttributes(frame, { "data-columns": fittingColumns(viewport.clientWidth, wanted).join(" ") });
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
    drawColumns();
    head.style.marginRight = `${viewport.offsetWidth - viewport.clientWidth}px`;
    setAttributes(viewport, { "aria-activedescendant": drawn.has(cursor) ? `${id}-${cursor}` : null });
  }

  const setExpanded = (rows) => link.save("expanded", [...new Set(rows)]);

  function unfoldMatches(clicked) {
    setExpanded([...expanded, ...[...names.keys()].filter((above) => matchesBelow[above])]);
    goTo(link.get("matches").find((row) => row > clicked));
  }

  function fold(row, open) {
    if (!children[row].length || !unfoldable[row]) return;
    setExpanded(open ? [...expanded, row] : [...expanded].filter((other) => other !== row));
  }

  function scrollTo(row) {
    const top = shown.indexOf(row) * ROW_HEIGHT;
    if (top < 0) return;
    viewport.scrollTop = Math.min(top, Math.max(viewport.scrollTop, top + ROW_HEIGHT - viewport.clientHeight));
  }

  /** Puts the cursor on a row, or on the folded one that holds it, and brings it into view with those after it. */
  function goTo(row) {
    while (row > 0 && !kept[row]) row = parents[row];
    if (!kept[row]) return;
    const top = shown.indexOf((cursor = row)) * ROW_HEIGHT;
    const isInView = top >= viewport.scrollTop && top + ROW_HEIGHT <= viewport.scrollTop + viewport.clientHeight;
    if (!isInView) viewport.scrollTop = top - 2 * ROW_HEIGHT;
    draw();
  }

  function goToFound() {
    const wanted = search.value.trim().toLowerCase();
    goTo(wanted ? shown.find((row) => finds(row, wanted)) : cursor);
  }

  function readMatches() {
    matches = new Set(link.get("matches"));
    matchesBelow = names.map(() => 0);
    for (let row = names.length - 1; row > 0; row--) matchesBelow[parents[row]] += matchesBelow[row] + matches.has(row);
    draw();
  }

  // A plot has selected rows. Where it stands below the tree, they may lie above the window's edge.
  frame.addEventListener("ce-reveal", async () => {
    await link.model.state_change;
    goTo(link.get("inspected") ?? link.get("matches")[0]);
    drawn.get(cursor)?.element.scrollIntoView({ block: "nearest" });
  });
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
      ArrowRight: () => (open && (expanded.has(cursor) || !unfoldable[cursor]) ? move(1) : fold(cursor, true)),
      ArrowLeft: () => (open && unfoldable[cursor] && expanded.has(cursor) ? fold(cursor, false) : (cursor = Math.max(0, parents[cursor]))),
      " ": () => link.send({ action: "toggle", row: cursor }),
      Enter: () => link.send({ action: "inspect", row: cursor }),
      "/": () => search.focus(),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    event.stopPropagation();
    if (!kept[cursor] && event.key !== "/") return; // The search has found nothing.
    action();
    scrollTo(cursor);
    draw();
  };
  search.oninput = () => link.save("search", search.value);
  search.onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== "ArrowDown") return;
    event.preventDefault();
    if (shown.length) viewport.focus();
  };

  function readView() {
    expanded = new Set(link.get("expanded"));
    if (search.value !== link.get("search")) search.value = link.get("search");
    listRows();
  }
  const readers = {
    expanded: [readView],
    search: [readView, goToFound],
    matches: [readView, readMatches, () => goTo(link.get("matches")[0])],
    inspected: [readView, () => goTo(link.get("inspected"))],
    switches: [draw],
    chips: [draw],
    bars: [draw],
  };
  for (const [trait, steps] of Object.entries(readers)) link.on(`change:${trait}`, () => steps.forEach((step) => step()));
  readView();
  readMatches();
  const resizes = new ResizeObserver(draw);
  resizes.observe(viewport);
  return () => resizes.disconnect();
});
