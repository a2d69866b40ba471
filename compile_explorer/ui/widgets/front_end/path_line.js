// A box for a path, with its button. The path travels with the click, so it is never an older one.

function addPathLine(parent, { label, path, verb, hint }, use) {
  const line = add(parent, "form", "ce-path");
  const field = add(line, "label", "ce-field");
  add(field, "span", "", { text: label });
  const input = add(field, "input", "", { value: path, spellcheck: false, title: "Paths start at the kernel's folder" });
  const button = add(line, "button", "jupyter-button", { text: verb });
  add(line, "span", "ce-soft", { text: hint });
  line.onsubmit = (event) => {
    event.preventDefault();
    use(input.value.trim());
  };
  return button;
}
