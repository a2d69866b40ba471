"""The two live plots. They use matplotlib's Figure API alone, so the user's pyplot state is untouched."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FixedLocator, MaxNLocator

from compile_explorer.reports.theme import Theme
from compile_explorer.results import wording
from compile_explorer.ui.model.marks import state_text

BLUE, GREY = "#3b7af0", "#8492a6"
_STATE_COLOURS = {"fell_back": "#ef4444", "partial": "#e08600", "no_graph": "#e08600"}
_MOST_BARS = 6
_MOST_DOTS, _LINE_POINTS = 300, 40
_LONGEST_LABEL = 44


@dataclass(frozen=True)
class CompileBar:
    path: str
    state: str
    seconds: float


@dataclass(frozen=True)
class Latencies:
    steps: tuple[int, ...] = ()
    eager_ms: tuple[float, ...] = ()
    plan_ms: tuple[float, ...] = ()
    changes: tuple[tuple[int, str], ...] = ()
    """The first step of each plan in live mode, with a label."""


def draw_compile_times(axes: Axes, bars: Sequence[CompileBar], theme: Theme) -> None:
    """Each bar has its label above it, where a long path has room."""
    style(axes, theme, "Compile time by region", "seconds", grid="x")
    if not bars:
        say(axes, theme, "the plan compiles nothing")
        return
    rows = _folded(bars)
    for place, bar in enumerate(rows):
        colour = _STATE_COLOURS.get(bar.state, BLUE) if bar.state else GREY
        axes.barh(
            place, bar.seconds, height=0.34, color=colour, alpha=0.45 if bar.state == "compiling" else 1
        )
        axes.plot([0, 0], [place - 0.15, place + 0.15], color=colour, lw=2, clip_on=False)
        parts = (bar.path, bar.state and state_text(bar.state), bar.seconds and wording.seconds(bar.seconds))
        label = "   ".join(part for part in parts if part)
        axes.text(0, place - 0.24, label, size=8, color=theme.text, parse_math=False)
    axes.set_ylim(max(len(rows), 3.5) - 0.6, -0.8)
    scale(axes.xaxis, axes.set_xlim, 0, max(bar.seconds for bar in rows) or 1)


def _folded(bars: Sequence[CompileBar]) -> list[CompileBar]:
    """Regions that spent nothing share a bar for each state, and those past the slowest few share one more."""
    idle = Counter(bar.state for bar in bars if not bar.seconds and bar.state != "compiling")
    shared = [CompileBar(f"{number:,} regions", state, 0) for state, number in idle.items() if number > 1]
    shared[:0] = [bar for bar in bars if not bar.seconds and idle[bar.state] == 1]
    own = [bar for bar in bars if bar.seconds or bar.state == "compiling"]
    room = max(_MOST_BARS - len(shared), 2)
    kept = set(own if len(own) <= room else sorted(own, key=lambda bar: -bar.seconds)[: room - 1])
    if others := [bar.seconds for bar in own if bar not in kept]:
        shared.insert(0, CompileBar(f"{len(others):,} others together", "", sum(others)))
    return [replace(bar, path=_shortened(bar.path)) for bar in (*(b for b in own if b in kept), *shared)]


def draw_latencies(axes: Axes, latencies: Latencies, theme: Theme) -> None:
    """Dots are single steps, and the lines are their running medians."""
    style(axes, theme, "Step latency (ms)", "step", grid="y")
    if not latencies.plan_ms:
        say(axes, theme, "no step has been timed")
        return
    steps = latencies.steps
    changes = [(step, label) for step, label in latencies.changes if steps[0] <= step <= steps[-1]]
    # No median reaches across a change of plan; the legend gives the last plan's.
    bounds = sorted({0, *(bisect_left(steps, step) for step, _ in changes), len(steps)})
    width, thinning = max(1, len(steps) // _LINE_POINTS), 1 + len(steps) // _MOST_DOTS
    spans = [
        slice(i, min(i + width, end)) for start, end in pairwise(bounds) for i in range(start, end, width)
    ]
    place = axes.get_xaxis_transform()
    axes.vlines([step - 0.5 for step, _ in changes], 0, 1, transform=place, color=theme.text, lw=0.8, ls=":")
    highest = 0.0
    for name, values, colour, dashes in (
        ("eager", latencies.eager_ms, GREY, "--"),
        ("plan", latencies.plan_ms, BLUE, "-"),
    ):
        label = f"{name} {wording.milliseconds(median(values[bounds[-2] :]))}"
        medians = [median(values[span]) for span in spans]
        axes.plot(steps[::thinning], values[::thinning], ".", color=colour, ms=3.5, mew=0, alpha=0.45)
        axes.plot([median(steps[span]) for span in spans], medians, dashes, color=colour, lw=1.6, label=label)
        highest = max(highest, *medians)
    for step, label in changes:
        axes.text(
            step - 0.5, 0.99, f" {label}", transform=place, size=7, color=theme.text, va="top", clip_on=True
        )
    scale(axes.xaxis, axes.set_xlim, steps[0] - 1, steps[-1] + 1, integer=True)
    scale(axes.yaxis, axes.set_ylim, 0, 1.25 * highest)
    legend_below(axes, theme, columns=2)


def legend_below(axes: Axes, theme: Theme, columns: int) -> None:
    axes.legend(
        loc="upper right",  # Below the axis, where no title is in its way.
        bbox_to_anchor=(1, -0.125),
        ncols=columns,
        frameon=False,
        fontsize=8,
        labelcolor=theme.text,
        borderaxespad=0,
        borderpad=0.1,
        columnspacing=1,
    )


def scale(
    axis: Axis, set_limits: Callable[[float, float], object], low: float, high: float, integer: bool = False
) -> None:
    """The limits are ticks, so that the scale holds still while a live plot fills."""
    ticks = MaxNLocator(6, integer=integer, steps=(1, 2, 5, 10)).tick_values(low, high)
    axis.set_major_locator(FixedLocator(ticks))
    set_limits(ticks[0], ticks[-1])


def style(axes: Axes, theme: Theme, title: str, unit: str, grid: str) -> None:
    # A title with no height of its own makes matplotlib measure every label.
    axes.set_title(title, loc="left", y=1, size=9.5, weight="bold", color=theme.text)
    axes.set_xlabel(unit, size=8, color=theme.text, labelpad=2, loc="left")
    axes.tick_params(labelsize=8, length=0, labelcolor=theme.text)
    axes.xaxis.set_visible(True)
    axes.yaxis.set_visible(grid == "y")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(theme.lines)
    axes.set_facecolor("none")
    axes.set_axisbelow(True)
    axes.grid(False)
    (axes.xaxis if grid == "x" else axes.yaxis).grid(True, color=theme.lines, lw=0.6)


def say(axes: Axes, theme: Theme, text: str) -> None:
    axes.xaxis.set_visible(False)
    axes.yaxis.set_visible(False)
    axes.text(0.5, 0.5, text, transform=axes.transAxes, ha="center", size=9, color=theme.text, alpha=0.7)


def _shortened(path: str) -> str:
    return f"…{path[1 - _LONGEST_LABEL :]}" if len(path) > _LONGEST_LABEL else path or "whole model"
