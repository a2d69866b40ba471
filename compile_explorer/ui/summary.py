"""A job's figures in words, for the widget and the still picture."""

from collections import Counter
from collections.abc import Iterable
from statistics import median
from typing import NamedTuple

from compile_explorer.plans.plan import Plan
from compile_explorer.trials.result import Result
from compile_explorer.ui import wording
from compile_explorer.ui.activity import Activity
from compile_explorer.ui.figures import CompileBar, Latencies
from compile_explorer.ui.marks import backend_name

OUTPUTS = {True: "match eager", False: "differ from eager", None: "not compared"}


class Tile(NamedTuple):
    title: str
    value: str
    detail: str
    tone: str = "plain"


def tiles(activity: Activity) -> list[Tile]:
    if activity.result:
        return _result_tiles(activity.result)
    spent = sum(map(activity.compile_s, activity.statuses))
    found = [Tile("Compile time so far", wording.seconds(spent) if spent else "–", _backends(activity))]
    if activity.changes:
        change = activity.changes[-1]
        found = [Tile(f"Compile time of plan {len(activity.changes)}", wording.seconds(change.compile_s), "")]
    samples = activity.current_samples
    if not samples:
        return [Tile("Step so far", "–", "not timed yet"), *found]
    plan_ms, eager_ms = median(s.plan_ms for s in samples), median(s.eager_ms for s in samples)
    detail = f"eager {wording.milliseconds(eager_ms)}, {wording.count(len(samples), 'step')}"
    return [Tile("Step so far", wording.milliseconds(plan_ms), detail), *found]


def tally(activity: Activity, paths: Iterable[str]) -> str:
    """Such as "1 compiled, 29 reused; 1 graph"."""
    paths = list(paths)
    states = Counter(map(activity.state, paths))
    graphs = {graph for path in paths for graph in activity.status(path).graphs}
    text = ", ".join(f"{number} {state.replace('_', ' ')}" for state, number in states.items())
    return f"{text}; {wording.count(len(graphs), 'graph')}" if graphs else text


def short_plan(plan: Plan) -> str:
    """Such as "@repeated → inductor; model.layers.0 → not compiled"."""
    parts = []
    for rule in plan.rules:
        selector = (rule.selector or "@root") if isinstance(rule.selector, str) else ", ".join(rule.selector)
        if rule.settings is None:
            parts.append(f"{selector} → not compiled")
            continue
        others = [f"{name}={value}" for name, value in rule.settings.changed().items() if name != "backend"]
        parts.append(f"{selector} → {', '.join([backend_name(rule.settings), *others])}")
    return "; ".join(parts) or "nothing compiled"


def compile_bars(activity: Activity | None) -> list[CompileBar]:
    if activity is None:
        return []
    return [CompileBar(path, activity.state(path), activity.compile_s(path)) for path in activity.regions]


def latencies(activity: Activity | None) -> Latencies:
    if activity is None:
        return Latencies()
    samples = activity.samples
    return Latencies(
        steps=tuple(sample.index + 1 for sample in samples),
        eager_ms=tuple(sample.eager_ms for sample in samples),
        plan_ms=tuple(sample.plan_ms for sample in samples),
        changes=tuple((change.index + 1, f"plan {n}") for n, change in enumerate(activity.changes, 1)),
    )


def _result_tiles(result: Result) -> list[Tile]:
    low, high = result.speedup_interval
    tone = {"faster": "good", "slower": "bad"}.get(result.verdict or "", "plain")
    verdict = {"faster": f"{result.speedup:.2f}× faster", "slower": f"{1 / result.speedup:.2f}× slower"}
    backends = ", ".join(
        sorted({status.backend for status in result.regions.values() if status.ran_compiled})
    )
    warm = "" if result.warm_compile_s is None else f"cached {wording.seconds(result.warm_compile_s)}"
    even = result.break_even_steps
    difference = "" if result.largest_difference is None else f"largest gap {result.largest_difference:.1g}"
    return [
        Tile(
            "Verdict",
            verdict.get(result.verdict or "", result.verdict or "none"),
            f"speed-up {low:.2f} to {high:.2f}",
            tone,
        ),
        Tile(
            "Step",
            wording.milliseconds(result.step_ms),
            f"eager {wording.milliseconds(result.eager_step_ms)}",
        ),
        Tile("Compile time", wording.seconds(result.compile_s), ", ".join(filter(None, [backends, warm]))),
        Tile(
            "Break-even",
            "–" if even is None else wording.count(even, "step"),
            "no gain shown" if even is None else "until compiling has paid",
        ),
        Tile(
            "Outputs",
            OUTPUTS[result.matches_eager],
            difference,
            "bad" if result.matches_eager is False else "plain",
        ),
    ]


def _backends(activity: Activity) -> str:
    return ", ".join(sorted({status.backend for status in activity.statuses.values() if status.backend}))
