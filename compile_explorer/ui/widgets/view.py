"""The widget that the explorer and the monitor share. Each adds its own toolbar and tabs.

It is drawn only in a cell or in answer to a message, since Colab is reported to drop what other threads send.
So while something runs in the background, the page polls.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any

from compile_explorer.ui.editing import navigator
from compile_explorer.ui.editing.store import Urgency
from compile_explorer.ui.model.state import State
from compile_explorer.ui.widgets.kit import Kit, Panel, Tab, set_class, set_visible
from compile_explorer.ui.widgets.link import StyledHost
from compile_explorer.ui.widgets.panels.kernel_panel import KernelPanel
from compile_explorer.ui.widgets.panels.messages import Messages
from compile_explorer.ui.widgets.panels.rule_list import RuleList
from compile_explorer.ui.widgets.panels.selector_box import SelectorBox
from compile_explorer.ui.widgets.panels.tree_panel import TreePanel
from compile_explorer.ui.widgets.picture import QUIET_S, Picture


class View(ABC):
    def __init__(self, kit: Kit, toolbar: Panel, panels: Mapping[str, Tab]) -> None:
        self.kit, self.toolbar, self.panels = kit, toolbar, panels
        self._lock = threading.RLock()
        self._is_closed = False
        self._next_drawing = 0.0
        # frame.js handles what concerns the whole widget: its keys, polls and saved picture.
        self._frame, frame = kit.part(
            "saved_picture.js frame.js",
            self.on_page,
            "ce-frame",
            host=StyledHost,
            poll_ms=0,
            picture={},
            tab_openings=kit.store.state.tab_openings,
        )
        self._picture = Picture(kit, self._frame)
        self.selector, self.tree = SelectorBox(kit), TreePanel(kit)
        self.rules, self.messages = RuleList(kit), Messages(kit)
        self.kernels = KernelPanel(kit)
        self.tabs = {
            name: kit.button(*panel.tab, partial(navigator.show, kit.store, name))
            for name, panel in panels.items()
        }
        # What grows and shrinks comes after the tree, so that no row moves from under the pointer.
        choosing = kit.stack(self.tree.widget, self.rules.widget)
        reading = kit.stack(
            self.messages.widget,
            kit.line(*self.tabs.values(), classes=("ce-tabs",)),
            *(panel.widget for panel in panels.values()),
        )
        columns = kit.stack(choosing, reading, classes=("ce-columns",))
        self.widget = kit.stack(
            frame,
            toolbar.widget,
            self.selector.widget,
            columns,
            self.kernels.widget,
            classes=("ce-explorer",),
        )
        self._with_picture = kit.stack(self.widget, classes=("ce-with-picture",))
        self.draw("everything")
        kit.store.on_redraw = self.draw

    @abstractmethod
    def pause_s(self, state: State) -> float:
        """The time between the page's polls while `state.busy`; 0 for no polls."""

    def on_page(self, message: dict[str, Any]) -> None:
        """The actions of frame.js are "poll", "saved", "shown" and "removed"."""
        if message["action"] == "poll":
            self.kit.store.redraw()
        elif message["action"] == "saved":
            self._renew_picture()

    def display(self) -> None:
        with self._lock:
            self._picture.display_after(self._with_picture)

    def draw(self, urgency: Urgency) -> None:
        with self._lock:
            if self._is_closed or (urgency == "if due" and time.monotonic() < self._next_drawing):
                return
            state = self.kit.store.state
            self.kit.must_plot = urgency == "everything"
            for name, tab in self.panels.items():
                set_class(self.tabs[name], "ce-chosen", name == state.tab)
                set_visible(tab.widget, name == state.tab)
            self._frame.tab_openings = state.tab_openings
            always: tuple[Panel, ...] = (self.tree, self.selector, self.toolbar, self.rules, self.messages)
            for panel in (*always, self.panels[state.tab], self.kernels):
                panel.draw(state)
            self._picture.follow(state, at_once=urgency == "everything" and not state.busy)
            pause_s = self.pause_s(state) if state.busy else QUIET_S if self._picture.due else 0
            self._frame.poll_ms = round(1000 * pause_s)
            self._next_drawing = time.monotonic() + pause_s

    def close(self) -> None:
        with self._lock:
            self._renew_picture()
            self._is_closed = True
            self.kit.close()

    def _renew_picture(self) -> None:
        with self._lock:
            self._picture.follow(self.kit.store.state, at_once=True)
