"""The output that a saved notebook shows in place of the widget."""

import time
from base64 import b64encode
from typing import Any

from IPython.display import display

from compile_explorer.present.sheet import Sheet
from compile_explorer.present.shown import as_text
from compile_explorer.ui.editing.store import Store
from compile_explorer.ui.model.state import State
from compile_explorer.ui.plots.still import still_document, tree_and_plan
from compile_explorer.ui.widgets.kit import Kit

QUIET_S = 2.0
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_TITLE = "<A picture of the explorer>"
# Without a kernel none of our scripts run, and the widget's output would say "Loading widget..." for ever.
_CAPTION = """<style>
.jp-OutputArea-child:has(+ * + * .ce-caption):not(:has(.ce-with-picture)) { display: none; }
</style>
<small class="ce-caption">This picture stands in for the widget where that has no kernel.</small>"""


class Picture:
    """An output of its own, so that it can follow the state without restarting the widget."""

    def __init__(self, kit: Kit, link: Any) -> None:
        self.kit, self._link = kit, link
        self._outputs: list[Any] = []
        self._follows = ""
        self.due: float | None = None

    def display_after(self, widget: Any) -> None:
        store = self.kit.store
        reference = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
        # This output cannot change without restarting the widget, so any text in it would go out of date.
        display({"text/plain": "", _WIDGET_VIEW: reference}, raw=True)
        self._follows, data = widget.model_id, _picture(store)
        self._link.picture = {"follows": self._follows, "data": data}
        self._outputs.append(display(data, raw=True, display_id=True))
        display({"text/plain": "", "text/html": _CAPTION}, raw=True)

    def follow(self, state: State, at_once: bool) -> None:
        """Redraw the picture once clicks and jobs have ended. Nobody sees it while the widget is alive."""
        shown = (state.plan, state.activity, state.expanded, state.selection)
        if self.kit.changed("picture", *shown) and self._outputs:
            self.due = time.monotonic() + QUIET_S
        if self.due and (at_once or (not state.busy and time.monotonic() >= self.due)):
            self.due, data = None, _picture(self.kit.store)
            for output in self._outputs:
                output.update(data, raw=True)
            # A page that was reloaded no longer knows those outputs, and writes this one in itself.
            self._link.picture = {"follows": self._follows, "data": data}


def display_still(store: Store) -> None:
    display(_picture(store), raw=True)


def _picture(store: Store) -> dict[str, str]:
    png = Sheet(store.name, [*still_document(store.outline, store.state), *store.own_blocks()]).png()
    text = f"{_TITLE}\n{as_text(tree_and_plan(store.outline, store.state))}"
    return {"text/plain": text, "image/png": b64encode(png).decode()}
