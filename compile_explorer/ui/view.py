"""The explorer's widgets. They are drawn only in a cell or a message handler, never from a background thread."""

import threading
from functools import partial
from typing import TYPE_CHECKING, Any

from IPython.display import display

from compile_explorer.ui.panels.detail import DetailPanel
from compile_explorer.ui.panels.export import ExportPanel
from compile_explorer.ui.panels.history import HistoryPanel
from compile_explorer.ui.panels.kit import Kit, set_chosen, set_visible
from compile_explorer.ui.panels.results import ResultsPanel
from compile_explorer.ui.panels.toolbar import Toolbar
from compile_explorer.ui.panels.tree import TreePanel

if TYPE_CHECKING:
    from compile_explorer.ui.explorer import Explorer

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_TABS = {
    "results": ("Results", "The last job's figures"),
    "module": ("Module", "One module's settings, and what ran"),
    "history": ("History", "Every trial so far"),
    "export": ("Export & import", "The plan as code, plan files, recipes and the report"),
}


class View:
    def __init__(self, explorer: "Explorer") -> None:
        self.kit = kit = Kit(explorer)
        self._lock = threading.RLock()
        self._is_drawing = self._is_closed = False
        self._pictures: list[Any] = []
        self.toolbar, self.tree = Toolbar(kit), TreePanel(kit)
        self.panels: dict[str, ResultsPanel | DetailPanel | HistoryPanel | ExportPanel] = {
            "results": ResultsPanel(kit),
            "module": DetailPanel(kit),
            "history": HistoryPanel(kit),
            "export": ExportPanel(kit),
        }
        self.tabs = {name: kit.button(*texts, partial(explorer.show, name)) for name, texts in _TABS.items()}
        self.widget = kit.stack(
            self.toolbar.widget,
            self.tree.widget,
            kit.line(*self.tabs.values(), classes=("ce-tabs",)),
            *(panel.widget for panel in self.panels.values()),
            classes=("ce-explorer",),
        )
        self.draw()

    def mime_bundle(self) -> dict[str, Any]:
        return {_WIDGET_VIEW: {"version_major": 2, "version_minor": 0, "model_id": self.widget.model_id}}

    def display(self, text: str) -> None:
        """The picture is an output of its own, so that it can follow the results without restarting the widget."""
        display({"text/plain": text} | self.mime_bundle(), raw=True)
        self._pictures.append(display(self._picture(), raw=True, display_id=True))

    def draw(self) -> None:
        with self._lock:
            # Setting a widget's value calls its handler, which asks for a drawing.
            if self._is_drawing or self._is_closed:
                return
            self._is_drawing = True
            try:
                self._draw()
            finally:
                self._is_drawing = False

    def close(self) -> None:
        with self._lock:
            self._refresh_pictures()
            self._is_closed = True
            self.kit.close()

    def _draw(self) -> None:
        state = self.kit.explorer._state
        for name, panel in self.panels.items():
            set_chosen(self.tabs[name], name == state.tab)
            set_visible(panel.widget, name == state.tab)
        self.tree.draw(state)
        self.toolbar.draw(state)
        self.panels[state.tab].draw(state)
        if not state.busy and self.kit.changed("picture", state.activity):
            self._refresh_pictures()

    def _picture(self) -> dict[str, str]:
        return {"text/plain": "<A picture of the explorer>", "image/png": self.kit.explorer._picture()}

    def _refresh_pictures(self) -> None:
        if handles := [handle for handle in self._pictures if handle is not None]:
            picture = self._picture()
            for handle in handles:
                handle.update(picture, raw=True)
