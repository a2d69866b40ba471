"""A job's figures as a document, for the Results tab and the still picture."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from statistics import median

from compile_explorer.plans.plan import Plan
from compile_explorer.plans.settings import Settings
from compile_explorer.present.document import Aside, Document, Facts, Labelled, Note, Numbered, Table, Tile
from compile_explorer.present.wording import count, duration, duration_ms, memory
from compile_explorer.results import module_times
from compile_explorer.results.diagnoses import blame_report, check_report
from compile_explorer.results.findings import backends_in_words, cuda_graphs_in_words
from compile_explorer.results.result import (
    OUTPUTS,
    WRONG_OUTPUTS,
    Result,
    break_even_in_words,
    compile_bar,
    step_bars,
)
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.model.marks import backend_name, other_settings
from compile_explorer.ui.model.state import State
from compile_explorer.workloads.environment import settings_in_words

_SHOWN_LAYERS = 10
_WHY_NO_BREAK_EVEN = {True: "no gain shown", False: "outputs differ", None: "outputs not compared"}


def job_document(activity: Activity, is_current: bool) -> Document:
    document: Document = [Note(activity.conclusion)] if activity.conclusion else []
    is_forecast = activity.profile is not None and not activity.regions  # It holds for any plan.
    if not (is_current or is_forecast) and activity.kind != "tune":
        document.append(of_another_plan(activity.plan))
    if activity.kind == "tune":
        document.append(Numbered(activity.log) if activity.log else Aside("No trial has ended."))
    elif activity.diagnosis is not None:
        return [*document, *_diagnosis(activity.diagnosis)]
    elif activity.profile:
        document += module_times.overview(activity.profile)
    elif activity.has_plots:
        document += tiles(activity)
        if result := activity.result:
            document += [Labelled("Why:", result.why), *step_bars(result)]
    document.append(Aside(" · ".join(facts(activity))))
    if activity.result and activity.result.reason:
        document.append(Note(f"No verdict. {activity.result.reason}", "warning"))
    return [*document, *(Note(text, "warning") for text in activity.notices)]


def details(activity: Activity) -> Document:
    """What stands below the plots and the advice."""
    if activity.profile:
        return module_times.layer_table(activity.profile, _SHOWN_LAYERS)
    return compile_bar(activity.result) if activity.result else []


def of_another_plan(plan: Plan) -> Note:
    return Note(f"These figures are of another plan: {short_plan(plan)}")


def _diagnosis(found: check_report.Check | blame_report.Blame) -> Document:
    (_, verdict), *rows = (
        check_report.rows_of(found) if isinstance(found, check_report.Check) else blame_report.rows_of(found)
    )
    headline = f"{'✓' if found.ok else '✕'} {type(found).__name__}: {verdict}"
    return [Note(headline, "plain" if found.ok else "error"), Facts(rows), Aside(found.workload)]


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
        ratio = Tile(ratio.title, f"{speedup:.2f}×", f"{count(len(samples), 'step')}, no verdict")
        step = Tile(step.title, duration_ms(plan_ms), f"eager {duration_ms(eager_ms)}")
    later = "when the trial ends" if activity.running and activity.kind == "trial" else "needs a whole Run"
    compiling = Tile(f"Compile time{which}", duration(spent), backends_in_words(activity.statuses.values()))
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
        found.append(f"first token in {duration_ms(plan.first_token_ms)}")
    if result.peak_memory_bytes and result.eager_peak_memory_bytes:
        found.append(
            f"peak memory {memory(result.peak_memory_bytes)} (eager {memory(result.eager_peak_memory_bytes)})"
        )
    if result.toolchain_s:
        found.append(f"compiler start {duration(result.toolchain_s)}, counted apart")
    return found


def compared(state: State) -> dict[str, Result]:
    """The picked trials, named as in the history."""
    picked = ((index, result) for index, result in enumerate(state.results) if index not in state.unticked)
    return {f"{index}: {trial_name(result)}": result for index, result in picked}


def tally(activity: Activity, paths: Iterable[str]) -> str:
    """Such as "1 compiled, 29 reused; 1 graph"."""
    paths = list(paths)
    states = Counter(map(activity.state, paths))
    graphs = {graph for path in paths for graph in activity.status(path).graphs}
    text = ", ".join(f"{number} {state.replace('_', ' ')}" for state, number in states.items())
    return f"{text}; {count(len(graphs), 'graph')}" if graphs else text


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


def trial_name(result: Result) -> str:
    """Its plan, which is called linked only if it ran so."""
    if not any(status.not_linked for status in result.regions.values()):
        return short_plan(result.plan)
    return f"not linked as planned; {short_plan(replace(result.plan, is_linked=False))}"


def live_plans(activity: Activity) -> Table:
    """A line for each plan that a live job has numbered, the newest first."""
    plans = enumerate(zip(activity.changes, activity.steps_ms, strict=True), 1)
    lines = [[str(number), short_plan(change.plan), duration_ms(ms)] for number, (change, ms) in plans]
    return Table(["Plan", "Rules", "Step"], lines[::-1])


def _result_tiles(result: Result) -> list[Tile]:
    warm = "" if result.warm_compile_s is None else f"cached {duration(result.warm_compile_s)}"
    backends, matches = backends_in_words(result.regions.values()), result.matches_eager
    even = break_even_in_words(result)
    difference = "" if result.largest_difference is None else f"largest gap {result.largest_difference:.1g}"
    return [
        verdict_tile(result),
        Tile("Step", duration_ms(result.step_ms), f"eager {duration_ms(result.eager_step_ms)}"),
        Tile("Compile time", duration(result.compile_s), ", ".join(filter(None, [backends, warm]))),
        Tile("Break-even", even or "–", "until compiling has paid" if even else _WHY_NO_BREAK_EVEN[matches]),
        Tile("Outputs", OUTPUTS[matches].lower(), difference, "bad" if matches is False else "plain"),
    ]


def _live_compile_s(activity: Activity) -> float:
    """What the switch to the running plan took, and what its regions have compiled since."""
    change = activity.changes[-1]
    since = (activity.compile_s(path) - status.compile_s for path, status in change.regions.items())
    return change.compile_s + sum(max(0.0, seconds) for seconds in since)
