"""The Results tab: the last job's figures, and the two live plots."""

import time

from compile_explorer.present.document import Aside
from compile_explorer.present.drawing import LivePlot
from compile_explorer.ui.editing import editor
from compile_explorer.ui.explorer import jobs
from compile_explorer.ui.explorer.explorer_store import ExplorerStore
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.model.state import State
from compile_explorer.ui.plots import figures, summary
from compile_explorer.ui.widgets.kit import Kit, set_visible
from compile_explorer.ui.widgets.texts import html_of

_FIND = "Find the wrong layer"
_LEAST_PAUSE_S = 0.4
# Seconds without plotting, for each second of CPU time that the last plots took.
_PAUSE_PER_DRAWING_S = 12
_PAUSE_PER_DRAWING_BESIDE_STEPS_S = 30


class ResultsPanel:
    tab = "Results", "The last job's figures"

    def __init__(self, kit: Kit, store: ExplorerStore) -> None:
        self.kit = kit
        self.text = kit.html("", "ce-results")
        self.compile_plot, self.latency_plot = kit.image("compile"), kit.image("latency")
        self.plots = kit.line(self.compile_plot, self.latency_plot)
        self.live_plans = kit.html("", "ce-live-plans")
        self.find = kit.button(
            _FIND,
            "Give each region eager's own inputs, and compare",
            lambda: jobs.blame(store, store.state.rtol),
            "ce-primary",
        )
        self.accept = kit.button(
            "Leave the culprits eager", "Take the proposed plan", self._accept, "ce-primary"
        )
        self.offers = kit.line(self.find, self.accept)
        self.widget = kit.stack(self.offers, self.text, self.plots, self.live_plans)
        self._compile_times, self._latencies = LivePlot(), LivePlot()
        self._next_plot = 0.0

    def draw(self, state: State) -> None:
        activity = state.activity
        self._draw_offers(state)
        set_visible(self.plots, activity is not None and activity.has_plots)
        if activity is None:
            self.text.value = html_of(Aside("Press Run to see compile time and step latency against eager."))
            return
        if self.kit.changed("results", activity, state.plan) or activity.running:
            is_current = activity.plan == state.plan or state.is_live
            self.text.value = html_of(*summary.job_document(activity, self.kit.outline, is_current))
            self.live_plans.value = html_of(summary.live_plans(activity)) if activity.changes else ""
        # In live mode, plotting would delay the first timing of a plan that was just switched to.
        if activity.has_plots and (self.kit.must_plot or not state.awaits_sample):
            self._plot(activity)

    def _draw_offers(self, state: State) -> None:
        """Show the buttons that find, and then switch off, the regions whose outputs differ from eager's."""
        activity = state.activity if state.activity and state.activity.plan == state.plan else None
        result = activity.result if activity and state.regions else None
        is_wrong = result is not None and not result.matches_eager
        # A step that cannot be compared as a whole often can be in its regions.
        self.find.description = "Compare layer by layer" if result and result.matches_eager is None else _FIND
        has_proposal = bool(activity and state.blame and state.blame.plan != state.plan)
        set_visible(self.find, is_wrong)
        set_visible(self.accept, has_proposal)
        set_visible(self.offers, is_wrong or has_proposal)

    def _accept(self) -> None:
        if found := self.kit.store.state.blame:
            editor.set_plan(self.kit.store, found.plan)

    def _plot(self, activity: Activity) -> None:
        kit, started = self.kit, time.thread_time()
        # The browser, the kernel and the worker may share two cores, and one busy core stalls every parallel
        # operation of a step. So plots are rare, except for a new job, a plan's first sample or a new theme.
        milestone = (
            activity.started,
            bool(activity.current_samples) and len(activity.changes) + 1,
            kit.theme,
        )
        is_due = kit.changed("milestone", *milestone) or time.monotonic() >= self._next_plot
        if activity.running and not kit.must_plot and not is_due:
            return
        bars, latencies = figures.compile_times(activity), figures.latencies(activity)
        if kit.changed("latency plot", latencies, kit.theme):
            self.latency_plot.value = self._latencies.png(latencies, kit.theme)
        if kit.changed("compile plot", bars, kit.theme):
            self.compile_plot.value = self._compile_times.png(bars, kit.theme)
        rest = _PAUSE_PER_DRAWING_BESIDE_STEPS_S if activity.is_stepping else _PAUSE_PER_DRAWING_S
        self._next_plot = time.monotonic() + max(_LEAST_PAUSE_S, rest * (time.thread_time() - started))
