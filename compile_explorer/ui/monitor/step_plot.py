"""A loop's step times, with its compiles and changes of plan, and its memory."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from compile_explorer.monitoring.digest import Digest, StepPoint
from compile_explorer.monitoring.step import Compile
from compile_explorer.monitoring.totals import Pace
from compile_explorer.present.figure import (
    BLUE,
    GREY,
    RED,
    Axis,
    Figure,
    Mark,
    Series,
    Style,
    running_median,
)
from compile_explorer.present.wording import duration, duration_ms, some
from compile_explorer.ui.plots.figures import plan_start

_LOOKS: dict[str, tuple[str, Style]] = {
    "train": (BLUE, "dots"),
    "generate": ("#9061e8", "pluses"),
    "eval": ("#14a38b", "crosses"),
}
_LINE_POINTS = 30
_LEAST_WAIT = 0.05
"""The share of a step below which the card's waiting is not worth a sentence."""


def steps_figure(digest: Digest, rules: Mapping[int, str] | None = None) -> Figure:
    """A step that compiled is marked but not plotted, since its time would dwarf the others.

    `rules` has each plan in words, by its number.
    """
    runs: dict[str, dict[int, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for point in digest.points:
        runs[point.kind][point.plan].append((point.step, point.ms))
    series = _host_series(digest.points)
    # One slow stretch must not flatten the plot for the rest of the run.
    highest = max((min(pace.p95_ms, 2 * pace.ms) for pace in digest.paces), default=0.0)
    is_on_card = bool(series)
    for kind, by_plan in runs.items():
        (colour, style), name = _LOOKS[kind], f"{kind} (GPU)" if is_on_card else kind
        series.append(Series([point for run in by_plan.values() for point in run], colour, style, name, name))
        for run in by_plan.values():
            line = running_median(run, max(5, len(run) // _LINE_POINTS))
            series += [Series(line, colour, "solid")] if kind != "eval" or len(runs) == 1 else []
            highest = max(highest, line[-1][1])
    return Figure(
        "Step latency (ms)",
        _steps_axis(digest),
        Axis(span=(0, 1.25 * highest or 1), unit="ms"),
        series,
        dividers=_plan_starts(digest, rules or {}),
        compiles=[_compile_mark(number, compiles) for number, compiles in digest.marks.items()],
        if_empty="no ordinary step has ended",
        caption=_card_in_words(digest.main_pace),
    )


def memory_figure(digest: Digest, rules: Mapping[int, str] | None = None) -> Figure:
    most = max((reading.reserved or reading.used for reading in digest.memory), default=0)
    size, unit = (2**30, "GiB") if most >= 2**30 else (2**20, "MiB")
    used = [(reading.step, reading.used / size) for reading in digest.memory]
    reserved = [(step, held / size) for step, _, held in digest.memory if held is not None]
    name = "in tensors" if reserved else "resident"
    style: Style = "solid" if len(used) > 1 else "dots"
    series = [Series(used, BLUE, style, name, name), Series(reserved, GREY, "dashed", "reserved", "reserved")]
    return Figure(
        f"{'GPU' if reserved else 'Process'} memory after the model's call ({unit})",
        _steps_axis(digest),
        Axis(span=(0, 1.1 * most / size or 1), unit=unit),
        [each for each in series if each.points],
        dividers=_plan_starts(digest, rules or {}),
        if_empty="no call has ended",
    )


def _steps_axis(digest: Digest) -> Axis:
    return Axis("step", (0, max(digest.step_count, 1)), "whole")


def _plan_starts(digest: Digest, rules: Mapping[int, str]) -> list[Mark]:
    return [plan_start(plan.number, plan.step, rules.get(plan.number, plan.code)) for plan in digest.plans]


def _host_series(points: Sequence[StepPoint]) -> list[Series]:
    series = []
    for has_waited, colour, name in ((False, GREY, "host"), (True, RED, "host, GPU waits")):
        own = [
            (p.step, p.host_ms) for p in points if p.host_ms is not None and p.has_card_waited == has_waited
        ]
        series += [Series(own, colour, "ticks", name, name)] if own else []
    return series


def _compile_mark(number: int, compiles: Sequence[Compile]) -> Mark:
    step, paths = compiles[0].step, list(dict.fromkeys(found.path for found in compiles))
    seconds, causes = (
        sum(found.seconds for found in compiles),
        dict.fromkeys(found.cause for found in compiles),
    )
    tip = f"Step {step:,} compiled {some(paths)} for {duration(seconds)}: {'; '.join(causes)}"
    return Mark(step, [str(number)], tip, paths)


def _card_in_words(pace: Pace | None) -> str:
    if pace is None or pace.host_ms is None:
        return ""
    if 2 * pace.waits_in_call > pace.steps:
        return (
            f"The GPU waits for the host: in {pace.waits_in_call / pace.steps:.0%} of the steps it had done the "
            "model's work as soon as that was queued. Unless the model reads values back, fewer launches help, as "
            'with mode="reduce-overhead" or a larger batch.'
        )
    waits, outside_ms = pace.waits_before_call + pace.waits_in_call, pace.ms - pace.call_ms
    if 2 * waits > pace.steps and outside_ms > _LEAST_WAIT * pace.ms:
        return (
            f"The GPU waits for the host between calls: in {waits / pace.steps:.0%} of the steps it had run out of "
            f"work, for an unknown part of the {duration_ms(outside_ms)} outside the model. Loading a batch makes "
            "such a wait long; loss.item() alone keeps it short."
        )
    return ""
