"""The monitor's widgets. They are drawn between two steps, and rarely, so as not to slow the user's loop."""

import threading
import time
from functools import partial
from typing import Any

from IPython.core.getipython import get_ipython

from compile_explorer.monitoring.digest import digest
from compile_explorer.monitoring.guard import log
from compile_explorer.ui.editing.store import Urgency
from compile_explorer.ui.model.state import State
from compile_explorer.ui.monitor import words
from compile_explorer.ui.monitor.inbox import Inbox
from compile_explorer.ui.monitor.monitor_store import MonitorStore
from compile_explorer.ui.monitor.steps_tab import StepsPanel
from compile_explorer.ui.monitor.trial_toolbar import TrialToolbar
from compile_explorer.ui.widgets.kit import Kit, Tab
from compile_explorer.ui.widgets.panels.file_tabs import ExportPanel, File, ImportPanel
from compile_explorer.ui.widgets.panels.module_tab import DetailPanel
from compile_explorer.ui.widgets.view import View

_INBOX_S = 0.1
_LEAST_PAUSE_S, _LONGEST_PAUSE_S, _PAUSE_PER_DRAWING_S = 0.5, 5.0, 250
_PAUSE_PER_PLAN_S = 0.2
_QUIET_S = 3.0
_NO_INBOX = "This kernel holds clicks back until the running cell ends. ipykernel 6 and 7 do not."


class MonitorView(View):
    def __init__(self, store: MonitorStore) -> None:
        self._store, recorder, kit = store, store.recorder, Kit(store)
        self._next_inbox = self._pause_until = self._last_step = self._last_cell_end = self._plan_began = 0.0
        self._inbox: Inbox | None = None
        self._is_in_background = False
        self._trial = TrialToolbar(kit, store, self._has_background_loop)
        report = File("run.html", "steps, compiles and trials; or .csv", MonitorStore.save_report)
        tabs: dict[str, Tab] = {
            "results": StepsPanel(kit, store),
            "module": DetailPanel(kit),
            "export": ExportPanel(kit, {"Report": report}),
            "import": ImportPanel(kit),
        }
        super().__init__(kit, self._trial, tabs)
        self.widget.children += (self._trial.explorer_box,)
        store.own_blocks = lambda: words.for_picture(digest(recorder), store.rules_by_plan(), store.results)
        store.on_cell_end = self._end_cell
        if kernel := getattr(get_ipython(), "kernel", None):
            try:
                self._inbox = Inbox(kernel, kit)
            except AttributeError:
                store.say(_NO_INBOX)
        recorder.between_steps += [self._handle_clicks, self._draw_if_due]
        recorder.on_compiling.append(self._draw_compiling)
        recorder.after_closing.append(partial(self.draw, "everything"))

    def display(self) -> None:
        self.draw("everything")
        super().display()

    def draw(self, urgency: Urgency) -> None:
        self._store.read_recorder()
        super().draw(urgency)

    def pause_s(self, state: State) -> float:
        """The page polls only for the end of a loop on another thread, which we would not notice."""
        is_recent = time.monotonic() < self._last_step + 2 * _QUIET_S
        return _QUIET_S if self._store.is_trial_asked or (is_recent and self._is_in_background) else 0

    def on_page(self, message: dict[str, Any]) -> None:
        self._trial.start_if_free()
        self._store.read_recorder()
        super().on_page(message)

    def _has_background_loop(self) -> bool:
        """Whether another thread than the cells' has begun a step lately, for the pace of its steps."""
        ended = self._store.recorder.timeline.ended
        quiet_s = _QUIET_S + (2 * ended[-1].host_ms / 1000 if ended else 0)
        return self._is_in_background and time.monotonic() < self._last_step + quiet_s

    def _handle_clicks(self) -> None:
        self._last_step = now = time.monotonic()
        self._is_in_background = threading.current_thread() is not threading.main_thread()
        if self._inbox and now >= self._next_inbox:
            self._next_inbox = now + _INBOX_S
            self._inbox.handle_waiting()

    def _draw_if_due(self) -> None:
        """Often for a new plan or cell, and then rarely, since the browser's drawing may take a core from the loop."""
        if self.kit.changed("running plan", self._store.recorder.keeper.changes[-1], self._last_cell_end):
            self._pause_until, self._plan_began = 0, self._last_step
        if self._last_step >= self._pause_until:
            started = time.thread_time()
            self.draw("now")
            pause_s = max(
                _LEAST_PAUSE_S,
                _PAUSE_PER_DRAWING_S * (time.thread_time() - started),
                _PAUSE_PER_PLAN_S * (self._last_step - self._plan_began),
            )
            self._pause_until = time.monotonic() + min(pause_s, _LONGEST_PAUSE_S)

    def _draw_compiling(self) -> None:
        """Show that a region is compiling. The next drawing, which clears that, is due when the step ends."""
        self._pause_until = 0
        self._store.read_recorder()
        self.tree.draw(self._store.state)
        self.toolbar.draw(self._store.state)

    def _end_cell(self) -> None:
        try:
            had_steps, self._last_cell_end = self._last_step > self._last_cell_end, time.monotonic()
            self.draw("everything" if had_steps else "now")
        except Exception:
            log.exception("The monitor could not draw itself.")
