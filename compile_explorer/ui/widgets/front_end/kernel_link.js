// What the page tells the kernel unasked. It is joined to the front of tree.js.

const LOST_POLL_MS = 5000;
const THEME_CHECK_MS = 400;
const GONE_AFTER_MS = 3000;

/** Some front ends drop what a kernel thread sends, so the page asks, and the kernel answers in its handler. */
function pollKernel(model) {
  let timer;
  function askIn(delay) {
    clearTimeout(timer);
    if (!model.get("poll_ms")) return;
    timer = setTimeout(() => {
      askIn(LOST_POLL_MS); // One question at a time, so that none pile up behind a busy kernel.
      model.send({ action: "poll" });
    }, delay);
  }
  const askSoon = () => askIn(model.get("poll_ms"));
  model.on("msg:custom", askSoon);
  model.on("change:poll_ms", askSoon);
  askSoon();
  return () => clearTimeout(timer);
}

/** Figures are drawn in the kernel, which has to know whether the text around them is light. */
function reportTheme(model, element) {
  const timer = setInterval(() => {
    if (!element.isConnected || document.hidden) return;
    const [red, green, blue] = getComputedStyle(element).color.match(/[\d.]+/g).map(Number);
    const dark = red + green + blue > 384;
    if (element.dataset.dark === String(dark)) return;
    element.dataset.dark = dark;
    model.set("dark", dark);
    model.save_changes();
  }, THEME_CHECK_MS);
  return () => clearInterval(timer);
}

/** `render`, which also tells the kernel when the last view has been gone for a while. */
function reportingRemoval(render) {
  let [views, timer] = [0, undefined];
  return (context) => {
    views++;
    clearTimeout(timer);
    const stop = render(context);
    return () => {
      stop();
      if (--views === 0) timer = setTimeout(() => context.model.send({ action: "removed" }), GONE_AFTER_MS);
    };
  };
}
