"""The Results tab: the last job's figures, and the two live plots."""

import time

from compile_explorer.ui import figures, summary
from compile_explorer.ui.activity import Activity
from compile_explorer.ui.panels.kit import Kit, note, set_visible, tag
from compile_explorer.ui.state import State

_LEAST_PAUSE_S = 0.4
_PAUSE_PER_DRAWING_S = 3


class ResultsPanel:
    def __init__(self, kit: Kit) -> None:
        self.kit = kit
        self.text = kit.html()
        self.compile_plot, self.latency_plot = kit.image("compile"), kit.image("latency")
        self.plots = kit.line(self.compile_plot, self.latency_plot)
        self.widget = kit.stack(self.text, self.plots)
        self._next_plot = 0.0

    def draw(self, state: State) -> None:
        activity = state.activity
        set_visible(self.plots, activity is not None)
        if activity is None:
            self.text.value = tag(
                "p", "Press Run to see compile time and step latency against eager.", "ce-soft"
            )
            return
        if self.kit.changed("results", activity, state.plan) or activity.running:
            self.text.value = _text(activity, is_current=activity.plan == state.plan)
        # Drawing takes processor time from the steps being timed, so most of the time it rests.
        if not activity.running or time.monotonic() >= self._next_plot:
            started = time.monotonic()
            self._plot(activity)
            now = time.monotonic()
            self._next_plot = now + max(_LEAST_PAUSE_S, _PAUSE_PER_DRAWING_S * (now - started))

    def _plot(self, activity: Activity) -> None:
        theme, bars, latencies = self.kit.theme, summary.compile_bars(activity), summary.latencies(activity)
        if self.kit.changed("compile plot", bars, theme):
            self.compile_plot.value = figures.compile_png(bars, theme)
        if self.kit.changed("latency plot", latencies, theme):
            self.latency_plot.value = figures.latency_png(latencies, theme)


def _text(activity: Activity, is_current: bool) -> str:
    tiles = "".join(
        f'<div class="ce-tile ce-tile-{tile.tone}">'
        f"{tag('span', tile.title)}{tag('b', tile.value)}{tag('span', tile.detail)}</div>"
        for tile in summary.tiles(activity)
    )
    parts = [f'<div class="ce-tiles">{tiles}</div>']
    if not is_current and not (activity.running and activity.kind == "live"):
        parts.insert(0, note(f"These figures are of an earlier plan: {summary.short_plan(activity.plan)}"))
    result = activity.result
    facts = [summary.tally(activity, activity.regions), result.workload if result else ""]
    if result and result.toolchain_s:
        facts.append(f"starting the compiler took {result.toolchain_s:.1f} s more, once")
    parts.append(tag("p", " · ".join(filter(None, facts)), "ce-soft ce-facts"))
    if result and result.reason:
        parts.append(note(f"No verdict. {result.reason}", "warning"))
    parts += [note(text, "warning") for text in activity.notices]
    return "".join(parts)
