"""Total time against number of steps, for eager and each plan, with the crossings marked."""

from collections.abc import Mapping
from itertools import cycle

import numpy
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, NullFormatter

from compile_explorer.reports.theme import LIGHT, Theme, png
from compile_explorer.results import ranking
from compile_explorer.results.result import Result
from compile_explorer.results.text import printable

_COLOURS = ("#3b7af0", "#e08600", "#12a37f", "#c257d9", "#0ea5c6", "#a1762e", "#e0568a")
_EAGER_COLOUR = "#8492a6"
_LONGEST_NAME = 32
_STEPS_WITHOUT_CROSSING = 10_000


def break_even_figure(
    results: Mapping[str, Result], theme: Theme = LIGHT, steps: int | None = None
) -> Figure:
    figure = Figure(figsize=(7.2, max(3.0, 0.8 + 0.2 * len(results))), layout="constrained")
    draw_break_even(figure.add_subplot(), results, theme, steps)
    return figure


def break_even_png(results: Mapping[str, Result], theme: Theme, steps: int | None = None) -> bytes:
    return png(break_even_figure(results, theme, steps))


def draw_break_even(
    axes: Axes, results: Mapping[str, Result], theme: Theme, steps: int | None = None
) -> None:
    """Both axes are logarithmic, since crossings lie far apart. `steps` marks a job's length."""
    crossings, lines = ranking.crossings(results), ranking.lines(results)
    marked = [crossing.steps for crossing in crossings] + ([steps] if steps else [])
    x = numpy.geomspace(
        max(1, min(marked, default=1) / 10), 10 * max(marked or [_STEPS_WITHOUT_CROSSING]), 200
    )
    colours = dict(zip(results, cycle(_COLOURS)))

    handles = axes.plot(x, x * ranking.eager_line(results).step_s, "--", color=_EAGER_COLOUR, lw=1.5)
    for name, line in lines.items():
        dashes = "-" if ranking.can_win(results[name]) else ":"
        handles += axes.plot(x, line.start_s + x * line.step_s, dashes, color=colours[name], lw=1.5)
    for index, crossing in enumerate(crossings):
        point = (crossing.steps, lines[crossing.leader].total_s(crossing.steps))
        colour = colours[crossing.leader]
        axes.plot(
            *point, "o" if crossing.overtaken is None else "D", color=colour, ms=5.5, mec=theme.text, mew=0.6
        )
        # Neighbours go to different heights, so that close crossings stay readable.
        offset = (-8, 14 + 12 * (index % 3))
        leader = {"arrowstyle": "-", "color": colour, "lw": 0.6}
        label = f"{crossing.steps:,}"
        axes.annotate(
            label,
            point,
            offset,
            textcoords="offset points",
            ha="right",
            size=8,
            color=colour,
            arrowprops=leader,
        )
    if steps:
        axes.axvline(steps, color=theme.text, lw=0.8, ls=":")

    names = ["eager baseline", *(_label(name, result) for name, result in results.items())]
    legend = axes.legend(
        handles,
        names,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        fontsize=8,
        labelcolor=theme.text,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    _style(axes, theme)
    axes.set_xlim(x[0], x[-1])


def _label(name: str, result: Result) -> str:
    shown = printable(name)
    shown = shown if len(shown) <= _LONGEST_NAME else f"{shown[: _LONGEST_NAME - 1]}…"
    if result.matches_eager is False:
        return f"{shown} (wrong outputs)"
    if result.matches_eager is None:
        return f"{shown} (not compared)"
    return shown if ranking.can_win(result) else f"{shown} ({result.verdict or 'no verdict'})"


def _style(axes: Axes, theme: Theme) -> None:
    axes.set(xscale="log", yscale="log", facecolor="none", axisbelow=True)
    axes.set_title("Total time, compiling included", loc="left", size=9.5, weight="bold", color=theme.text)
    axes.set_xlabel("steps", size=8, color=theme.text)
    axes.set_ylabel("seconds", size=8, color=theme.text)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_minor_formatter(NullFormatter())
    axes.tick_params(which="both", labelsize=8, length=0, labelcolor=theme.text)
    axes.spines[:].set_visible(False)
    axes.grid(True, color=theme.lines, lw=0.6)
