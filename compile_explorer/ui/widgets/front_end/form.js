// A row's settings. A field is sent when it changes: a list at once, text on Enter or on leaving it.

/** Gives the control, and how to read it and to show a value in it; undefined is "several". */
function addField(parent, { name, choices, placeholder }) {
  const label = add(parent, "label", "ce-field");
  add(label, "span", "", { text: name });
  const control = add(label, choices ? "select" : "input", "", { "aria-label": name });
  if (choices) {
    const choose = addChoices(control, choices);
    return { control, read: () => control.value, show: (value) => choose(value ?? "several") };
  }
  if (placeholder) {
    control.spellcheck = false;
    const show = (value) => Object.assign(control, { value: value ?? "", placeholder: value === undefined ? "several" : placeholder });
    return { control, read: () => control.value, show, isTyped: true };
  }
  control.type = "checkbox";
  const show = (value) => Object.assign(control, { checked: value === true, indeterminate: value === undefined });
  return { control, read: () => control.checked, show };
}

export default linked((link, el) => {
  const form = add(el, "div", "ce-form");
  const fields = new Map(link.get("fields").map((field) => [field.name, addField(form, field)]));
  const note = add(el, "p", "ce-soft");
  let drawn = {};

  for (const [name, field] of fields) {
    field.control.onchange = async () => {
      await link.ask({ row: drawn.row, name, value: field.read() });
      // After a refusal, a list goes back to what the plan holds, and text stays to be mended.
      if (!field.isTyped) field.show(drawn.values[name]);
    };
  }

  function draw() {
    const shown = link.get("shown");
    if (!shown.values) return;
    for (const [name, field] of fields) {
      if (shown.row !== drawn.row || shown.values[name] !== drawn.values[name]) field.show(shown.values[name]);
    }
    note.textContent = shown.note;
    drawn = shown;
  }
  link.on("change:shown", draw);
  draw();
});
