// What concerns the explorer as a whole. Each function starts something, and gives the way to stop it.

const LOST_POLL_MS = 5000;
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

/** A control that is disabled, hidden or removed would drop the focus, and hand the keys to the notebook. */
function keepFocus(el) {
  let [before, current] = [null, null];
  const isUsable = (element) => element?.isConnected && !element.disabled && element.offsetParent !== null;
  const changes = new MutationObserver(() => {
    if (!current || isUsable(current) || ![current, document.body].includes(document.activeElement)) return;
    // An answer leads back to what asked. A neighbour would get a repeated Enter, so the others pass to their box.
    let next = !current.isConnected && isUsable(before) ? before : current.parentElement;
    while (next && !isUsable(next)) next = next.parentElement;
    next ??= el.closest(".ce-explorer");
    if (next && next.tabIndex < 0) next.tabIndex = -1;
    next?.focus({ preventScroll: true });
  });
  function follow({ type, target }) {
    const explorer = el.closest(".ce-explorer");
    if (!explorer?.contains(target)) {
      [before, current] = [null, null];
      changes.disconnect();
    } else if (type === "focusin" && target !== current) {
      [before, current] = [current, target];
      changes.observe(explorer, { subtree: true, childList: true, attributeFilter: ["disabled", "class"] });
    }
  }
  const types = ["focusin", "pointerdown"];
  types.forEach((type) => window.addEventListener(type, follow, true));
  return () => {
    types.forEach((type) => window.removeEventListener(type, follow, true));
    changes.disconnect();
  };
}

/** Where the tabs are below the tree, one that is opened from here may lie below the window's edge. */
function revealTabs(link, el) {
  link.on("change:tab_openings", () => {
    const explorer = el.closest(".ce-explorer");
    if (!explorer?.contains(document.activeElement)) return;
    const [tree, tabs] = [".ce-tree", ".ce-tabs"].map((part) => explorer.querySelector(part));
    if (tabs.getBoundingClientRect().top < tree.getBoundingClientRect().bottom) return;
    setTimeout(() => tabs.scrollIntoView({ block: "nearest" }), DOUBLE_CLICK_MS);
  });
}

/** The monitor's tables are replaced whole while the loop runs. */
function keepScrolling(el) {
  let [tables, places] = [null, []];
  const boxes = () => [...tables.querySelectorAll(".ce-scroll")];
  const changes = new MutationObserver(() => boxes().forEach((box, at) => box.scrollTo(...(places[at] ?? [0, 0]))));
  const stop = listen(el, "scroll", ({ target }) => {
    if (!target.closest(".ce-steps")) return;
    tables = target.closest(".ce-steps");
    places = boxes().map((box) => [box.scrollLeft, box.scrollTop]);
    changes.observe(tables, { subtree: true, childList: true });
  });
  return () => {
    stop();
    changes.disconnect();
  };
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

/** The widgets themselves notice only a restart that the user has asked for. */
function sayWhenKernelIsGone(link, el) {
  const note = add(el, "div", "ce-note ce-note-warning ce-gone", { role: "alert" });
  const { kernel } = link.model.widget_manager;
  const signals = [kernel?.statusChanged, kernel?.connectionStatusChanged, kernel?.disposed].filter(Boolean);
  function draw() {
    const hasEnded = kernel?.isDisposed || ["dead", "autorestarting", "terminating"].includes(kernel?.status);
    if (hasEnded && link.model.comm_live) link.model.comm_live = false;
    note.hidden = link.model.comm_live && (kernel?.connectionStatus ?? "connected") === "connected";
    note.textContent = link.model.comm_live
      ? "The connection to the kernel is lost. This explorer goes on when it is back."
      : "The kernel has ended or restarted, so this explorer is gone. Run its cell again.";
    for (const part of el.parentElement?.children ?? []) part.inert = part !== el && !note.hidden;
  }
  link.on("comm_live_update", draw);
  signals.forEach((signal) => signal.connect(draw));
  draw();
  return () => signals.forEach((signal) => signal.disconnect(draw));
}

export default linked((link, el) => {
  revealTabs(link, el);
  const stops = [
    sayWhenKernelIsGone(link, el),
    keepFocus(el),
    pollKernel(link),
    reportPresence(link),
    keepKeys(el),
    keepScrolling(el),
    copyOnClick(el),
    keepPictureSaved(link),
  ];
  return () => stops.forEach((stop) => stop());
});
