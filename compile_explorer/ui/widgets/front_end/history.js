// The table of trials. Text reaches the page through textContent alone.

const TITLES = ["Trial", "Plan", "Verdict", "Speed-up", "Step", "Compile", "Break-even", "Outputs", ""];

const add = (parent, tag, properties = {}) => Object.assign(parent.appendChild(document.createElement(tag)), properties);

function render({ model, el }) {
  const empty = add(el, "p", { className: "ce-soft", textContent: "Each finished trial will be listed here." });
  const table = add(add(el, "div", { className: "ce-scroll" }), "table", { ariaLabel: "Trials" });
  const head = table.createTHead().insertRow();
  for (const title of TITLES) add(head, "th", { textContent: title });
  const body = table.createTBody();
  const rows = [];

  function addRow({ cells, tone }, index) {
    const row = body.insertRow();
    const label = add(row.insertCell(), "label");
    const box = add(label, "input", { type: "checkbox", ariaLabel: `Compare trial ${index}` });
    label.append(` ${index}`);
    for (const text of cells) add(row, "td", { textContent: text });
    row.cells[2].className = `ce-${tone}`;
    const back = add(row.insertCell(), "button", { className: "ce-link", ariaLabel: `Go back to trial ${index}` });
    back.onclick = () => model.send({ action: "restore", index });
    box.onclick = (event) => {
      const indices = [...rows.keys()].filter((other) => rows[other].box.checked);
      if (indices.length) model.send({ action: "compare", indices });
      else event.preventDefault(); // The plot needs one.
    };
    return { box, back };
  }

  function draw() {
    const trials = model.get("trials");
    [empty.hidden, table.hidden] = [trials.length > 0, trials.length === 0];
    trials.forEach((trial, index) => {
      const { box, back } = (rows[index] ??= addRow(trial, index));
      box.checked = trial.picked;
      back.textContent = trial.current ? "This plan" : "Go back";
      back.classList.toggle("ce-soft", trial.current);
    });
  }
  model.on("change:trials", draw);
  draw();
}

export default { render };
