// What concerns the explorer as a whole. Each function starts something, and gives the way to stop it.

const LOST_POLL_MS = 5000;
const THEME_CHECK_MS = 400;
const GONE_AFTER_MS = 3000;
const COPIED_MS = 2000;
const NO_SHORTCUTS = "data-lm-suppress-shortcuts";

/** Some front ends drop what a kernel thread sends, so the page asks, and the kernel answers in its handler. */
function pollKernel(link) {
  let [timer, stopped] = [undefined, false];
  function askIn(delay) {
    clearTimeout(timer);
    if (stopped || !link.get("poll_ms") || !link.model.comm_live) return;
    timer = setTimeout(() => {
      askIn(LOST_POLL_MS); // One question at a time, so that none pile up behind a busy kernel.
      link.ask({ action: "poll" }).then(askSoon);
    }, delay);
  }
  const askSoon = () => askIn(link.get("poll_ms"));
  link.on("change:poll_ms", askSoon);
  askSoon();
  return () => {
    stopped = true;
    clearTimeout(timer);
  };
}

/** Figures are drawn in the kernel, which has to know whether the text around them is light. */
function reportTheme(link, el) {
  let reported;
  const timer = setInterval(() => {
    if (!el.isConnected || document.hidden) return;
    const [red, green, blue] = getComputedStyle(el).color.match(/[\d.]+/g).map(Number);
    const dark = red + green + blue > 384;
    if (dark !== reported) link.save("dark", (reported = dark));
  }, THEME_CHECK_MS);
  return () => clearInterval(timer);
}

let [views, goneTimer] = [0, undefined];

/** The kernel starts a worker for the first view, and ends it when the last has been gone for a while. */
function reportPresence(link) {
  clearTimeout(goneTimer);
  if (views++ === 0) link.send({ action: "shown" });
  return () => {
    if (--views === 0) goneTimer = setTimeout(() => link.send({ action: "removed" }), GONE_AFTER_MS);
  };
}

/** Calls `listener` for events anywhere in the explorer, before the notebook hears of them. */
function listen(el, type, listener) {
  const filter = (event) => el.closest(".ce-explorer")?.contains(event.target) && listener(event);
  window.addEventListener(type, filter, true);
  return () => window.removeEventListener(type, filter, true);
}

/** The notebook's shortcuts match the focused element itself, so a mark on one around it would not stop them. */
function keepKeys(el) {
  let marked = null;
  const stops = [
    listen(el, "keydown", ({ target, key, ctrlKey, metaKey }) => {
      marked?.removeAttribute(NO_SHORTCUTS);
      marked = (ctrlKey || metaKey) && key === "s" ? null : target; // Saving stays the notebook's.
      marked?.setAttribute(NO_SHORTCUTS, "");
    }),
    // Or JupyterLab would cancel Enter in every text box.
    listen(el, "beforeinput", (event) => event.stopPropagation()),
    // Or a click between the controls would hand the keys to the cell.
    listen(el, "mousedown", () => (el.closest(".ce-explorer").tabIndex = -1)),
  ];
  return () => stops.forEach((stop) => stop());
}

function copyOnClick(el) {
  return listen(el, "click", async ({ target: button }) => {
    if (!button.matches(".ce-copy")) return;
    const code = button.nextElementSibling;
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(code); // A page that came over plain HTTP has no clipboard object.
      button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
    }
    setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
  });
}

function sayWhenKernelIsGone(link, el) {
  const text = "The kernel has restarted, so this explorer is gone. Run its cell again.";
  const note = add(el, "div", "ce-note ce-note-warning ce-gone", { role: "alert", text });
  function draw() {
    note.hidden = link.model.comm_live;
    for (const part of el.parentElement?.children ?? []) part.inert = part !== el && !note.hidden;
  }
  link.on("comm_live_update", draw);
  draw();
}

export default linked((link, el) => {
  sayWhenKernelIsGone(link, el);
  const stops = [
    pollKernel(link),
    reportTheme(link, el),
    reportPresence(link),
    keepKeys(el),
    copyOnClick(el),
    keepPictureSaved(link),
  ];
  return () => stops.forEach((stop) => stop());
});
