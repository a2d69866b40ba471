"""A loop's step times, with its compiles and changes of plan."""

from collections import defaultdict

from compile_explorer.monitoring.digest import Digest
from compile_explorer.present.figure import BLUE, GREY, Axis, Figure, Mark, Series, Style, running_median
from compile_explorer.ui.plots.figures import plan_start

_LOOKS: dict[str, tuple[str, Style]] = {
    "train": (BLUE, "dots"),
    "generate": ("#9061e8", "pluses"),
    "eval": ("#14a38b", "crosses"),
}
_LINE_POINTS = 30


def steps_figure(digest: Digest) -> Figure:
    """A step that compiled is marked but not plotted, since its time would dwarf the others."""
    runs: dict[str, dict[int, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for index, ms, kind, plan in digest.points:
        runs[kind][plan].append((index, ms))
    series = [Series(digest.host_points, GREY, "ticks", "host")] if digest.host_points else []
    highest, (first, last) = 0.0, digest.span
    for name, by_plan in runs.items():
        (colour, style), points = _LOOKS[name], [point for run in by_plan.values() for point in run]
        series.append(Series(points, colour, style, f"{name} (GPU)" if digest.host_points else name))
        for run in by_plan.values():
            line = running_median(run, max(5, len(run) // _LINE_POINTS))
            series += [Series(line, colour, "solid")] if name != "eval" or len(runs) == 1 else []
            highest = max(highest, *(ms for _, ms in line))
    return Figure(
        "Step latency (ms)",
        Axis("step", (first, last + 1), "whole"),
        Axis(span=(0, 1.45 * highest)),
        series,
        dividers=[plan_start(plan.number, plan.step) for plan in digest.plans[1:] if plan.step >= first],
        compiles=[Mark(step, [str(n)]) for n, step in enumerate(digest.compiles_by_step, 1) if step >= first],
        if_empty="no ordinary step has ended",
    )
