// The table of trials, the newest first.

const TITLES = ["Trial", "Plan", "Verdict", "Speed-up", "Step", "Compile", "Break-even", "Outputs"];

export default linked((link, el) => {
  const empty = add(el, "p", "ce-soft", { text: "Each finished trial will be listed here." });
  const table = add(add(el, "div", "ce-scroll"), "table", "", { "aria-label": "Trials" });
  const head = table.createTHead().insertRow();
  for (const text of TITLES) add(head, "th", "", { text });
  const body = table.createTBody();
  const rows = [];

  function addRow({ cells, tone }, index) {
    const row = body.insertRow(0);
    const label = add(row.insertCell(), "label");
    const box = add(label, "input", "", { type: "checkbox", "aria-label": `Compare trial ${index}` });
    label.append(` ${index}`);
    cells.forEach((text, column) => add(row, "td", "", { text, "data-title": TITLES[column + 1] }));
    row.cells[2].className = `ce-${tone}`;
    const back = add(row.cells[0], "button", "ce-link", { "aria-label": `Go back to trial ${index}` });
    back.onclick = () => link.send({ action: "restore", index });
    box.onclick = (event) => {
      const indices = [...rows.keys()].filter((other) => rows[other].box.checked);
      if (indices.length) link.send({ action: "compare", indices });
      else event.preventDefault(); // The plot needs one.
    };
    return { box, back };
  }

  function draw() {
    const trials = link.get("trials");
    [empty.hidden, table.hidden] = [trials.length > 0, trials.length === 0];
    trials.forEach((trial, index) => {
      const { box, back } = (rows[index] ??= addRow(trial, index));
      box.checked = trial.picked;
      back.textContent = trial.current ? "This plan" : "Go back";
      back.classList.toggle("ce-soft", trial.current);
    });
  }
  link.on("change:trials", draw);
  draw();
});
