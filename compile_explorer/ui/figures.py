"""The two live plots. They use matplotlib's Figure API alone, so the user's pyplot state is untouched."""

import io
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from compile_explorer.ui import wording
from compile_explorer.ui.marks import state_text

BLUE, GREY = "#3b7af0", "#8492a6"
_STATE_COLOURS = {"fell_back": "#ef4444", "partial": "#e08600", "no_graph": "#e08600"}
_MOST_BARS = 7
_LONGEST_LABEL = 24


@dataclass(frozen=True)
class Theme:
    text: str
    lines: str


LIGHT = Theme(text="#30363d", lines="#dde1e6")
DARK = Theme(text="#dfe3e8", lines="#3a3f46")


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


def compile_png(bars: Sequence[CompileBar], theme: Theme) -> bytes:
    figure = Figure(figsize=(5.2, 2.3))
    draw_compile_times(figure.add_axes((0.33, 0.19, 0.65, 0.68)), bars, theme)
    return png(figure)


def latency_png(latencies: Latencies, theme: Theme) -> bytes:
    figure = Figure(figsize=(5.2, 2.3))
    draw_latencies(figure.add_axes((0.11, 0.19, 0.87, 0.68)), latencies, theme)
    return png(figure)


def png(figure: Figure, dpi: int = 160, transparent: bool = True) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=dpi, transparent=transparent)
    return file.getvalue()


def draw_compile_times(axes: Axes, bars: Sequence[CompileBar], theme: Theme) -> None:
    """The slowest regions in the model's order; the others share one bar."""
    _style(axes, theme, "Compile time by region", "seconds", grid="x")
    if not bars:
        _say(axes, theme, "nothing has compiled")
        return
    room = _MOST_BARS if len(bars) <= _MOST_BARS else _MOST_BARS - 1
    slowest = set(sorted(bars, key=lambda bar: -bar.seconds)[:room])
    rows = [(_shortened(b.path), b.seconds, b.state) for b in bars if b in slowest]
    if others := [bar.seconds for bar in bars if bar not in slowest]:
        rows.append((f"{len(others)} others together", sum(others), ""))
    for place, (_, seconds, state) in enumerate(rows):
        colour = _STATE_COLOURS.get(state, BLUE) if state else GREY
        axes.barh(place, seconds, height=0.62, color=colour, alpha=0.45 if state == "compiling" else 1)
        parts = (wording.seconds(seconds) if seconds else "", state and state_text(state))
        label = "  ".join(filter(None, parts))
        axes.annotate(
            label, (seconds, place), (4, 0), textcoords="offset points", va="center", size=8, color=theme.text
        )
    axes.set_yticks(range(len(rows)), [name for name, _, _ in rows], parse_math=False)
    axes.set_ylim(max(len(rows), 4) - 0.5, -0.6)
    axes.set_xlim(0, 1.6 * max(seconds for _, seconds, _ in rows) or 1)


def draw_latencies(axes: Axes, latencies: Latencies, theme: Theme) -> None:
    _style(axes, theme, "Step latency (ms)", "step", grid="y")
    if not latencies.plan_ms:
        _say(axes, theme, "no step has been timed")
        return
    steps = latencies.steps
    changes = [(step, label) for step, label in latencies.changes if steps[0] <= step <= steps[-1]]
    # Each plan in live mode has its own median; the legend gives the last one's.
    since = bisect_left(steps, changes[-1][0]) if changes else 0
    for name, values, colour, dashes in (
        ("eager", latencies.eager_ms, GREY, "--"),
        ("plan", latencies.plan_ms, BLUE, "-"),
    ):
        label = f"{name} {wording.milliseconds(median(values[since:]))}"
        axes.plot(
            steps, values, dashes, color=colour, lw=1.4, marker="." if len(steps) < 40 else "", label=label
        )
    for step, label in changes:
        axes.axvline(step - 0.5, color=theme.text, lw=0.8, ls=":")
        place = axes.get_xaxis_transform()
        axes.text(
            step - 0.5, 0.02, f" {label}", transform=place, size=7, color=theme.text, rotation=90, ha="right"
        )
    axes.set_ylim(0, 1.12 * max(*latencies.eager_ms, *latencies.plan_ms))
    axes.legend(
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=2,
        frameon=False,
        fontsize=8,
        labelcolor=theme.text,
        borderaxespad=0.1,
        columnspacing=1,
    )
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))


def _style(axes: Axes, theme: Theme, title: str, unit: str, grid: str) -> None:
    axes.set_title(title, loc="left", size=9.5, weight="bold", color=theme.text)
    axes.set_xlabel(unit, size=8, color=theme.text, labelpad=2)
    axes.tick_params(labelsize=8, length=0, labelcolor=theme.text)
    axes.locator_params(nbins=5)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(theme.lines)
    axes.set_facecolor("none")
    axes.set_axisbelow(True)
    axes.grid(False)
    (axes.xaxis if grid == "x" else axes.yaxis).grid(True, color=theme.lines, lw=0.6)


def _say(axes: Axes, theme: Theme, text: str) -> None:
    axes.set(xticks=[], yticks=[], xlabel="")
    axes.text(0.5, 0.5, text, transform=axes.transAxes, ha="center", size=9, color=theme.text, alpha=0.7)


def _shortened(path: str) -> str:
    return f"…{path[1 - _LONGEST_LABEL :]}" if len(path) > _LONGEST_LABEL else path or "whole model"
