"""The title, the buttons that start jobs, the presets, and progress."""

import time
from functools import partial

import ipywidgets

from compile_explorer.reports.markup import tag
from compile_explorer.results import wording
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.model.state import State
from compile_explorer.ui.widgets.kit import Kit, set_visible
from compile_explorer.ui.widgets.panels.preset_bar import PresetBar


class Toolbar:
    def __init__(self, kit: Kit) -> None:
        self.kit, controls = kit, kit.controls
        jobs = controls.jobs
        self.starters = (
            kit.button("Run", "Measure this plan against eager", jobs.run, "ce-primary"),
            kit.button("Check", "Trace this plan, without weights or a compiler", jobs.check),
            kit.button(
                "Live",
                "Keep stepping while you flip switches",
                partial(jobs.live, ends_with_page=True),
            ),
            kit.button("Profile", "Time each module, eager and under this plan", jobs.profile),
            kit.button("Tune…", "Search for the best plan", partial(controls.navigator.show, "history")),
        )
        self.cancel = kit.button("Cancel", "Stop the running job", controls.jobs.cancel)
        self.presets = PresetBar(kit)
        self.progress = kit.make(ipywidgets.FloatProgress, max=1)
        self.status = kit.html("", "ce-status")
        self.widget = kit.stack(
            kit.line(kit.html(self._title(), "ce-grow"), *self.starters, self.cancel),
            kit.line(*self.presets.widgets, kit.line(self.progress, self.status, classes=("ce-progress",))),
        )

    def draw(self, state: State) -> None:
        activity = state.activity
        for button in self.starters:
            button.disabled = state.busy
        self.cancel.description, self.cancel.disabled = "Stop" if state.is_live else "Cancel", not state.busy
        self.presets.draw(state)
        set_visible(self.progress, state.busy and not state.is_live)
        if activity and state.busy:
            self.progress.value = _fraction_done(activity)
        self.status.value = tag("span", _status(state), "ce-soft")

    def _title(self) -> str:
        store, tree = self.kit.store, self.kit.outline.tree
        facts = [
            f"{wording.size(tree.root.parameters)} parameters",
            wording.count(len(tree.nodes), "module"),
            "custom step" if store.workload.step else store.workload.kind,
            str(store.device),
        ]
        return tag("span", store.workload.name, "ce-title") + tag("span", " · ".join(facts), "ce-soft")


def _status(state: State) -> str:
    activity = state.activity
    if activity and activity.running:
        doing = f"Compiling {activity.compiling[0] or 'the model'}" if activity.compiling else activity.stage
        if doing == "Live":
            return "Live: flip switches, and watch the latency move."
        return f"{'Stopping' if activity.stopping else doing} · {time.monotonic() - activity.started:.0f} s in all"
    ending = f"{activity.stage}. " if activity and activity.stage else ""
    if not state.regions:
        return f"{ending}Nothing is compiled. Flip a switch, or pick a preset."
    is_measured = any(result.plan == state.plan for result in state.results)
    regions = wording.count(len(state.regions), "region")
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
