"""The explorer's toolbar: the buttons that start jobs, and their progress."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets

from compile_explorer.present import wording
from compile_explorer.results.events import LIVE
from compile_explorer.ui.editing import navigator
from compile_explorer.ui.explorer import jobs
from compile_explorer.ui.explorer.explorer_store import ExplorerStore
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.model.state import State
from compile_explorer.ui.widgets.kit import Kit, set_visible
from compile_explorer.ui.widgets.panels.toolbar import Toolbar


class JobToolbar:
    def __init__(self, kit: Kit, store: ExplorerStore) -> None:
        def starter(text: str, tooltip: str, start: Callable[[ExplorerStore], None]) -> Any:
            return kit.button(text, tooltip, partial(jobs.start_from_page, store, start))

        self._check = starter("Check", "Trace this plan, without weights or a compiler", jobs.check)
        self._starters = (
            starter("Run", "Measure this plan against eager", jobs.run),
            self._check,
            starter("Live", "Keep stepping while you flip switches", _live_with_page),
            starter("Profile", "See where the time goes, and what compiling could gain", jobs.profile),
            kit.button("Tune…", "Search for the best plan", partial(navigator.show, store, "history")),
        )
        (self._check if store.state.why_not_runnable else self._starters[0]).add_class("ce-primary")
        self._cancel = kit.button("Cancel", "Stop the running job", partial(jobs.cancel, store))
        self._progress = kit.make(ipywidgets.FloatProgress, max=1)
        step = "custom step" if store.workload.step else store.workload.kind
        facts = [wording.count(len(kit.outline.tree.nodes), "module"), step, str(store.device)]
        self._toolbar = Toolbar(kit, facts, [*self._starters, self._cancel], self._progress)
        self.widget = self._toolbar.widget

    def draw(self, state: State) -> None:
        for button in self._starters:
            button.disabled = state.busy or (bool(state.why_not_runnable) and button is not self._check)
        self._cancel.description = "Stop" if state.is_live else "Cancel"
        self._cancel.disabled = not state.busy
        set_visible(self._progress, state.busy and not state.is_live)
        if state.activity and state.busy:
            self._progress.value = _fraction_done(state.activity)
        self._toolbar.draw(state, _status(state))


def _live_with_page(store: ExplorerStore) -> None:
    jobs.live(store)
    store.ends_with_page = store.run


def _status(state: State) -> str:
    activity = state.activity
    if activity and activity.running:
        doing = f"Compiling {activity.compiling[0] or 'the model'}" if activity.compiling else activity.stage
        if doing == LIVE:
            return "Live: flip switches, and watch the latency move."
        return f"{'Stopping' if activity.stopping else doing} · {time.monotonic() - activity.started:.0f} s in all"
    ending = f"{activity.stage}. " if activity and activity.stage else ""
    if not state.regions:
        return f"{ending}Nothing is compiled. Flip a switch, or pick a preset."
    is_measured = any(result.plan == state.plan for result in state.results)
    regions = wording.count(len(state.regions), "region")
    if state.why_not_runnable:
        is_checked = activity is not None and activity.diagnosis is not None and activity.plan == state.plan
        return f"{ending}{regions}{', checked.' if is_checked else '. Press Check to trace the plan.'}"
    return (
        f"{ending}{regions}, measured."
        if is_measured
        else f"{ending}{regions} to compile. Press Run to measure."
    )


def _fraction_done(activity: Activity) -> float:
    """Half for compiling, by regions. Timing ends when the verdict is clear, so it only nears its end."""
    if activity.kind == "tune":
        return len(activity.log) / max(activity.expected_trials, 1)
    called = sum(status.state != "pending" for status in activity.statuses.values())
    if activity.samples:
        return 1 - 0.5 * 0.95 ** len(activity.samples)
    return 0.05 + 0.45 * called / max(len(activity.regions), called, 1)
