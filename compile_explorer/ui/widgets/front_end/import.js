// Three ways to hand over a configuration or a plan: pasted, uploaded, or by its path.

export default linked((link, el) => {
  add(el, "p", "ce-soft", { text: "Start from a saved plan, or from another system's YAML, JSON or TOML. A whole training configuration will do." });
  const text = add(el, "textarea", "", { rows: 6, spellcheck: false, placeholder: "Paste it here", "aria-label": "Configuration" });
  const line = add(el, "div", "ce-path");
  const paste = add(line, "button", "jupyter-button", { text: "Load text" });
  const upload = add(line, "button", "jupyter-button", { text: "Upload…" });
  const picker = add(line, "input", "", { type: "file", hidden: "" });
  const load = (source) => link.send({ ...source, system: system.value });
  addPathLine(el, { label: "File", path: "", verb: "Load file", hint: "on the kernel's machine" }, (path) => load({ path }));
  const field = add(add(el, "div", "ce-path"), "label", "ce-field");
  add(field, "span", "", { text: "System" });
  const system = add(field, "select", "", { "aria-label": "System" });
  add(system, "option", "", { value: "", text: "detect it" });
  for (const name of link.get("systems")) add(system, "option", "", { text: name });
  const failure = add(el, "div", "ce-note ce-note-error", { role: "alert", hidden: "" });

  // One more than the limit is enough for the kernel to refuse it, and far more would break the connection.
  const most = link.get("most_bytes") + 1;
  paste.onclick = () => load({ text: text.value.slice(0, most) });
  upload.onclick = () => picker.click();
  picker.onchange = () => {
    const [file] = picker.files;
    const reader = new FileReader();
    reader.onload = () => load({ name: file.name, base64: reader.result.split(",")[1] ?? "" });
    reader.onloadend = () => {
      setAttributes(failure, { hidden: reader.error ? null : "", text: `Cannot read ${file.name}: ${reader.error?.message}` });
      picker.value = ""; // Or the same file could not be picked again once it is mended.
    };
    reader.readAsDataURL(file.slice(0, most));
  };
});
