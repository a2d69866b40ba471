// The selector box: a combobox whose count, error and completions come from the kernel.

export default linked((link, el) => {
  const id = uniqueId();
  el.innerHTML = `
    <div class="ce-selector-box">
      <input role="combobox" aria-label="Selector" aria-autocomplete="list" aria-controls="${id}"
        aria-describedby="${id}-error" spellcheck="false" autocomplete="off"
        placeholder="Select modules:  @repeated   **.mlp   model.layers[:4]   :Linear">
      <span class="ce-count" role="status"></span>
      <ul role="listbox" id="${id}" aria-label="Completions" hidden></ul>
    </div>
    <div class="ce-selector-error" id="${id}-error"></div>
    <div class="ce-selector-hint" role="status"><span></span> <button class="ce-link"></button></div>`;
  const parts = ["input", ".ce-count", "ul", ".ce-selector-error", ".ce-selector-hint span", ".ce-link"];
  const [input, count, list, error, hint, instead] = parts.map((part) => el.querySelector(part));
  let [offering, chosen] = [false, -1];
  // An answer to earlier text may arrive after the next keystroke.
  function completions() {
    const answer = link.get("answer");
    return offering && answer.text === input.value && !answer.instead ? answer.completions : [];
  }

  function type(text) {
    input.value = text;
    [offering, chosen] = [true, -1];
    link.send({ action: "type", text });
    draw();
  }

  function draw() {
    const answer = link.get("answer");
    const offers = completions();
    count.textContent = answer.count;
    // Half a name is no mistake while there are ways to finish it.
    error.textContent = offering && answer.completions.length ? "" : answer.error;
    hint.textContent = answer.hint;
    setAttributes(instead, { text: `Use ${answer.instead}`, hidden: answer.instead ? null : "" });
    input.setAttribute("aria-invalid", Boolean(error.textContent));
    input.setAttribute("aria-expanded", offers.length > 0);
    input.setAttribute("aria-activedescendant", chosen < 0 ? "" : `${id}-${chosen}`);
    list.hidden = !offers.length;
    list.replaceChildren();
    offers.forEach((text, index) => {
      const option = add(list, "li", "", { id: `${id}-${index}`, text, role: "option", "aria-selected": index === chosen });
      option.onmousedown = (event) => {
        event.preventDefault(); // Keeps the focus in the box.
        type(text);
      };
    });
  }

  function offer(value) {
    [offering, chosen] = [value, -1];
    draw();
  }

  function compile() {
    if (input.value.trim()) link.send({ action: "compile", text: input.value });
    offer(false);
  }

  instead.onclick = () => {
    input.focus();
    type(link.get("answer").instead);
    offer(false);
  };
  input.oninput = () => type(input.value);
  input.onfocus = () => offer(true);
  input.onblur = () => offer(false);
  input.onkeydown = (event) => {
    const offers = completions();
    // A selector that matches is finished, though longer ones may begin like it.
    const completion = offers[chosen] ?? (input.value && !link.get("answer").finished ? offers[0] : undefined);
    if (event.isComposing) return;
    if (event.key === "ArrowDown" && !offering) offering = true;
    else if (event.key === "ArrowDown") chosen = Math.min(chosen + 1, offers.length - 1);
    else if (event.key === "ArrowUp") chosen = Math.max(chosen - 1, -1);
    else if (event.key === "Enter" && offers[chosen]) type(offers[chosen]);
    else if (event.key === "Tab" && !event.shiftKey && completion) type(completion);
    else if (event.key === "Enter") compile();
    else if (event.key === "Escape") offer(false);
    else return;
    event.preventDefault();
    event.stopPropagation();
    draw();
  };

  function read() {
    const { text, typed } = link.get("answer");
    // While the user types, the box is ahead of the kernel.
    if (!typed || document.activeElement !== input) input.value = text;
    input.dataset.answered = text;
    draw();
  }
  link.on("change:answer", read);
  read();
});
