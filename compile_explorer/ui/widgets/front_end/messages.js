// Errors, notices, and an offer with its two answers.

export default linked((link, el) => {
  function draw() {
    el.replaceChildren();
    for (const { tone, text, details, answers } of link.get("messages")) {
      const note = add(el, "div", `ce-note ce-note-${tone}`, { role: tone === "plain" ? "status" : "alert" });
      add(note, "span", "", { text });
      answers?.forEach((answer, index) => {
        add(note, "button", "jupyter-button", { text: answer }).onclick = () => link.send({ yes: index === 0 });
      });
      if (details) {
        const folded = add(el, "details");
        add(folded, "summary", "", { text: "Traceback" });
        add(folded, "pre", "", { text: details });
      }
    }
  }
  link.on("change:messages", () => {
    draw();
    // Only for one who is at work here: a cell further down may have caused it.
    const isInUse = el.closest(".ce-explorer")?.contains(document.activeElement);
    if (isInUse) el.querySelector(".ce-note")?.scrollIntoView({ block: "nearest" });
  });
  draw();
});
