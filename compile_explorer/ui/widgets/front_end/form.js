// A row's settings. A field is sent when it changes: text on Enter or on leaving it.

/** Gives the control, and how to show a value in it; undefined is "several". */
function addField(parent, { name, choices, placeholder }, send) {
  const label = add(parent, "label", "ce-field");
  add(label, "span", "", { text: name });
  const control = add(label, choices ? "select" : "input", "", { "aria-label": name });
  if (choices) {
    const choose = addChoices(control, choices, send);
    return { control, show: (value) => choose(value ?? "several") };
  }
  if (placeholder) {
    control.spellcheck = false;
    const show = (value) => Object.assign(control, { value: value ?? "", placeholder: value === undefined ? "several" : placeholder });
    control.onchange = () => send(control.value);
    control.onkeydown = ({ key }) => {
      if (key === "Escape") send(undefined);
    };
    return { control, show };
  }
  control.type = "checkbox";
  const show = (value) => Object.assign(control, { checked: value === true, indeterminate: value === undefined });
  control.onchange = () => send(control.checked);
  return { control, show };
}

export default linked((link, el) => {
  const form = add(el, "div", "ce-form");
  const fields = new Map(link.get("fields").map((field) => [field.name, addField(form, field, sender(field.name))]));
  const warning = add(el, "p", "ce-bad");
  const note = add(el, "p", "ce-soft");
  let drawn = {};

  /** Refused text stays to be mended. Anything else is what the plan holds. */
  const valueOf = (shown, name) => shown.refused[name] ?? shown.values[name];

  function sender(name) {
    return async (value) => {
      const { row } = drawn;
      const { control, show } = fields.get(name);
      const sent = control.value;
      await link.ask({ row, name, value });
      if (drawn.row === row && control.value === sent) show(valueOf(drawn, name));
    };
  }

  function draw() {
    const shown = link.get("shown");
    if (!shown.values) return;
    for (const [name, { control, show }] of fields) {
      if (shown.row !== drawn.row || valueOf(shown, name) !== valueOf(drawn, name)) show(valueOf(shown, name));
      control.setAttribute("aria-invalid", name in shown.refused);
    }
    const refused = Object.keys(shown.refused).join(" and ");
    warning.textContent = refused && `Not applied: ${refused}. Mend it, or press Esc in its box.`;
    note.textContent = shown.note;
    drawn = shown;
  }
  link.on("change:shown", draw);
  draw();
});
