"""The explorer's widgets. They are drawn only in a cell or a message handler, never from a background thread."""

import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from compile_explorer.ui.editing.controls import Controls
from compile_explorer.ui.editing.store import Urgency
from compile_explorer.ui.model.state import State
from compile_explorer.ui.widgets.frame import Frame
from compile_explorer.ui.widgets.kit import Kit, Panel, set_class, set_visible
from compile_explorer.ui.widgets.panels.file_tabs import ExportPanel, ImportPanel
from compile_explorer.ui.widgets.panels.history_tab import HistoryPanel
from compile_explorer.ui.widgets.panels.messages import Messages
from compile_explorer.ui.widgets.panels.module_tab import DetailPanel
from compile_explorer.ui.widgets.panels.results_tab import ResultsPanel
from compile_explorer.ui.widgets.panels.rule_list import RuleList
from compile_explorer.ui.widgets.panels.selector_box import SelectorBox
from compile_explorer.ui.widgets.panels.shapes_tab import ShapesPanel
from compile_explorer.ui.widgets.panels.toolbar import Toolbar
from compile_explorer.ui.widgets.panels.tree_panel import TreePanel
from compile_explorer.ui.widgets.picture import QUIET_S, Picture

Tab = tuple[str, str, Callable[[Kit], Panel]]
"""Its title, its tooltip, and what makes its panel."""
TABS: dict[str, Tab] = {
    "results": ("Results", "The last job's figures", ResultsPanel),
    "module": ("Module", "One module's settings, and what ran", DetailPanel),
    "shapes": ("Shapes", "Each batch's shapes and times, and the recompile that it caused", ShapesPanel),
    "history": ("History", "Every trial so far, and tuning", HistoryPanel),
    "export": ("Export", "The plan as code or a file, the report and the trace", ExportPanel),
    "import": ("Import", "Start from a plan file, or another system's configuration", ImportPanel),
}


class View:
    def __init__(
        self,
        controls: Controls,
        toolbar: Callable[[Kit], Any] = Toolbar,
        tabs: Mapping[str, Tab] = TABS,
        pause_s: Callable[[State], float] | None = None,
    ) -> None:
        """A monitor has its own of each. `pause_s` is the time between the page's polls during a job."""
        self._pause_s = pause_s or _pause_s
        self.kit = kit = Kit(controls)
        self._lock = threading.RLock()
        self._is_closed = False
        self._next_drawing = 0.0
        self.frame = Frame(kit, self._renew_picture)
        self._picture = Picture(kit, self.frame.link)
        self.toolbar, self.selector, self.tree = toolbar(kit), SelectorBox(kit), TreePanel(kit)
        self.rules, self.messages = RuleList(kit), Messages(kit)
        self.panels = {name: panel(kit) for name, (_, _, panel) in tabs.items()}
        self.tabs = {
            name: kit.button(title, about, partial(controls.navigator.show, name))
            for name, (title, about, _) in tabs.items()
        }
        # What grows and shrinks comes after the tree, so that no row moves from under the pointer.
        choosing = kit.stack(self.tree.widget, self.rules.widget)
        reading = kit.stack(
            self.messages.widget,
            kit.line(*self.tabs.values(), classes=("ce-tabs",)),
            *(panel.widget for panel in self.panels.values()),
        )
        columns = kit.stack(choosing, reading, classes=("ce-columns",))
        self.widget = kit.stack(
            self.frame.widget, self.toolbar.widget, self.selector.widget, columns, classes=("ce-explorer",)
        )
        self._with_picture = kit.stack(self.widget, classes=("ce-with-picture",))
        self.draw("everything")

    def display(self) -> None:
        with self._lock:
            self._picture.display_after(self._with_picture)

    def draw(self, urgency: Urgency) -> None:
        with self._lock:
            if self._is_closed or (urgency == "if due" and time.monotonic() < self._next_drawing):
                return
            state = self.kit.store.state
            self.kit.must_plot = urgency == "everything"
            for name, panel in self.panels.items():
                set_class(self.tabs[name], "ce-chosen", name == state.tab)
                set_visible(panel.widget, name == state.tab)
            always: tuple[Panel, ...] = (self.tree, self.selector, self.toolbar, self.rules, self.messages)
            for panel in (*always, self.panels[state.tab]):
                panel.draw(state)
            self._picture.follow(state, at_once=urgency == "everything" and not state.busy)
            pause_s = self._pause_s(state) if state.busy else QUIET_S if self._picture.due else 0
            self.frame.ask_for_polls(pause_s)
            self._next_drawing = time.monotonic() + pause_s

    def close(self) -> None:
        with self._lock:
            self._renew_picture()
            self._is_closed = True
            self.kit.close()

    def _renew_picture(self) -> None:
        with self._lock:
            self._picture.follow(self.kit.store.state, at_once=True)


def _pause_s(state: State) -> float:
    """Quick until a click has its first sample; slow while steps are timed, which it disturbs."""
    activity = state.activity
    assert activity is not None
    if state.awaits_sample:
        return 0.1
    return 0.5 if activity.is_stepping else 0.2
