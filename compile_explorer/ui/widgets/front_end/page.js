// What every part's script starts with. Text reaches the page through textContent alone.

const DOUBLE_CLICK_MS = 400; // Its second half must hit what its first did, so nothing scrolls meanwhile.

/** @param {Element} parent @param {string} tag @param {string} className @param {object} attributes */
function add(parent, tag, className = "", attributes = {}) {
  const element = parent.appendChild(document.createElement(tag));
  element.className = className;
  setAttributes(element, attributes);
  return element;
}

/** `text` is the element's text, and null removes an attribute. */
function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    // Writing an unchanged value would still cost a layout.
    if (name === "text") {
      if (element.textContent !== value) element.textContent = value;
    } else if (value === null) element.removeAttribute(name);
    else if (element.getAttribute(name) !== String(value)) element.setAttribute(name, value);
  }
}

const uniqueId = () => `ce-${Math.random().toString(36).slice(2)}`;

/**
 * Fills a list from [name, why it cannot be chosen] pairs. Gives a function that shows any text as chosen.
 * Keys step through a closed list, so their choice reaches `onChoice` only on Enter or on leaving it.
 */
function addChoices(select, choices, onChoice) {
  const other = add(select, "option", "", { hidden: "", disabled: "", value: "" });
  for (const [name, reason] of choices) {
    add(select, "option", "", { value: name, text: reason ? `${name}: ${reason}` : name, disabled: reason ? "" : null });
  }
  let [chosen, isKey] = ["", false];
  const setPending = (is) => {
    select.classList.toggle("ce-pending", is);
    select.title = is ? "Enter applies it, and Esc goes back" : "";
  };
  function show(text) {
    other.textContent = chosen = text;
    select.value = choices.some(([name]) => name === text) ? text : "";
    setPending(false);
  }
  const isPending = () => select.classList.contains("ce-pending");
  function apply() {
    setPending(false);
    onChoice(select.value);
  }
  select.onchange = () => (isKey ? setPending(select.value !== chosen) : apply());
  select.onblur = () => isPending() && apply();
  select.onkeydown = select.onkeypress = (event) => {
    isKey = true;
    setTimeout(() => (isKey = false)); // The change that a key makes comes before this.
    if (!isPending() || !["Enter", "Escape"].includes(event.key)) return;
    event.preventDefault();
    if (event.key === "Enter") apply();
    else show(chosen);
  };
  return show;
}

/** An anywidget that renders from its link (see link.py). `link.ask` resolves once the kernel's answer is drawn. */
function linked(render) {
  return {
    async render({ model: host, el }) {
      const model = await host.widget_manager.get_model(host.get("link").replace("IPY_MODEL_", ""));
      const waiting = new Map();
      const link = {
        model,
        get: (name) => model.get(name),
        on: (event, listener) => model.on(event, listener, link),
        save(name, value) {
          model.set(name, value);
          model.save_changes();
        },
        send: (message) => model.comm_live && model.send(message),
        ask(message) {
          const ticket = uniqueId();
          link.send({ ...message, ticket });
          return new Promise((resolve) => waiting.set(ticket, resolve));
        },
      };
      link.on("msg:custom", ({ ticket }) => {
        waiting.get(ticket)?.(model.state_change); // Updates that came before it may still be on their way in.
        waiting.delete(ticket);
      });
      const stop = render(link, el);
      return () => {
        model.off(null, null, link);
        stop?.();
      };
    },
  };
}
