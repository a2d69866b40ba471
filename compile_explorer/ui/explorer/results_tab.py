"""The Results tab: the last job's figures, and the two live plots."""

import time

from compile_explorer.reports.markup import note, table, tag
from compile_explorer.ui.explorer.diagnosis import DiagnosisPanel, diagnosis_text
from compile_explorer.ui.explorer.explorer_store import ExplorerStore
from compile_explorer.ui.model import hot_spots
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.model.outline import Outline
from compile_explorer.ui.model.state import State
from compile_explorer.ui.plots import figures, summary
from compile_explorer.ui.plots.live_plot import LivePlot
from compile_explorer.ui.widgets.kit import Kit, set_visible
from compile_explorer.ui.widgets.texts import by_cell

_LEAST_PAUSE_S = 0.4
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
        self.diagnosis = DiagnosisPanel(kit, store)
        self.widget = kit.stack(self.diagnosis.offers, self.text, self.plots, self.live_plans)
        self._compile_times = LivePlot(figures.draw_compile_times, left=0.02, width=0.93)
        self._latencies = LivePlot(figures.draw_latencies, left=0.09, width=0.87)
        self._next_plot = 0.0

    def draw(self, state: State) -> None:
        activity = state.activity
        self.diagnosis.draw(state)
        set_visible(self.plots, activity is not None and activity.has_plots)
        if activity is None:
            self.text.value = tag(
                "p", "Press Run to see compile time and step latency against eager.", "ce-soft"
            )
            return
        if self.kit.changed("results", activity, state.plan) or activity.running:
            self.text.value = _text(activity, self.kit.outline, activity.plan == state.plan or state.is_live)
            self.live_plans.value = table(*summary.live_plans(activity)) if activity.changes else ""
        # A drawing would hold up the sample that a click is waiting for.
        if activity.has_plots and (self.kit.must_plot or not state.awaits_sample):
            self._plot(activity)

    def _plot(self, activity: Activity) -> None:
        kit, started = self.kit, time.thread_time()
        # The browser, the kernel and the worker may share two cores, and one busy core stalls every parallel
        # operation of a step. So drawing rests far longer than it works, except for news.
        news = (activity.started, bool(activity.current_samples) and len(activity.changes) + 1, kit.theme)
        is_due = kit.changed("news", *news) or time.monotonic() >= self._next_plot
        if activity.running and not kit.must_plot and not is_due:
            return
        bars, latencies = summary.compile_bars(activity), summary.latencies(activity)
        if kit.changed("latency plot", latencies, kit.theme):
            self.latency_plot.value = self._latencies.png(latencies, kit.theme)
        if kit.changed("compile plot", bars, kit.theme):
            self.compile_plot.value = self._compile_times.png(bars, kit.theme)
        rest = _PAUSE_PER_DRAWING_BESIDE_STEPS_S if activity.is_stepping else _PAUSE_PER_DRAWING_S
        self._next_plot = time.monotonic() + max(_LEAST_PAUSE_S, rest * (time.thread_time() - started))


def _text(activity: Activity, outline: Outline, is_current: bool) -> str:
    parts = [note(activity.conclusion)] if activity.conclusion else []
    if not is_current and activity.kind != "tune":
        parts.append(note(f"These figures are of another plan: {summary.short_plan(activity.plan)}"))
    if activity.kind == "tune":
        finished = "".join(tag("li", line) for line in activity.log)
        parts.append(
            f'<ol class="ce-log">{finished}</ol>' if finished else tag("p", "No trial has ended.", "ce-soft")
        )
    elif activity.diagnosis is not None:
        return "".join([*parts, diagnosis_text(activity.diagnosis)])
    elif activity.profile:
        parts.append(table(*hot_spots.table(outline, activity.profile)))
        parts.append(tag("p", "Each time includes the modules below it.", "ce-soft"))
    elif activity.has_plots:
        parts.append(tiles_html(summary.tiles(activity)))
    parts.append(tag("p", " · ".join(summary.facts(activity)), "ce-soft ce-facts"))
    if activity.result and activity.result.reason:
        parts.append(note(f"No verdict. {activity.result.reason}", "warning"))
    return "".join([*parts, *(note(by_cell(text), "warning") for text in activity.notices)])


def tiles_html(tiles: list[summary.Tile]) -> str:
    return f'<div class="ce-tiles">{"".join(map(_tile, tiles))}</div>'


def _tile(tile: summary.Tile) -> str:
    texts = tag("span", tile.title) + tag("b", tile.value, f"ce-{tile.tone}") + tag("span", tile.detail)
    return f'<div class="ce-tile">{texts}</div>'
