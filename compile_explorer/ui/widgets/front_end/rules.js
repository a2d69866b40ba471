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
  let isAsking = false;

  async function act(action, index) {
    if (isAsking) return; // The numbers on screen are about to change.
    isAsking = true;
    list.focus({ preventScroll: true });
    await link.ask({ action, index });
    isAsking = false;
    const moved = action !== "remove" && list.children[index + (action === "up" ? -1 : 1)];
    if (moved && document.activeElement === list) moved.querySelector(`.ce-${action}:enabled`)?.focus();
  }

  function draw() {
    const rules = link.get("rules");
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
        button.onclick = (event) => event.detail > 1 || act(action, index);
      }
    });
  }
  link.on("change:rules", draw);
  draw();
});
