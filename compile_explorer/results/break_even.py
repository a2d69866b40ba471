"""Total time against number of steps, for eager and each plan, with the crossings marked."""

from collections.abc import Mapping
from itertools import cycle

import numpy

from compile_explorer.present.figure import BLUE, GREY, ORANGE, Axis, Figure, Mark, Point, Series, Style
from compile_explorer.present.wording import printable
from compile_explorer.results import ranking
from compile_explorer.results.result import Result, eager_pace_ms, shown_verdict

_COLOURS = (BLUE, ORANGE, "#12a37f", "#c257d9", "#0ea5c6", "#a1762e", "#e0568a")
_STEPS_WITHOUT_CROSSING = 10_000


def break_even_figure(results: Mapping[str, Result], steps: int | None = None) -> Figure:
    """Both axes are logarithmic, since crossings lie far apart. `steps` marks a job's length."""
    crossings, lines = ranking.crossings(results), ranking.lines(results)
    marked = [crossing.steps for crossing in crossings] + ([steps] if steps else [])
    span = max(1, min(marked, default=1) / 10), 10 * max(marked, default=_STEPS_WITHOUT_CROSSING)
    colours = dict(zip(results, cycle(_COLOURS)))

    def curve(line: ranking.Line) -> list[tuple[float, float]]:
        return [(x, line.total_s(x)) for x in numpy.geomspace(*span, 200).tolist()]

    series = [Series(curve(ranking.eager_line(results)), GREY, "dashed", "eager baseline", "eager")]
    for name, result in results.items():
        style: Style = "solid" if ranking.can_win(result) else "dotted"
        series.append(Series(curve(lines[name]), colours[name], style, _label(name, result), printable(name)))
    points = [
        Point(
            crossing.steps,
            lines[crossing.leader].total_s(crossing.steps),
            f"{crossing.steps:,}",
            colours[crossing.leader],
            "dot" if crossing.overtaken is None else "diamond",
        )
        for crossing in crossings
    ]
    return Figure(
        "Total time, compiling included",
        Axis("steps", span, "log"),
        Axis("seconds", scale="log", unit="s"),
        series,
        points=points,
        dividers=[Mark(steps)] if steps else [],
        legend="beside",
        caption=_scaling_in_words(results),
    )


def _scaling_in_words(results: Mapping[str, Result]) -> str:
    eager_ms = 1000 * ranking.eager_line(results).step_s
    factors = sorted(round(eager_ms / eager_pace_ms(result), 2) for result in results.values())
    if factors[0] == factors[-1]:
        return ""
    return (
        f"Eager's pace differed between the trials. So that their eager steps agree, each trial's times are scaled "
        f"here, by {factors[0]:.2f} to {factors[-1]:.2f}."
    )


def _label(name: str, result: Result) -> str:
    shown = printable(name)
    if result.matches_eager is None:
        return f"{shown} (not compared)"
    return shown if ranking.can_win(result) else f"{shown} ({shown_verdict(result) or 'no verdict'})"
