"""The monitor's widgets. They are drawn between two steps, and rest far longer than they work."""

import threading
import time
from functools import partial

from IPython.core.getipython import get_ipython

from compile_explorer.monitoring.digest import digest
from compile_explorer.monitoring.guard import log
from compile_explorer.reports.theme import LIGHT
from compile_explorer.ui.editing.store import Urgency
from compile_explorer.ui.model.state import State
from compile_explorer.ui.monitor.following import Following
from compile_explorer.ui.monitor.inbox import Inbox
from compile_explorer.ui.monitor.panels import MonitorExport, MonitorToolbar, StepsPanel
from compile_explorer.ui.monitor.step_plot import draw_steps
from compile_explorer.ui.monitor.trial import Trial
from compile_explorer.ui.widgets.view import TABS, View

_INBOX_S = 0.05
_LEAST_REST_S, _LONGEST_REST_S, _REST_PER_DRAWING = 0.5, 5.0, 100
_QUIET_S = 3.0
_NO_INBOX = "This kernel holds clicks back until the running cell ends. ipykernel 6 and 7 do not."


class MonitorView:
    def __init__(self, following: Following) -> None:
        self._following, recorder = following, following.recorder
        self._next_inbox = self._next_drawing = self._last_step = 0.0
        self._inbox: Inbox | None = None
        self._is_in_background = False
        following.read()
        following.controls.store.own_plot = lambda axes: draw_steps(axes, digest(recorder), LIGHT)
        self.trial = Trial(following)
        self.view = view = View(
            following.controls,
            toolbar=partial(MonitorToolbar, following=following, trial=self.trial),
            tabs={
                "results": (
                    "Steps",
                    "Your loop's steps and compiles",
                    partial(StepsPanel, following=following),
                ),
                "module": TABS["module"],
                "export": ("Export", "The plan, and the report", partial(MonitorExport, following=following)),
                "import": TABS["import"],
            },
            pause_s=self._pause_s,
        )
        self.widget = view.widget
        self.trial.show_in(view)
        following.controls.store.on_redraw = self._draw
        following.on_cell_end = self._end_cell
        if kernel := getattr(get_ipython(), "kernel", None):
            try:
                self._inbox = Inbox(kernel, view.kit.owns)
            except AttributeError:
                following.controls.store.update(notices=(_NO_INBOX,))
        recorder.between_steps += [self._handle_clicks, self._draw_if_due]
        recorder.on_compiling.append(self._draw_compiling)
        recorder.after_closing.append(partial(self._draw, "everything"))

    def display(self) -> None:
        self._draw("everything")
        self.view.display()

    def _handle_clicks(self) -> None:
        self._last_step = now = time.monotonic()
        self._is_in_background = threading.current_thread() is not threading.main_thread()
        if self._inbox and now >= self._next_inbox:
            self._next_inbox = now + _INBOX_S
            self.trial.must_wait = True
            try:
                self._inbox.handle_waiting()
            finally:
                self.trial.must_wait = False

    def _draw_if_due(self) -> None:
        if self._last_step >= self._next_drawing:
            started = time.thread_time()
            self._draw("now")
            rest_s = _REST_PER_DRAWING * (time.thread_time() - started)
            self._next_drawing = time.monotonic() + min(max(_LEAST_REST_S, rest_s), _LONGEST_REST_S)

    def _draw_compiling(self) -> None:
        """The next drawing is due as soon as the step ends, to take the mark off again."""
        self._next_drawing = 0
        state = self._following.read()
        self.view.tree.draw(state)
        self.view.toolbar.draw(state)

    def _draw(self, urgency: Urgency) -> None:
        self._following.read()
        self.view.draw(urgency)

    def _end_cell(self) -> None:
        try:
            had_steps, self._last_step = self._last_step, 0.0
            self.trial.start_if_asked()
            self._draw("everything" if had_steps else "now")
        except Exception:
            log.exception("The monitor could not draw itself.")

    def _pause_s(self, state: State) -> float:
        """The page asks to be drawn only for the end of a loop on another thread, which we would not notice."""
        is_recent = time.monotonic() < self._last_step + 2 * _QUIET_S
        return _QUIET_S if is_recent and self._is_in_background else 0
