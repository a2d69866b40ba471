"""A watched program's figures in words, for the widget, the report and the terminal."""

from collections import Counter
from collections.abc import Sequence

from compile_explorer.monitoring.digest import Digest
from compile_explorer.monitoring.ranks import slowest
from compile_explorer.monitoring.timeline import Compile
from compile_explorer.results import wording
from compile_explorer.results.findings import findings, regions_in_words
from compile_explorer.runtime.status import RegionStatus

Table = tuple[list[str], list[list[str]]]
NO_VERDICT = "These steps are not paired with eager ones, so they give no verdict. A trial does."
NO_STEPS = (
    "No step yet. One starts with each model(...) or model.generate(...). Calls of model.forward(...) are not "
    "seen, nor are those inside your own compiled function: put applied.step() around them."
)
_ms = wording.milliseconds


def marks(digest: Digest) -> list[tuple[int, list[Compile]]]:
    """The steps that compiled, each with its number in the plot."""
    by_step: dict[int, list[Compile]] = {}
    for found in digest.compiles:
        by_step.setdefault(found.step, []).append(found)
    return list(enumerate(by_step.values(), 1))


def compiles_table(digest: Digest) -> Table:
    """Layers that compiled in one step for one cause share a line."""
    lines = []
    for number, compiles in marks(digest):
        causes: dict[str, list[Compile]] = {}
        for found in compiles:
            causes.setdefault(found.cause, []).append(found)
        for cause, alike in causes.items():
            first, *others = dict.fromkeys(found.path or "@root" for found in alike)
            layer = f"{first} and {len(others)} more" if others else first
            seconds = wording.seconds(sum(found.seconds for found in alike))
            lines.append([f"▼{number}", f"{alike[0].step:,}", layer, seconds, cause])
    return ["Mark", "Step", "Layer", "Time", "Compiled because of"], lines


def paces_table(digest: Digest) -> Table:
    lines = [
        [str(pace.plan), pace.kind, f"{pace.steps:,}", _ms(pace.ms), _ms(pace.p95_ms), _ms(pace.call_ms)]
        for pace in digest.paces
    ]
    return ["Plan", "Kind", "Steps", "Median", "p95", "In the model"], lines


def ranks_table(digests: Sequence[Digest]) -> Table:
    last, lines = slowest(digests), []
    for each in digests:
        pace = each.main_pace
        times = [_ms(pace.ms), _ms(pace.call_ms)] if pace else ["–", "–"]
        name = f"{each.rank}{' (slowest)' * (each is last)}"
        states = regions_in_words(each.regions) if each.regions else "–"
        lines.append([name, f"{each.step_count:,}", *times, wording.seconds(each.compile_s), states])
    return ["Rank", "Steps", "Median", "In the model", "Compiling", "Regions"], lines


def which_rank(digests: Sequence[Digest]) -> str:
    """Empty for a single process."""
    shown = slowest(digests)
    if shown.ranks == 1:
        return ""
    if len(digests) == shown.ranks:
        return f"rank {shown.rank}, the slowest of {shown.ranks}"
    return f"rank {shown.rank}, the slowest of the {len(digests)} of {shown.ranks} that have reported"


def headline(digest: Digest) -> str:
    parts = [wording.count(digest.step_count, "step")]
    if pace := digest.main_pace:
        parts.append(f"{_ms(pace.ms)} a step ({pace.kind}, median)")
    if digest.compiles:
        parts.append(f"{wording.seconds(digest.compile_s)} compiling")
    if digest.pauses:
        parts.append(wording.count(digest.pauses, "pause"))
    return ", ".join(parts)


def region_lines(statuses: Sequence[RegionStatus]) -> list[str]:
    if not statuses:
        return ["Nothing is compiled."]
    lines = [regions_in_words(statuses), *(f"{title}: {line}" for title, line in findings(statuses))]
    lines = [line.removesuffix("; see .regions") for line in lines]
    eager = Counter({s.path or "@root": s.eager_calls for s in statuses if s.state in ("compiled", "reused")})
    if eager := +eager:
        lines.append(f"ran eager: {wording.count(eager.total(), 'call')} of {', '.join(eager):.200}")
    return lines


def ran_eager(status: RegionStatus) -> bool:
    return status.state in ("fell_back", "no_graph") or status.eager_calls > 0
