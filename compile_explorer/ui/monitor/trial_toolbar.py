"""The monitor's toolbar, whose button measures the recent calls in an explorer below the monitor."""

import sys
import threading
import traceback
from collections.abc import Callable

from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import InteractiveShell

from compile_explorer.monitoring.recorder import Recorder
from compile_explorer.plans.plan import Plan
from compile_explorer.ui.editing.store import Urgency
from compile_explorer.ui.explorer.explorer import Explorer
from compile_explorer.ui.model.state import State
from compile_explorer.ui.monitor.inbox import answer_between_steps
from compile_explorer.ui.monitor.monitor_store import MonitorStore
from compile_explorer.ui.widgets.kit import Kit
from compile_explorer.ui.widgets.panels.toolbar import Toolbar


class TrialToolbar:
    """A trial waits for the loop: each would slow the other, and the weights would change while they are copied."""

    def __init__(self, kit: Kit, store: MonitorStore, has_background_loop: Callable[[], bool]) -> None:
        self._kit, self._store, self._has_background_loop = kit, store, has_background_loop
        self._explorer: Explorer | None = None
        self._asking, self._asked_plan = threading.Lock(), Plan()
        self._button = kit.button(
            "Run a trial", "Measure this plan against eager, on the recent calls", self._ask
        )
        self._toolbar = Toolbar(kit, ["your own loop"], [self._button])
        self.widget, self.explorer_box = self._toolbar.widget, kit.stack(classes=("ce-trial",))

    def draw(self, state: State) -> None:
        store, is_running = self._store, bool(self._explorer and self._explorer.running)
        self._button.disabled = store.is_trial_asked or is_running or not store.recorder.timeline.count
        status = _status(store.recorder)
        if store.is_trial_asked:
            status = (
                f"The trial starts when {'the loop' if self._has_background_loop() else 'this cell'} ends."
            )
        elif is_running and store.recorder.is_stepping:
            status = "A trial runs beside your loop, and each slows the other."
        self._toolbar.draw(state, status)

    def start_if_free(self) -> None:
        with self._asking:  # With subshells, a click and a cell's end come on two threads.
            if not self._store.is_trial_asked or self._is_program_running():
                return
            self._store.is_trial_asked = False
            if shell := get_ipython():
                shell.events.unregister("post_run_cell", self._end_cell)
        self._kit.guarded(self._start)(self._asked_plan)
        self._store.redraw()

    def _is_program_running(self) -> bool:
        return self._has_background_loop() or _is_cell_running()

    def _ask(self) -> None:
        self._store.workload()  # It raises now if there is nothing to measure.
        with self._asking:
            if self._store.is_trial_asked or (self._explorer and self._explorer.running):
                return  # A double click.
            self._store.is_trial_asked, self._asked_plan = True, self._store.state.plan
            # Not through the store, which a `with` block closes before the cell ends.
            if shell := get_ipython():
                shell.events.register("post_run_cell", self._end_cell)
        self.start_if_free()
        self._store.redraw()

    def _end_cell(self, result: object) -> None:
        self.start_if_free()

    def _start(self, plan: Plan) -> None:
        workload = self._store.workload()
        if (explorer := self._explorer) is None:
            explorer = self._explorer = Explorer(workload, plan, in_process=False)
            self.explorer_box.children = (explorer.widget,)
            self._follow(explorer)
        else:
            explorer.workload, explorer.plan = workload, plan
        explorer.run()

    def _follow(self, explorer: Explorer) -> None:
        trials = self._store.trials = explorer._store  # noqa: SLF001
        draw, trials.is_model_in_use = trials.on_redraw, self._is_program_running
        answer_between_steps(explorer._shown().kit)  # noqa: SLF001

        def draw_both(urgency: Urgency) -> None:
            results = trials.state.results
            if results and self._kit.changed("last trial", len(results)):
                # Trials of other shapes stay in History, but their times cannot share a plot with this one's.
                others = {at for at, result in enumerate(results) if result.workload != results[-1].workload}
                trials.update(unticked=trials.state.unticked | others)
            draw(urgency)
            if self._kit.changed("trials", len(results), trials.state.busy):
                self._store.redraw()

        trials.on_redraw = draw_both


def _is_cell_running() -> bool:
    """Asked of the main thread's stack, since a click may come between two steps or on a subshell's thread."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)  # noqa: SLF001
    running = InteractiveShell.run_code.__code__
    return frame is not None and any(each.f_code is running for each, _ in traceback.walk_stack(frame))


def _status(recorder: Recorder) -> str:
    keeper = recorder.keeper
    if recorder.is_closed:
        return "Closed. The model is as it was."
    if recorder.compiling:
        return f"Compiling {recorder.compiling[0] or 'the model'}"
    if keeper.chosen != keeper.plan:
        return f"The plan changes at the next step{' with no backward due' * bool(keeper.waited_steps)}."
    return f"Plan {keeper.changes[-1].number} is on. A switch takes effect at the next step."
