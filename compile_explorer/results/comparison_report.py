"""A comparison as a document, for the terminal, the notebook and the report."""

from collections.abc import Mapping

from compile_explorer.present.document import Code, Details, Document, Section, Table
from compile_explorer.present.wording import count, duration, duration_ms, memory
from compile_explorer.results import ranking
from compile_explorer.results.batches import batch_table, batches_in_words
from compile_explorer.results.break_even import break_even_figure
from compile_explorer.results.conditions import caveats, why_incomparable
from compile_explorer.results.findings import region_details
from compile_explorer.results.result import (
    OUTPUTS,
    Result,
    break_even_in_words,
    compile_bar,
    result_facts,
    shown_verdict,
    step_bars,
)
from compile_explorer.workloads.environment import settings_in_words

_MOST_BATCHES = 200
_METHOD = (
    "Each plan was timed in pairs with eager; the range of a speed-up is its 99.7% interval. In the plot, a "
    "dot marks a break-even, and a diamond a change of lead."
)


def overview(results: Mapping[str, Result], failures: Mapping[str, str]) -> Document:
    if not results:
        return ["No trial finished.", *remarks(results, failures)]
    rows = [{"Plan": name} | cells(result) for name, result in results.items()]
    titles = list(dict.fromkeys(title for row in rows for title in row))
    table = Table(titles, [[row.get(title, "–") for title in titles] for row in rows])
    return [table, conclusion(results), break_even_figure(results), *remarks(results, failures)]


def report(results: Mapping[str, Result], failures: Mapping[str, str]) -> Document:
    return [
        *overview(results, failures),
        _METHOD,
        *(Section(name, _details(result)) for name, result in results.items()),
        *(Section(name, [Code(failure)]) for name, failure in failures.items()),
    ]


def conclusion(results: Mapping[str, Result]) -> str:
    if problem := why_incomparable(results):
        return problem
    if results and not any(result.regions or result.loss for result in results.values()):
        return "No plan that compiles anything was measured."
    leads: dict[str, int] = {}
    for crossing in ranking.crossings(results):
        if ranking.best(results, crossing.steps + 1) == crossing.leader:
            leads.setdefault(crossing.leader, crossing.steps)
    if not leads and (unchecked := ranking.faster_but_not_compared(results)):
        return f"No plan is known to be faster and right: the outputs of {', '.join(unchecked)} were not compared."
    if not leads:
        return "Eager is best for a job of any length: no plan was both faster and right."
    turns = ", then ".join(f"{name} from {count(steps, 'step')}" for name, steps in leads.items())
    return f"Eager is best for short jobs, then {turns}."


def remarks(results: Mapping[str, Result], failures: Mapping[str, str]) -> list[str]:
    found = [f"{name} has no result. {failure.partition(chr(10))[0]}" for name, failure in failures.items()]
    for name, result in results.items():
        found += [f"{name}: {note}" for note in (result.reason, *result.notes) if note]
    if len(shared := {tuple(settings_in_words(r.environment)) for r in results.values()}) == 1:
        is_known = all(result.environment.settings for result in results.values())
        found += [f"Measured with {', '.join(shared.pop())}."] * is_known
    return found + caveats(results)


def cells(result: Result) -> dict[str, str]:
    """Its row, by title. The speed of wrong outputs is no speed-up."""
    low, high = result.speedup_interval
    compiled = sum(status.ran_compiled for status in result.regions.values())
    found = {
        "Verdict": shown_verdict(result) or "no verdict",
        "Speed-up": "–" if result.matches_eager is False else f"{result.speedup:.2f}× ({low:.2f}–{high:.2f})",
        "Step": duration_ms(result.step_ms),
        "Eager": duration_ms(result.eager_step_ms),
        "Compile": duration(result.compile_s),
        "Break-even": break_even_in_words(result) or "–",
        "Memory": memory(result.peak_memory_bytes),
        "Compiled": f"{compiled} of {len(result.regions)}",
        "Outputs": OUTPUTS[result.matches_eager],
    }
    if result.generation:
        found["First token"] = duration_ms(result.generation.first_token_ms)
        found["Tokens/s"] = f"{result.generation.tokens_per_s:,.1f}"
    return found


def _details(result: Result) -> Document:
    difference, batches = result.largest_difference, result.batches
    figures = [
        ("Step, p95", duration_ms(result.step_p95_ms), duration_ms(result.eager_step_p95_ms)),
        ("Peak memory", memory(result.peak_memory_bytes), memory(result.eager_peak_memory_bytes)),
        ("Compile, from the disk cache", duration(result.warm_compile_s), ""),
        ("Largest difference from eager", "–" if difference is None else f"{difference:.2g}", ""),
        ("Pairs timed", f"{sum(not sample.recompiled for sample in result.samples):,}", ""),
    ]
    facts = {"model": result.model, **vars(result.environment)}
    settings = facts.pop("settings")
    environment = [(name, str(value)) for name, value in facts.items() if value is not None]
    environment += [("settings", "not recorded")] * (settings is None)
    environment += [(name, str(value)) for name, value in (settings or {}).items()]
    return [
        Code(f"plan = {result.plan!r}"),
        result_facts(result),
        *step_bars(result),
        *compile_bar(result),
        Table(("", "Plan", "Eager"), figures),
        *region_details(result.regions.values()),
        *([Details(batches_in_words(batches), [batch_table(batches, _MOST_BATCHES)])] * (len(batches) > 1)),
        Details("Environment", [Table(("Setting", "Value"), environment)]),
    ]
