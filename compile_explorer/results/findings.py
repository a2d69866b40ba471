"""What kept regions from running one graph each, in a few lines."""

from collections import Counter
from collections.abc import Iterable, Sequence

from compile_explorer.results import wording
from compile_explorer.runtime.status import RegionStatus

_SHOWN = 3
_LONGEST_CAUSE = 300


def regions_in_words(statuses: Sequence[RegionStatus]) -> str:
    """Such as "2 of 3 ran compiled (inductor): 1 compiled, 1 partial, 1 fell back"."""
    compiled = [status for status in statuses if status.ran_compiled]
    backends = ", ".join(sorted({status.backend for status in compiled}))
    states = Counter(_state(status) for status in statuses)
    each = ", ".join(f"{number} {state}" for state, number in states.items())
    return f"{len(compiled)} of {len(statuses)} ran compiled{backends and f' ({backends})'}{each and f': {each}'}"


def findings(statuses: Sequence[RegionStatus]) -> list[tuple[str, str]]:
    """A title and a line for each graph break, recompile and fallback. Alike regions share a line."""
    unexplained = [s for s in statuses if s.state in ("partial", "no_graph") and not s.breaks]
    return [
        *_lines("fell back", ((s, s.reason) for s in statuses if s.state == "fell_back")),
        *_lines("graph break", ((s, str(found)) for s in statuses for found in s.breaks)),
        *_lines("ran eager", ((s, s.reason) for s in unexplained)),
        *_lines("not reached", ((s, s.reason) for s in statuses if s.state == "pending" and s.reason)),
        *_lines("recompile", ((s, found.cause) for s in statuses for found in s.recompiles)),
    ]


def _state(status: RegionStatus) -> str:
    if status.state == "pending":
        return "not reached" if status.reason else "never called"
    return status.state.replace("_", " ")


def _lines(title: str, causes: Iterable[tuple[RegionStatus, str]]) -> list[tuple[str, str]]:
    places: dict[str, dict[str, None]] = {}
    for status, cause in causes:
        places.setdefault(wording.one_line(cause), {})[status.path or "@root"] = None
    lines = []
    for cause, (first, *others) in list(places.items())[:_SHOWN]:
        where = f"{first} and {len(others)} more" if others else first
        lines.append(f"{where}: {cause[:_LONGEST_CAUSE]}{'…' * (len(cause) > _LONGEST_CAUSE)}")
    if hidden := len(places) - len(lines):
        lines.append(f"and {wording.count(hidden, 'other cause')}; see .regions")
    return [(title, line) for line in lines]


def cuda_graphs_in_words(statuses: Iterable[RegionStatus]) -> str:
    """Empty where no region used any."""
    if not (found := [status.cuda_graphs for status in statuses if status.cuda_graphs]):
        return ""
    whole = sum(each.replayed and not each.why_not for each in found)
    return f"{sum(each.recorded for each in found):,} recorded, {whole} of {len(found)} regions replay whole"
