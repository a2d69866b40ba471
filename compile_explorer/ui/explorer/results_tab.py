"""The Results tab: the last job's figures, and the two live plots."""

import time
from functools import partial
from typing import get_args

from compile_explorer.present.document import Aside, Labelled
from compile_explorer.results.forecast import AdviceKind
from compile_explorer.ui.editing import editor, exporter
from compile_explorer.ui.explorer import jobs, trial_files
from compile_explorer.ui.explorer.explorer_store import ExplorerStore
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.model.state import State
from compile_explorer.ui.plots import figures, summary
from compile_explorer.ui.widgets.kit import Kit, set_visible
from compile_explorer.ui.widgets.plot import Plot
from compile_explorer.ui.widgets.texts import html_of

_PRESS_RUN = "Press Run to see compile time and step latency against eager."
_PRESS_CHECK = "Press Check to see whether the plan traces, and into how many graphs."
_FIND = "Find the wrong layer"
_LEAST_PAUSE_S = 0.4
# Seconds without plotting, for each second of CPU time that the last plots took.
_PAUSE_PER_DRAWING_S = 200


class ResultsPanel:
    tab = "Results", "The last job's figures"

    def __init__(self, kit: Kit, store: ExplorerStore) -> None:
        self.kit = kit
        self.text = kit.html("", "ce-results")
        self.compile_plot, self.latency_plot = Plot(kit, "compile"), Plot(kit, "latency")
        self.plots = kit.line(self.compile_plot.widget, self.latency_plot.widget, classes=("ce-top",))
        self.details, self.live_plans = kit.html("", "ce-results"), kit.html("", "ce-live-plans")
        self.advice = [
            kit.line(
                kit.html(),
                kit.button("", "Make its plan yours", partial(self._follow, number)),
                classes=("ce-advice",),
            )
            for number in range(len(get_args(AdviceKind)))
        ]
        self.find = kit.button(
            _FIND,
            "Give each region eager's own inputs, and compare",
            lambda: jobs.blame(store, store.state.rtol),
            "ce-primary",
        )
        self.accept = kit.button(
            "Leave the culprits eager", "Take the proposed plan", self._accept, "ce-primary"
        )
        self.reproduce = kit.button(
            "Save a reproducer",
            "Write repro/repro.py, which shows the fault without this package",
            lambda: exporter.after_asking(store, trial_files.save_reproducer, "repro"),
        )
        self.offers = kit.line(self.find, self.accept, self.reproduce)
        self.baseline, line = kit.part(
            "path_line.js baseline.js", lambda message: jobs.check(store, message["path"]), "ce-files"
        )
        self._baseline_box = kit.stack(line)
        self.widget = kit.stack(
            self.offers,
            self.text,
            self._baseline_box,
            *self.advice,
            self.plots,
            self.details,
            self.live_plans,
        )
        self._next_plot = 0.0

    def draw(self, state: State) -> None:
        activity = state.activity
        self._draw_offers(state)
        self._draw_advice(state)
        set_visible(self._baseline_box, activity is not None and activity.kind == "check" and not state.busy)
        set_visible(self.plots, activity is not None and activity.has_plots)
        if activity is None:
            self.text.value = html_of(Aside(_PRESS_CHECK if state.why_not_runnable else _PRESS_RUN))
            return
        if self.kit.changed("results", activity, state.plan) or activity.running:
            is_current = activity.plan == state.plan or state.is_live
            self.text.value = html_of(*summary.job_document(activity, is_current))
            self.details.value = html_of(*summary.details(activity))
            self.live_plans.value = html_of(summary.live_plans(activity)) if activity.changes else ""
        self.compile_plot.draw(state)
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
        has_culprit = bool(state.blame and state.blame.faults)
        set_visible(self.reproduce, has_culprit)
        set_visible(self.offers, has_culprit or is_wrong or has_proposal)

    def _draw_advice(self, state: State) -> None:
        advice = state.activity.profile.advice if state.activity and state.activity.profile else ()
        if not self.kit.changed("advice", advice, state.plan):
            return
        for number, line in enumerate(self.advice):
            set_visible(line, number < len(advice))
        for number, (line, entry) in enumerate(zip(self.advice, advice, strict=False), 1):
            text, button = line.children
            text.value = html_of(Labelled(f"{number}. {entry.title}.", entry.why))
            set_visible(button, entry.plan is not None)
            button.disabled = entry.plan == state.plan
            button.description = "In use" if button.disabled else f"Take advice {number}"

    def _follow(self, number: int) -> None:
        store = self.kit.store
        if store.state.profile and (plan := store.state.profile.advice[number].plan):
            editor.set_plan(store, plan)

    def _accept(self) -> None:
        if found := self.kit.store.state.blame:
            editor.set_plan(self.kit.store, found.plan)

    def _plot(self, activity: Activity) -> None:
        kit, started = self.kit, time.thread_time()
        if kit.changed("plotted job", activity.started):
            self.latency_plot.show_all()
        # The browser, the kernel and the worker may share two cores, and one busy core stalls every parallel
        # operation of a step. So plots are rare, except for a new job, a plan's first sample or a zoom.
        zoom = self.latency_plot.zoom
        milestone = (activity.started, bool(activity.current_samples) and len(activity.changes) + 1, zoom)
        is_due = kit.changed("milestone", *milestone) or time.monotonic() >= self._next_plot
        if activity.running and not kit.must_plot and not is_due:
            return
        self.latency_plot.show(figures.latencies(activity, zoom))
        self.compile_plot.show(figures.compile_times(activity))
        pause_s = _PAUSE_PER_DRAWING_S * (time.thread_time() - started) * activity.is_stepping
        self._next_plot = time.monotonic() + max(_LEAST_PAUSE_S, pause_s)
