"""The monitor's toolbar, whose button measures the recent calls in an explorer below the monitor."""

from compile_explorer.monitoring.recorder import Recorder
from compile_explorer.ui.explorer.explorer import Explorer
from compile_explorer.ui.model.state import State
from compile_explorer.ui.monitor.monitor_store import MonitorStore
from compile_explorer.ui.widgets.kit import Kit
from compile_explorer.ui.widgets.panels.toolbar import Toolbar


class TrialToolbar:
    def __init__(self, kit: Kit, store: MonitorStore) -> None:
        self._store = store
        self._explorer: Explorer | None = None
        self._is_asked = False
        self.must_wait = False
        """Set while clicks are handled in the middle of a cell."""
        self._button = kit.button(
            "Run a trial", "Measure this plan against eager, on the recent calls", self._ask
        )
        self._toolbar = Toolbar(kit, ["your own loop"], [self._button])
        self.widget, self.explorer_box = self._toolbar.widget, kit.stack(classes=("ce-trial",))

    def draw(self, state: State) -> None:
        recorder = self._store.recorder
        self._button.disabled = self._is_asked or not recorder.timeline.count
        self._toolbar.draw(state, _status(recorder, self._is_asked))

    def start_if_asked(self) -> None:
        if self._is_asked:
            self._is_asked = False
            if self._explorer:
                self._explorer.close()
            self._explorer = Explorer(self._store.workload(), self._store.state.plan, in_process=False)
            self.explorer_box.children = (self._explorer.widget,)
            self._explorer.run()

    def _ask(self) -> None:
        self._store.workload()  # It raises now if there is nothing to measure.
        self._is_asked = True
        # Beside a running loop, each would slow the other, and the weights would change while they are copied.
        if not self.must_wait:
            self.start_if_asked()
        self._store.redraw()


def _status(recorder: Recorder, is_trial_asked: bool) -> str:
    keeper = recorder.keeper
    if recorder.is_closed:
        return "Closed. The model is as it was."
    if recorder.compiling:
        return f"Compiling {recorder.compiling[0] or 'the model'}"
    if keeper.chosen != keeper.plan:
        return f"The plan changes at the next step{' with no backward due' * bool(keeper.waited_steps)}."
    if is_trial_asked:
        return "The trial starts when this cell ends."
    return f"Plan {keeper.changes[-1].number} is on. A switch takes effect at the next step."
