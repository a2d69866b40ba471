// The plan's rules, in order.

const BUTTONS = [
  ["up", "↑", (number) => `Move rule ${number} up`],
  ["down", "↓", (number) => `Move rule ${number} down`],
  ["remove", "✕", (number) => `Remove rule ${number}`],
];

export default linked((link, el) => {
  const head = add(el, "p");
  add(head, "b", "", { text: "Plan " });
  const about = add(head, "span", "ce-soft");
  const list = add(el, "ol", "", { "aria-label": "Rules", tabindex: -1 });
  let [isAsking, isPressed] = [false, false];

  async function act(action, index, { selector, outcome }) {
    if (isAsking) return; // The numbers on screen are about to change.
    isAsking = true;
    list.focus({ preventScroll: true });
    await link.ask({ action, index, selector, outcome });
    isAsking = false;
    const moved = action !== "remove" && list.children[index + (action === "up" ? -1 : 1)];
    if (moved && document.activeElement === list) moved.querySelector(`.ce-${action}:enabled`)?.focus();
  }

  // A press ends the typing in a setting's box. The rules that this changes must not move under the pointer.
  list.onpointerdown = () => {
    isPressed = true;
    const released = new AbortController();
    const release = () => {
      released.abort();
      setTimeout(() => {
        isPressed = false;
        if (link.get("rules") !== drawn) draw();
      });
    };
    for (const type of ["pointerup", "pointercancel"]) {
      window.addEventListener(type, release, { capture: true, signal: released.signal });
    }
  };

  let drawn;

  function draw() {
    if (isPressed) return;
    const rules = (drawn = link.get("rules"));
    about.textContent = ["No rules, so all runs eager.", ""][rules.length] ?? "The last rule that reaches a module wins.";
    list.replaceChildren();
    rules.forEach((rule, index) => {
      const item = add(list, "li");
      add(item, "code", "ce-rule", { text: `${rule.selector} → ${rule.outcome}` });
      if (rule.idle) add(item, "span", "ce-tag", { text: "no effect", title: "The plan is the same without it" });
      for (const [action, text, label] of BUTTONS) {
        const [title, disabled] = [label(index + 1), rule[action] === false ? "" : null];
        const button = add(item, "button", `ce-${action}`, { text, title, "aria-label": title, disabled });
        // The second half of a double click would hit the rule that has moved up.
        button.onclick = (event) => event.detail > 1 || act(action, index, rule);
      }
    });
  }
  link.on("change:rules", draw);
  draw();
});
