"""The explorer's widgets. They are drawn only in a cell or a message handler, never from a background thread."""

import threading
import time
from base64 import b64encode
from functools import partial
from typing import Any

from IPython.display import display

from compile_explorer.ui.control.controls import Controls
from compile_explorer.ui.control.store import Store, Urgency
from compile_explorer.ui.model.state import State
from compile_explorer.ui.plots import still
from compile_explorer.ui.widgets.kit import Kit, Panel, set_class, set_visible
from compile_explorer.ui.widgets.panels.file_tabs import ExportPanel, ImportPanel
from compile_explorer.ui.widgets.panels.history_tab import HistoryPanel
from compile_explorer.ui.widgets.panels.module_tab import DetailPanel
from compile_explorer.ui.widgets.panels.results_tab import ResultsPanel
from compile_explorer.ui.widgets.panels.toolbar import Toolbar
from compile_explorer.ui.widgets.panels.tree_panel import TreePanel

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_TABS = {
    "results": ("Results", "The last job's figures"),
    "module": ("Module", "One module's settings, and what ran"),
    "history": ("History", "Every trial so far, and tuning"),
    "export": ("Export", "The plan as code or a file, the report and the trace"),
    "import": ("Import", "Start from a plan file, or another system's configuration"),
}
_QUIET_BEFORE_PICTURE_S = 2.0


class View:
    def __init__(self, controls: Controls) -> None:
        self.kit = kit = Kit(controls)
        self._lock = threading.RLock()
        self._is_closed = False
        self._next_drawing = 0.0
        self._pictures: list[Any] = []
        self._picture_due: float | None = None
        self.toolbar, self.tree = Toolbar(kit), TreePanel(kit)
        self.panels: dict[str, Panel] = {
            "results": ResultsPanel(kit),
            "module": DetailPanel(kit),
            "history": HistoryPanel(kit),
            "export": ExportPanel(kit),
            "import": ImportPanel(kit),
        }
        self.tabs = {
            name: kit.button(*texts, partial(controls.navigator.show, name)) for name, texts in _TABS.items()
        }
        self.widget = kit.stack(
            self.toolbar.widget,
            self.tree.widget,
            self.toolbar.messages,  # Below the tree, so that no row moves from under the pointer.
            kit.line(*self.tabs.values(), classes=("ce-tabs",)),
            *(panel.widget for panel in self.panels.values()),
            classes=("ce-explorer",),
        )
        self.draw("everything")

    def display(self) -> None:
        """The picture is an output of its own, so that it can follow the results without restarting the widget."""
        reference = {"version_major": 2, "version_minor": 0, "model_id": self.widget.model_id}
        display({"text/plain": _text(self.kit.store), _WIDGET_VIEW: reference}, raw=True)
        self._pictures.append(display(_picture(self.kit.store), raw=True, display_id=True))

    def draw(self, urgency: Urgency) -> None:
        with self._lock:
            if self._is_closed or (urgency == "if due" and time.monotonic() < self._next_drawing):
                return
            state = self.kit.store.state
            self.kit.must_plot = urgency == "everything"
            for name, panel in self.panels.items():
                set_class(self.tabs[name], "ce-chosen", name == state.tab)
                set_visible(panel.widget, name == state.tab)
            self.tree.draw(state)
            self.toolbar.draw(state)
            self.panels[state.tab].draw(state)
            self._follow_with_picture(state, at_once=urgency == "everything")
            pause_s = _pause_s(state) if state.busy else _QUIET_BEFORE_PICTURE_S if self._picture_due else 0
            self.tree.ask_for_polls(pause_s)
            self._next_drawing = time.monotonic() + pause_s

    def close(self) -> None:
        with self._lock:
            self._follow_with_picture(self.kit.store.state, at_once=True)
            self._is_closed = True
            self.kit.close()

    def _follow_with_picture(self, state: State, at_once: bool) -> None:
        """Nobody sees the picture while the widget is alive, so it waits until clicks and jobs have ended."""
        if self.kit.changed("picture", state.plan, state.activity, state.expanded, state.selection):
            self._picture_due = time.monotonic() + _QUIET_BEFORE_PICTURE_S
        if self._picture_due and not state.busy and (at_once or time.monotonic() >= self._picture_due):
            self._picture_due = None
            picture = self._pictures and _picture(self.kit.store)
            for handle in self._pictures:
                handle.update(picture, raw=True)


def display_still(store: Store) -> None:
    display(_picture(store) | {"text/plain": _text(store)}, raw=True)


def _text(store: Store) -> str:
    return still.text_tree(store.outline, store.state)


def _picture(store: Store) -> dict[str, str]:
    png = still.picture(store.workload.name, store.outline, store.state)
    return {"text/plain": "<A picture of the explorer>", "image/png": b64encode(png).decode()}


def _pause_s(state: State) -> float:
    """Quick until a click has its first sample; slow while steps are timed, which it disturbs."""
    activity = state.activity
    assert activity is not None
    if state.awaits_sample:
        return 0.1
    return 0.5 if activity.is_stepping else 0.2
