// The selector box: a combobox whose count, error and completions come from the kernel.

function render({ model, el }) {
  const id = `ce-${Math.random().toString(36).slice(2)}`;
  el.classList.add("ce-selector");
  el.dataset.lmSuppressShortcuts = "true";
  el.innerHTML = `
    <div class="ce-selector-box">
      <input role="combobox" aria-label="Selector" aria-autocomplete="list" aria-controls="${id}"
        aria-describedby="${id}-error" spellcheck="false" autocomplete="off"
        placeholder="Select modules:  @repeated   **.mlp   model.layers[:4]   :Linear">
      <span class="ce-count" role="status"></span>
      <ul role="listbox" id="${id}" aria-label="Completions" hidden></ul>
    </div>
    <div class="ce-selector-error" id="${id}-error"></div>`;
  const [input, count, list, error] = ["input", ".ce-count", "ul", ".ce-selector-error"].map((s) => el.querySelector(s));
  let [offering, chosen] = [false, -1];
  // An answer to earlier text may arrive after the next keystroke.
  const completions = () => (model.get("answer").text === input.value ? model.get("answer").completions : []);

  function type(text) {
    input.value = text;
    [offering, chosen] = [true, -1];
    model.send({ text });
    draw();
  }

  function draw() {
    const answer = model.get("answer");
    const offers = offering ? completions() : [];
    count.textContent = answer.count;
    // Half a name is no mistake while there are ways to finish it.
    error.textContent = offering && answer.completions.length ? "" : answer.error;
    input.setAttribute("aria-invalid", Boolean(error.textContent));
    input.setAttribute("aria-expanded", offers.length > 0);
    input.setAttribute("aria-activedescendant", chosen < 0 ? "" : `${id}-${chosen}`);
    list.hidden = !offers.length;
    list.replaceChildren();
    offers.forEach((text, index) => {
      const option = list.appendChild(document.createElement("li"));
      Object.assign(option, { id: `${id}-${index}`, textContent: text });
      option.setAttribute("role", "option");
      option.setAttribute("aria-selected", index === chosen);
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

  input.oninput = () => type(input.value);
  input.onfocus = () => offer(true);
  input.onblur = () => offer(false);
  input.onkeydown = (event) => {
    const offers = offering ? completions() : [];
    if (event.key === "ArrowDown" && !offering) offering = true;
    else if (event.key === "ArrowDown") chosen = Math.min(chosen + 1, offers.length - 1);
    else if (event.key === "ArrowUp") chosen = Math.max(chosen - 1, -1);
    else if (event.key === "Enter" && offers[chosen]) type(offers[chosen]);
    else if (event.key === "Tab" && !event.shiftKey && input.value && offers.length) type(offers[Math.max(chosen, 0)]);
    else if (event.key === "Escape" || event.key === "Enter") offer(false);
    else return;
    event.preventDefault();
    event.stopPropagation();
    draw();
  };

  function read() {
    const { text, typed } = model.get("answer");
    // While the user types, the box is ahead of the kernel.
    if (!typed || document.activeElement !== input) input.value = text;
    input.dataset.answered = text;
    draw();
  }
  model.on("change:answer", read);
  read();
}

export default { render };
