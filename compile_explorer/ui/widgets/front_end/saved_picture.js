// Keeps the notebook's picture of the explorer current, in JupyterLab and Notebook, which share their document.

const WIDGET_VIEW = "application/vnd.jupyter.widget-view+json";
// Counted for the whole notebook, or two explorers that keep changing would answer each other's saves for ever.
const REPEATS = Symbol.for("compile_explorer.repeated_saves");

const titleOf = (data) => String(data["text/plain"]).split("\n")[0];

/** After a reload the page has forgotten the outputs' display ids, so the kernel cannot update them itself. */
function writePicture(notebook, { follows, data }) {
  if (!follows) return;
  for (const { outputs } of notebook.cells) {
    for (let index = 1; index < (outputs?.length ?? 0); index++) {
      const [widget, picture] = [outputs.get(index - 1).data, outputs.get(index).data];
      const isOurs = widget[WIDGET_VIEW]?.model_id === follows && titleOf(picture) === titleOf(data);
      if (isOurs && picture["image/png"] !== data["image/png"]) {
        outputs.set(index, { output_type: "display_data", data, metadata: {} });
      }
    }
  }
}

/** The kernel puts off drawing the picture. So a save asks for it, and is repeated if it had an older one. */
function keepPictureSaved(link) {
  const context = link.model.widget_manager.context;
  if (!context?.model?.cells) return () => {};
  const write = () => writePicture(context.model, link.get("picture"));
  let atStart;

  async function onSave(_, stage) {
    if (context[REPEATS]) return;
    if (stage === "started") atStart = link.get("picture");
    if (stage !== "completed") return;
    const saved = atStart;
    await link.ask({ action: "saved" });
    if (link.get("picture") === saved) return;
    context[REPEATS] = (context[REPEATS] ?? 0) + 1;
    await context.save().finally(() => context[REPEATS]--);
  }
  context.saveState.connect(onSave);
  link.on("change:picture", write);
  write();
  return () => context.saveState.disconnect(onSave);
}
