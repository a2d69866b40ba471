"""A job's figures in words, for the widget and the still picture."""

from collections import Counter
from collections.abc import Iterable
from statistics import median
from typing import NamedTuple

from compile_explorer.plans.plan import Plan
from compile_explorer.plans.settings import Settings
from compile_explorer.results import wording
from compile_explorer.results.findings import cuda_graphs_in_words
from compile_explorer.results.result import WRONG_OUTPUTS, Result
from compile_explorer.results.text import memory
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.model.marks import backend_name, other_settings
from compile_explorer.ui.model.state import State
from compile_explorer.ui.plots.figures import CompileBar, Latencies
from compile_explorer.workloads.environment import settings_in_words

OUTPUTS = {True: "match eager", False: "differ from eager", None: "not compared"}


class Tile(NamedTuple):
    title: str
    value: str
    detail: str
    tone: str = "plain"


def tiles(activity: Activity) -> list[Tile]:
    """A running job has the same five as a finished one, so that nothing moves when it ends."""
    if activity.result:
        return _result_tiles(activity.result)
    is_live = activity.kind == "live" and bool(activity.changes)
    which = f", plan {len(activity.changes)}" if is_live else " so far"
    spent = _live_compile_s(activity) if is_live else sum(map(activity.compile_s, activity.statuses))
    ratio, step = Tile(f"Speed-up{which}", "–", "not timed yet"), Tile(f"Step{which}", "–", "not timed yet")
    if samples := activity.current_samples:
        speedup = median(sample.eager_ms / sample.plan_ms for sample in samples)
        plan_ms, eager_ms = median(s.plan_ms for s in samples), median(s.eager_ms for s in samples)
        ratio = Tile(ratio.title, f"{speedup:.2f}×", f"{wording.count(len(samples), 'step')}, no verdict")
        step = Tile(step.title, wording.milliseconds(plan_ms), f"eager {wording.milliseconds(eager_ms)}")
    later = "when the trial ends" if activity.running and activity.kind == "trial" else "needs a whole Run"
    compiling = Tile(f"Compile time{which}", wording.seconds(spent), _backends(activity))
    return [ratio, step, compiling, Tile("Break-even", "–", later), Tile("Outputs", "–", later)]


def verdict_tile(result: Result) -> Tile:
    if result.matches_eager is False:
        return Tile("Verdict", WRONG_OUTPUTS, "do not use this plan", "bad")
    low, high = result.speedup_interval
    interval = f"speed-up {low:.2f} to {high:.2f}"
    if result.verdict == "faster" and result.matches_eager is None:
        return Tile("Verdict", f"{result.speedup:.2f}× faster", "but outputs were not compared")
    if result.verdict == "faster":
        return Tile("Verdict", f"{result.speedup:.2f}× faster", interval, "good")
    if result.verdict == "slower":
        return Tile("Verdict", f"{1 / result.speedup:.2f}× slower", interval, "bad")
    return Tile("Verdict", result.verdict or "none", interval)


def facts(activity: Activity) -> list[str]:
    """What has no tile."""
    found = [tally(activity, activity.regions)] if activity.regions else []
    if cuda_graphs := cuda_graphs_in_words(activity.statuses.values()):
        found.append(f"CUDA graphs: {cuda_graphs}")
    if (result := activity.result) is None:
        if card := activity.card_memory:
            in_use = f": {card.used_bytes / 2**30:,.1f} of {card.total_bytes / 2**30:,.1f} GiB in use"
            found.append(card.cards + in_use * activity.running)
        return found
    found.append(result.workload)
    if result.environment.device != "cpu":
        found.append(result.environment.card)
    found += settings_in_words(result.environment) if result.environment.settings else []
    if result.loss:
        found.append(f"the loss: {result.loss.state.replace('_', ' ')}")
    if (plan := result.generation) and (eager := result.eager_generation):
        found.append(f"{plan.tokens_per_s:,.0f} tokens/s (eager {eager.tokens_per_s:,.0f})")
        found.append(f"first token in {wording.milliseconds(plan.first_token_ms)}")
    if result.peak_memory_bytes and result.eager_peak_memory_bytes:
        found.append(
            f"peak memory {memory(result.peak_memory_bytes)} (eager {memory(result.eager_peak_memory_bytes)})"
        )
    if result.toolchain_s:
        found.append(f"compiler start {wording.seconds(result.toolchain_s)}, counted apart")
    return found


