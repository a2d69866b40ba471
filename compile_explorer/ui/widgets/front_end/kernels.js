// Source, graph and kernels. Picking a row marks those in the other columns that share a node with it.

const TITLES = ["Source", "Graph", "Generated code"];
const HINT = "Pick a line, or use the arrow keys.";

export default linked((link, el) => {
  const head = add(el, "div", "ce-kernels-head");
  const [title, serves] = [add(head, "b"), add(head, "span", "ce-soft")];
  const choice = add(el, "select", "", { "aria-label": "Graph" });
  choice.onchange = () => link.send({ graph: Number(choice.value) });
  const note = add(el, "p", "ce-note");
  const grid = add(el, "div", "ce-kernel-columns");
  const columns = TITLES.map((name) => {
    const box = add(grid, "div");
    add(box, "h5", "", { text: name });
    const list = add(box, "div", "ce-rows-of-code", { role: "listbox", tabindex: 0, "aria-label": name });
    return { box, list, rows: [] };
  });
  const about = add(columns[2].box, "p", "ce-soft ce-kernel-about", { "aria-live": "polite" });
  const code = add(columns[2].box, "pre", "ce-kernel-code", { tabindex: 0, "aria-label": "The kernel's code" });
  let picked = null;

  /** Unlike scrollIntoView, it leaves the notebook where it is. */
  function reveal(list, { element }, margin) {
    const top = element.offsetTop - list.scrollTop;
    if (top < 0) list.scrollTop += top - margin;
    else if (top + element.offsetHeight > list.clientHeight) {
      list.scrollTop += margin ? top - margin : top + element.offsetHeight - list.clientHeight;
    }
  }

  function pick(column, row) {
    picked = row;
    const nodes = new Set(row?.nodes);
    for (const each of columns) {
      for (const other of each.rows) {
        other.isMarked = each !== column && Boolean(other.nodes?.some((node) => nodes.has(node)));
        other.element.classList.toggle("ce-marked", other.isMarked);
        setAttributes(other.element, { "aria-selected": other === row });
      }
      const marked = each.rows.filter((other) => other.isMarked);
      // In the source, the innermost line has the fewest nodes.
      if (each === columns[0]) marked.sort((a, b) => a.nodes.length - b.nodes.length);
      // A generated kernel has more to show than a library's call.
      if (each === columns[2]) marked.sort((a, b) => b.code.includes("\n") - a.code.includes("\n"));
      each.current = each === column ? row : marked[0];
      setAttributes(each.list, { "aria-activedescendant": each.current?.element.id ?? null });
      if (each.current) reveal(each.list, each.current, each === column ? 0 : 40);
    }
    const kernel = columns[2].current;
    const otherwise = !columns[2].rows.length ? "" : row ? "No kernel is known to come from this line." : HINT;
    setAttributes(about, { text: kernel ? `${kernel.text}: ${kernel.detail ?? ""}` : otherwise });
    about.title = about.textContent;
    setAttributes(code, { text: kernel?.code ?? "" });
    code.classList.toggle("ce-one-line", !code.textContent.includes("\n"));
  }

  columns.forEach((column, index) => {
    column.list.onkeydown = (event) => {
      const { rows, current } = column;
      const at = rows.indexOf(current);
      const side = columns[index + ({ ArrowLeft: -1, ArrowRight: 1 }[event.key] ?? NaN)];
      const step = current && current !== picked ? 0 : 1; // The first press takes up the row that is marked.
      const to = { ArrowDown: at + step, ArrowUp: at - step, PageDown: at + 10, PageUp: at - 10, Home: 0, End: Infinity }[event.key];
      if (side) {
        side.list.focus();
        if (side.current) pick(side, side.current);
      } else if (to !== undefined) pick(column, rows[Math.max(0, Math.min(to, rows.length - 1))]);
      else return;
      event.preventDefault();
    };
  });

  function draw() {
    const shown = link.get("shown") ?? { title: "", graphs: [], note: "", columns: [[], [], []] };
    title.textContent = shown.title;
    serves.textContent = shown.graphs.find(([number]) => number === shown.chosen)?.[1] ?? "";
    choice.replaceChildren();
    for (const [value, text] of shown.graphs) add(choice, "option", "", { value, text });
    choice.value = shown.chosen;
    choice.hidden = shown.graphs.length < 2;
    setAttributes(note, { text: shown.note, hidden: shown.note ? null : "" });
    columns.forEach((column, index) => {
      column.list.replaceChildren();
      column.rows = [];
      for (const line of shown.columns[index]) {
        const kind = line.is_heading ? "ce-code-heading" : "ce-code-line";
        const element = add(column.list, "div", kind, { role: "presentation", title: line.detail ?? null });
        if (index !== 1 && !line.is_heading) add(element, "i", "", { text: line.label ?? "" });
        add(element, "span", "", { text: line.text ?? "" });
        if (!line.nodes && !line.code) continue;
        const row = { ...line, element };
        setAttributes(element, { role: "option", id: uniqueId() });
        element.onclick = () => pick(column, row);
        column.rows.push(row);
      }
    });
    pick(null, null);
  }
  link.on("change:shown", draw);
  draw();
});
