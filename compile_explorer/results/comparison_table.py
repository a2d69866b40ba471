"""A comparison in words and rows, for the text view, the notebook and the report."""

from collections.abc import Mapping

from compile_explorer.results import ranking, wording
from compile_explorer.results.conditions import caveats, why_incomparable
from compile_explorer.results.result import Result, shown_verdict
from compile_explorer.results.text import memory, one_line
from compile_explorer.workloads.environment import settings_in_words

_OUTPUTS = {True: "match eager", False: "DIFFER", None: "not compared"}


def rows(results: Mapping[str, Result]) -> list[list[str]]:
    """The first row holds the titles."""
    table = [{"Plan": name} | _cells(result) for name, result in results.items()]
    titles = list(dict.fromkeys(title for row in table for title in row))
    return [titles, *([row.get(title, "–") for title in titles] for row in table)] if table else []


def conclusion(results: Mapping[str, Result]) -> str:
    if not results:
        return "No trial finished."
    if problem := why_incomparable(results):
        return problem
    leads: dict[str, int] = {}
    for crossing in ranking.crossings(results):
        if ranking.best(results, crossing.steps + 1) == crossing.leader:
            leads.setdefault(crossing.leader, crossing.steps)
    if not leads and (unchecked := ranking.faster_but_not_compared(results)):
        return f"No plan is known to be faster and right: the outputs of {', '.join(unchecked)} were not compared."
    if not leads:
        return "Eager is best for a job of any length: no plan was both faster and right."
    turns = ", then ".join(f"{name} from {wording.count(steps, 'step')}" for name, steps in leads.items())
    return f"Eager is best for short jobs, then {turns}."


def remarks(results: Mapping[str, Result], failures: Mapping[str, str]) -> list[str]:
    found = [f"{name} has no result. {failure.partition(chr(10))[0]}" for name, failure in failures.items()]
    for name, result in results.items():
        found += [f"{name}: {one_line(note)}" for note in (result.reason, *result.notes) if note]
    if len(shared := {tuple(settings_in_words(r.environment)) for r in results.values()}) == 1:
        is_known = all(result.environment.settings for result in results.values())
        found += [f"Measured with {', '.join(shared.pop())}."] * is_known
    return found + caveats(results)


def _cells(result: Result) -> dict[str, str]:
    low, high = result.speedup_interval
    compiled = sum(status.ran_compiled for status in result.regions.values())
    cells = {
        "Verdict": shown_verdict(result) or "none",
        "Speed-up": f"{result.speedup:.2f}× ({low:.2f}–{high:.2f})",
        "Step": wording.milliseconds(result.step_ms),
        "Eager": wording.milliseconds(result.eager_step_ms),
        "Compile": wording.seconds(result.compile_s),
        "Break-even": f"{result.break_even_steps:,}"
        if result.break_even_steps and result.matches_eager
        else "–",
        "Memory": "–" if result.peak_memory_bytes is None else memory(result.peak_memory_bytes),
        "Compiled": f"{compiled} of {len(result.regions)}",
        "Outputs": _OUTPUTS[result.matches_eager],
    }
    if result.generation:
        cells["First token"] = wording.milliseconds(result.generation.first_token_ms)
        cells["Tokens/s"] = f"{result.generation.tokens_per_s:,.1f}"
    return cells
