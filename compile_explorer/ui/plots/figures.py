"""The two figures of a trial: what each region took to compile, and each step to run."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from compile_explorer.present.figure import (
    BLUE,
    GREY,
    ORANGE,
    RED,
    Axis,
    Bar,
    Figure,
    Mark,
    Series,
    Style,
    running_median,
)
from compile_explorer.present.wording import duration, duration_ms
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.model.marks import state_text

_STATE_COLOURS = {"fell_back": RED, "partial": ORANGE, "no_graph": ORANGE, "": GREY}
_MOST_BARS = 6
_MOST_DOTS, _LINE_POINTS = 300, 40
_LONGEST_LABEL = 44


class _Spent(NamedTuple):
    path: str
    state: str
    seconds: float


def compile_times(activity: Activity) -> Figure:
    rows = _folded(
        [_Spent(path, activity.state(path), activity.compile_s(path)) for path in activity.regions]
    )
    seconds = Axis("seconds", (0, max((row.seconds for row in rows), default=0) or 1))
    return Figure(
        "Compile time by region", seconds, bars=[*map(_bar, rows)], if_empty="the plan compiles nothing"
    )


def _folded(rows: Sequence[_Spent]) -> list[_Spent]:
    """Regions that spent nothing share a bar for each state, and those past the slowest few share one more."""
    idle = Counter(row.state for row in rows if not row.seconds and row.state != "compiling")
    shared = [_Spent(f"{number:,} regions", state, 0) for state, number in idle.items() if number > 1]
    shared[:0] = [row for row in rows if not row.seconds and idle[row.state] == 1]
    own = [row for row in rows if row.seconds or row.state == "compiling"]
    room = max(_MOST_BARS - len(shared), 2)
    kept = set(own if len(own) <= room else sorted(own, key=lambda row: -row.seconds)[: room - 1])
    if others := [row.seconds for row in own if row not in kept]:
        shared.insert(0, _Spent(f"{len(others):,} others together", "", sum(others)))
    return [*(row for row in own if row in kept), *shared]


def _bar(row: _Spent) -> Bar:
    path, state, seconds = row
    name = f"…{path[1 - _LONGEST_LABEL :]}" if len(path) > _LONGEST_LABEL else path or "whole model"
    label = "   ".join(
        part for part in (name, state and state_text(state), seconds and duration(seconds)) if part
    )
    return Bar(label, seconds, _STATE_COLOURS.get(state, BLUE), is_faint=state == "compiling")


def latencies(activity: Activity) -> Figure:
    """Dots are single steps, and the lines are their running medians."""
    if not (samples := activity.samples):
        return Figure("Step latency (ms)", Axis(), Axis(), if_empty="no step has been timed")
    steps = [sample.index + 1 for sample in samples]
    plans = enumerate((change.index + 1 for change in activity.changes), 1)
    starts = {number: step for number, step in plans if steps[0] <= step <= steps[-1]}
    # No median reaches across a change of plan; the legend gives the last plan's.
    bounds = sorted({0, *(bisect_left(steps, step) for step in starts.values()), len(steps)})
    width, thinning = max(1, len(steps) // _LINE_POINTS), 1 + len(steps) // _MOST_DOTS
    sides: list[tuple[str, list[float], str, Style]] = [
        ("eager", [sample.eager_ms for sample in samples], GREY, "dashed"),
        ("plan", [sample.plan_ms for sample in samples], BLUE, "solid"),
    ]
    series, highest = [], 0.0
    for name, values, colour, style in sides:
        points = list(zip(steps, values, strict=True))
        line = [
            point for start, end in pairwise(bounds) for point in running_median(points[start:end], width)
        ]
        label = f"{name} {duration_ms(median(values[bounds[-2] :]))}"
        series += [Series(points[::thinning], colour, "dots"), Series(line, colour, style, label)]
        highest = max(highest, *(ms for _, ms in line))
    return Figure(
        "Step latency (ms)",
        Axis("step", (steps[0] - 1, steps[-1] + 1), "whole"),
        Axis(span=(0, 1.25 * highest)),
        series,
        dividers=[plan_start(number, step) for number, step in starts.items()],
    )


def plan_start(number: int, step: int) -> Mark:
    return Mark(step - 0.5, [f"plan {number}", str(number)])
