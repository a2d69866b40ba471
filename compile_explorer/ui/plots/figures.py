"""The two figures of a trial: what each region took to compile, and each step to run."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from operator import attrgetter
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
    Span,
    Style,
    is_sampled,
    running_median,
)
from compile_explorer.present.wording import duration, duration_ms
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.model.marks import state_text
from compile_explorer.ui.plots.summary import short_plan

_STATE_COLOURS = {"fell_back": RED, "partial": ORANGE, "no_graph": ORANGE, "": GREY}
_MOST_BARS = 6
_MOST_DOTS, _NEWEST, _LINE_POINTS = 300, 10, 40
_INDEX = attrgetter("index")
_LONGEST_LABEL = 44


class _Spent(NamedTuple):
    name: str
    state: str
    seconds: float
    paths: tuple[str, ...]


def compile_times(activity: Activity) -> Figure:
    rows = _folded(
        [_Spent(path, activity.state(path), activity.compile_s(path), (path,)) for path in activity.regions]
    )
    seconds = Axis("seconds", (0, max((row.seconds for row in rows), default=0) or 1))
    return Figure(
        "Compile time by region", seconds, bars=[*map(_bar, rows)], if_empty="the plan compiles nothing"
    )


def _folded(rows: Sequence[_Spent]) -> list[_Spent]:
    """Regions that spent nothing share a bar for each state, and those past the slowest few share one more."""
    own = [row for row in rows if row.seconds or row.state == "compiling"]
    idle = defaultdict(list)
    for row in rows:
        if not row.seconds and row.state != "compiling":
            idle[row.state].append(row)
    shared = [alike[0] for alike in idle.values() if len(alike) == 1]
    shared += [_together(alike, "regions", state) for state, alike in idle.items() if len(alike) > 1]
    room = max(_MOST_BARS - len(shared), 2)
    kept = set(own if len(own) <= room else sorted(own, key=lambda row: -row.seconds)[: room - 1])
    if others := [row for row in own if row not in kept]:
        shared.insert(0, _together(others, "others together", ""))
    return [*(row for row in own if row in kept), *shared]


def _together(rows: Sequence[_Spent], noun: str, state: str) -> _Spent:
    paths = tuple(path for row in rows for path in row.paths)
    return _Spent(f"{len(rows):,} {noun}", state, sum(row.seconds for row in rows), paths)


def _bar(row: _Spent) -> Bar:
    path, state, seconds, paths = row
    name = f"…{path[1 - _LONGEST_LABEL :]}" if len(path) > _LONGEST_LABEL else path or "whole model"
    label = "   ".join(
        part for part in (name, state and state_text(state), seconds and duration(seconds)) if part
    )
    return Bar(label, seconds, _STATE_COLOURS.get(state, BLUE), state == "compiling", paths)


def latencies(activity: Activity, zoom: Span | None = None) -> Figure:
    """Dots are single steps, and the lines are their running medians. With `zoom`, of those steps alone."""
    if not (every := activity.samples):
        return Figure("Step latency (ms)", Axis(), Axis(), if_empty="no step has been timed")
    changes = [change for change in activity.changes if change.index <= every[-1].index]
    starts = [change.index for change in changes]
    in_view = [sample for sample in every if zoom[0] <= sample.index + 1 <= zoom[1]] if zoom else every
    share = _MOST_DOTS / max(len(in_view), 1)
    # The newest are all shown, so that a plan that was just switched to has a line at once.
    samples = [*(s for s in in_view[:-_NEWEST] if is_sampled(s.index, share)), *in_view[-_NEWEST:]]
    # No median reaches across a change of plan; the legend gives the last plan's.
    bounds = sorted({0, *(bisect_left(samples, start, key=_INDEX) for start in starts), len(samples)})
    latest = every[bisect_left(every, max(starts, default=0), key=_INDEX) :]
    sides: list[tuple[str, str, Style]] = [("eager", GREY, "dashed"), ("plan", BLUE, "solid")]
    series, highest, width = [], 0.0, max(1, len(samples) // _LINE_POINTS)
    for name, colour, style in sides:
        ms_of = attrgetter(f"{name}_ms")
        points = [(sample.index + 1, ms_of(sample)) for sample in samples]
        line = [
            point for start, end in pairwise(bounds) for point in running_median(points[start:end], width)
        ]
        label = f"{name} {duration_ms(median(map(ms_of, latest)))}"
        series += [Series(points, colour, "dots", tip=name), Series(line, colour, style, label)]
        highest = max([highest, *(ms for _, ms in line)])
    dividers = [
        plan_start(number, change.index + 1, short_plan(change.plan))
        for number, change in enumerate(changes, 1)
    ]
    return Figure(
        "Step latency (ms)",
        Axis("step", (every[0].index, every[-1].index + 2), "whole"),
        Axis(span=(0, 1.25 * highest or 1), unit="ms"),
        series,
        dividers=dividers or [Mark(-1, tip=short_plan(activity.plan))],
    )


def plan_start(number: int, step: int, rules: str) -> Mark:
    return Mark(step - 0.5, [f"plan {number}", str(number)], f"plan {number}: {rules}")
