"""A loop's step times, with its compiles and changes of plan."""

from collections import defaultdict
from statistics import median

from matplotlib.axes import Axes

from compile_explorer.monitoring.digest import Digest
from compile_explorer.reports.theme import Theme
from compile_explorer.ui.monitor.words import marks
from compile_explorer.ui.plots import figures

_LOOKS = {"train": (figures.BLUE, "."), "generate": ("#9061e8", "+"), "eval": ("#14a38b", "x")}
_ORANGE = "#e08600"
_LINE_POINTS = 30
_LABELS_ACROSS = 28


def draw_steps(axes: Axes, digest: Digest, theme: Theme) -> None:
    """A step that compiled would flatten the others, so it is only marked."""
    figures.style(axes, theme, "Step latency (ms)", "step", grid="y")
    first, last = digest.span
    if not digest.points:
        figures.say(axes, theme, "no ordinary step has ended")
        return
    runs: dict[tuple[str, int], list[tuple[int, float]]] = defaultdict(list)
    for index, ms, kind, plan in digest.points:
        runs[kind, plan].append((index, ms))
    highest, named = 0.0, set()
    for (name, _), points in runs.items():
        colour, marker = _LOOKS[name]
        width = max(5, len(points) // _LINE_POINTS)
        spans = [points[start : start + width] for start in range(0, len(points), width)]
        middles = [[median(column) for column in zip(*span, strict=True)] for span in spans]
        label = None if name in named else f"{name} (GPU)" if digest.host_points else name
        axes.plot(*zip(*points, strict=True), marker, color=colour, ms=3.5, alpha=0.55, label=label)
        if name != "eval" or len({kind for kind, _ in runs}) == 1:
            axes.plot(*zip(*middles, strict=True), color=colour, lw=1.4)
        named.add(name)
        highest = max(highest, *(ms for _, ms in middles))
    if digest.host_points:
        host = zip(*digest.host_points, strict=True)
        axes.plot(*host, "_", color=theme.text, ms=3, alpha=0.35, label="host", zorder=1)
    figures.scale(axes.xaxis, axes.set_xlim, first, last + 1, integer=True)
    figures.scale(axes.yaxis, axes.set_ylim, 0, 1.45 * highest)
    _mark(axes, digest, theme)
    figures.legend_below(axes, theme, columns=5)


def _mark(axes: Axes, digest: Digest, theme: Theme) -> None:
    place, (left, right) = axes.get_xaxis_transform(), axes.get_xlim()
    room = (right - left) / _LABELS_ACROSS
    plans = [plan for plan in digest.plans[1:] if plan.step >= digest.span[0]]
    axes.vlines([plan.step - 0.5 for plan in plans], 0, 1, transform=place, color=theme.text, lw=0.8, ls=":")
    for plan, following in zip(plans, [*(each.step for each in plans[1:]), right + 4 * room], strict=False):
        if following - plan.step > room:
            label = f" plan {plan.number}" if following - plan.step > 3 * room else f" {plan.number}"
            axes.text(plan.step, 0.03, label, transform=place, size=7, color=theme.text, clip_on=True)
    steps = {compiles[0].step: number for number, compiles in marks(digest) if compiles[0].step >= left}
    if steps:
        heights = [0.88] * len(steps)
        axes.plot(
            list(steps), heights, "v", ms=5, color=_ORANGE, transform=place, clip_on=False, label="compile"
        )
    free_from = left - room
    for step, number in steps.items():
        if step >= free_from:
            axes.text(step, 0.93, str(number), transform=place, size=7, color=theme.text, ha="center")
            free_from = step + room