def compared(state: State) -> dict[str, Result]:
    """The picked trials, named as in the history."""
    picked = ((index, result) for index, result in enumerate(state.results) if index not in state.unticked)
    return {f"{index}: {short_plan(result.plan)}": result for index, result in picked}


def tally(activity: Activity, paths: Iterable[str]) -> str:
    """Such as "1 compiled, 29 reused; 1 graph"."""
    paths = list(paths)
    states = Counter(map(activity.state, paths))
    graphs = {graph for path in paths for graph in activity.status(path).graphs}
    text = ", ".join(f"{number} {state.replace('_', ' ')}" for state, number in states.items())
    return f"{text}; {wording.count(len(graphs), 'graph')}" if graphs else text


def rule_texts(plan: Plan) -> list[tuple[str, str]]:
    """What each rule selects, and what it does to that. The settings for functions come last."""

    def outcome(settings: Settings | None) -> str:
        return ", ".join([backend_name(settings), *other_settings(settings)]) if settings else "not compiled"

    texts = [(selector_text(rule.selector), outcome(rule.settings)) for rule in plan.rules]
    if plan.is_linked:
        texts[0] = texts[0][0], f"linked with the code around them, {texts[0][1]}"
    if plan.function_settings:
        texts.append(("functions, such as the loss", outcome(plan.function_settings)))
    return texts


def selector_text(selector: str | tuple[str, ...]) -> str:
    return (selector or "@root") if isinstance(selector, str) else ", ".join(selector)


def short_plan(plan: Plan) -> str:
    """Such as "@repeated → inductor; model.layers.0 → not compiled"."""
    return "; ".join(map(" → ".join, rule_texts(plan))) or "nothing compiled"


def live_plans(activity: Activity) -> tuple[list[str], list[list[str]]]:
    """Titles, and a line for each plan that a live job has numbered, the newest first."""
    lines = []
    for number, (change, step_ms) in enumerate(zip(activity.changes, activity.steps_ms, strict=True), 1):
        step = "–" if step_ms is None else wording.milliseconds(step_ms)
        lines.append([str(number), short_plan(change.plan), step])
    return ["Plan", "Rules", "Step"], lines[::-1]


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
        changes=tuple(
            (change.index + 1, f"plan {n}" if n == len(activity.changes) else str(n))
            for n, change in enumerate(activity.changes, 1)
        ),
    )


def _result_tiles(result: Result) -> list[Tile]:
    backends = ", ".join(
        sorted({status.backend for status in result.regions.values() if status.ran_compiled})
    )
    warm = "" if result.warm_compile_s is None else f"cached {wording.seconds(result.warm_compile_s)}"
    even = result.break_even_steps
    why_never = {True: "no gain shown", False: "outputs differ", None: "outputs not compared"}[
        result.matches_eager
    ]
    difference = "" if result.largest_difference is None else f"largest gap {result.largest_difference:.1g}"
    return [
        verdict_tile(result),
        Tile(
            "Step",
            wording.milliseconds(result.step_ms),
            f"eager {wording.milliseconds(result.eager_step_ms)}",
        ),
        Tile("Compile time", wording.seconds(result.compile_s), ", ".join(filter(None, [backends, warm]))),
        Tile(
            "Break-even",
            "–" if even is None else wording.count(even, "step"),
            "until compiling has paid" if even is not None else why_never,
        ),
        Tile(
            "Outputs",
            OUTPUTS[result.matches_eager],
            difference,
            "bad" if result.matches_eager is False else "plain",
        ),
    ]


def _live_compile_s(activity: Activity) -> float:
    """What the switch to the running plan took, and what its regions have compiled since."""
    change = activity.changes[-1]
    since = (activity.compile_s(path) - status.compile_s for path, status in change.regions.items())
    return change.compile_s + sum(max(0.0, seconds) for seconds in since)


def _backends(activity: Activity) -> str:
    return ", ".join(sorted({status.backend for status in activity.statuses.values() if status.ran_compiled}))
