"""What kept regions from running one graph each: as typed problems, and in a few lines."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from compile_explorer.present.document import Details, Document, Fact, Table
from compile_explorer.present.wording import clipped, count, duration, one_line, some
from compile_explorer.runtime.ledger import extent
from compile_explorer.runtime.status import GraphBreak, RegionStatus

RegionKind = Literal[
    "fell back",
    "graph break",
    "remedy",
    "hint",
    "ran eager",
    "no graph",
    "not reached",
    "never called",
    "recompile",
    "not linked",
    "no CUDA graph",
    "at first",
]
CheckKind = Literal[
    "needs values",
    "quantised",
    "left eager",
    "more graphs",
    "no code",
    "no region",
    "taken over",
    "not rehearsed",
]
ChangeKind = Literal["outputs", "slower", "compile time", "state", "break gone"]
_LONGEST_CAUSE = 300


@dataclass(frozen=True)
class Problem:
    path: str | None
    """None where it is no single region's."""
    kind: RegionKind | CheckKind | ChangeKind
    detail: str

    def __str__(self) -> str:
        place = "" if self.path is None else f"{self.path or '@root'}: "
        return f"{place}{self.kind}: {one_line(self.detail)}"


def grouped(problems: Iterable[Problem], rest: str = "", most: int = 12) -> list[Fact]:
    """Regions with the same problem share a line. `rest` says where to find those past `most`."""
    places: dict[tuple[str, str], list[str]] = {}
    for problem in problems:
        paths = places.setdefault((problem.kind, one_line(problem.detail)), [])
        paths += [] if problem.path is None else [problem.path]
    rows = [
        (kind, f"{some(paths)}: {detail}" if paths else detail) for (kind, detail), paths in places.items()
    ]
    if len(rows) > most:
        rows[most:] = [("", f"and {len(rows) - most:,} more{rest and f'; see {rest}'}")]
    return rows


def findings(statuses: Sequence[RegionStatus], rest: str = "") -> list[Fact]:
    """The first few of each kind."""
    unexplained = [s for s in statuses if s.state in ("partial", "no_graph") and not s.breaks]
    causes: dict[RegionKind, list[tuple[str, str]]] = {
        "fell back": [(s.path, s.reason) for s in statuses if s.state == "fell_back"],
        "graph break": [(s.path, str(found)) for s in statuses for found in s.breaks],
        "remedy": [(s.path, remedy_in_words(found)) for s in statuses for found in s.breaks],
        "ran eager": [*((s.path, s.reason) for s in unexplained), *eager_parts(statuses)],
        "not reached": [(s.path, s.reason) for s in statuses if s.state == "pending" and s.reason],
        "recompile": [(s.path, found.cause) for s in statuses for found in s.recompiles],
    }
    rows = []
    for kind, found in causes.items():
        longest = _LONGEST_CAUSE * (3 if kind == "remedy" else 1)
        rows += grouped((Problem(path, kind, clipped(why, longest)) for path, why in found), rest, 3)
    return rows


def remedy_in_words(found: GraphBreak) -> str:
    remedy = found.remedy
    is_untried = remedy.settings and not remedy.plan
    untried = f" Dynamo suggests {' and '.join(remedy.settings)}, which ce.check tries." if is_untried else ""
    return f"{found.source and f'`{found.source}`: '}{remedy.text}{untried}"


def eager_parts(statuses: Iterable[RegionStatus]) -> list[tuple[str, str]]:
    """How much of each region in pieces runs eager. Those with the same breaks get their mean, and so share a line."""
    alike: dict[tuple[GraphBreak, ...], list[RegionStatus]] = defaultdict(list)
    for status in statuses:
        if status.state == "partial" and status.breaks:
            alike[status.breaks].append(status)
    parts = []
    for breaks, regions in alike.items():
        shares = [status.eager_share for status in regions if status.eager_share is not None]
        timed = f"; {fmean(shares):.0%} of the forward's time is outside the graphs" if shares else ""
        parts += [(status.path, f"{extent(breaks)}{timed}") for status in regions]
    return parts


def as_sentences(rows: Iterable[Fact]) -> list[str]:
    return [f"{title}: {text}" if title else text for title, text in rows]


def regions_in_words(statuses: Sequence[RegionStatus]) -> str:
    """Such as "2 of 3 ran compiled (inductor): 1 compiled, 1 partial, 1 fell back"."""
    compiled = sum(status.ran_compiled for status in statuses)
    backends, states = backends_in_words(statuses), states_in_words(statuses)
    return (
        f"{compiled} of {len(statuses)} ran compiled{backends and f' ({backends})'}{states and f': {states}'}"
    )


def states_in_words(statuses: Iterable[RegionStatus], uncalled: str = "never called") -> str:
    def word(status: RegionStatus) -> str:
        if status.state == "pending":
            return "not reached" if status.reason else uncalled
        return status.state.replace("_", " ")

    return ", ".join(f"{number} {state}" for state, number in Counter(map(word, statuses)).items())


def backends_in_words(statuses: Iterable[RegionStatus]) -> str:
    return ", ".join(sorted({status.backend for status in statuses if status.ran_compiled}))


def cuda_graphs_in_words(statuses: Iterable[RegionStatus]) -> str:
    """Empty where no region used any."""
    if not (found := [status.cuda_graphs for status in statuses if status.cuda_graphs]):
        return ""
    whole = sum(each.replayed and not each.why_not for each in found)
    return f"{sum(each.recorded for each in found):,} recorded, {whole} of {len(found)} regions replay whole"


def region_details(statuses: Iterable[RegionStatus]) -> Document:
    titles = ("Region", "State", "Backend", "Compile", "Calls", "Eager calls", "Why")
    rows = [
        (
            s.path or "@root",
            s.state,
            s.backend,
            duration(s.compile_s),
            f"{s.calls:,}",
            f"{s.eager_calls:,}",
            s.reason,
        )
        for s in statuses
    ]
    return [Details(count(len(rows), "region"), [Table(titles, rows)])] if rows else []
