"""The one record of what a region did. Its status is a function of this record."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from compile_explorer.present.wording import count
from compile_explorer.runtime.cuda_graphs import Usage
from compile_explorer.runtime.graph import Graph
from compile_explorer.runtime.status import Cause, GraphBreak, Recompile, RegionStatus, State

INLINED = "An enclosing compiled call traced it into its own graph, so these settings did not apply."
_UNSEEN = "It was compiled before the monitor opened, so its graphs cannot be seen to run."


class Ran(NamedTuple):
    """A call has returned. It is a tuple, so that counting one runs no Python and needs no lock."""

    graphs: tuple[Graph, ...] = ()
    why_eager: str = ""
    how: Literal["alone", "in_pieces", "linked", "unseen"] = "alone"
    """`"unseen"`: it may have run a graph that was built before anyone watched."""

    @property
    def is_eager(self) -> bool:
        return not self.graphs and self.how == "alone"


@dataclass(frozen=True)
class Compiled:
    seconds: float


@dataclass(frozen=True)
class FellBack:
    cause: Cause
    reason: str
    captured: Any = field(default=None, compare=False)
    """The `CapturedCall` of the graph that failed, if one did."""


@dataclass(frozen=True)
class TriedAgain:
    """The cause of the fallback is gone, so the region may compile again."""


@dataclass(frozen=True)
class ReachedLimit:
    reason: str
    guard: Recompile | None = None


@dataclass(frozen=True)
class Inlined:
    """An enclosing `torch.compile` has taken it into its own graph."""


@dataclass(frozen=True)
class Noted:
    text: str


Event = Compiled | Recompile | GraphBreak | FellBack | TriedAgain | ReachedLimit | Inlined | Noted
E = TypeVar("E", bound=Event)


class Ledger:
    """Calls are counted by their outcome, so it grows only when something compiles."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.calls: dict[Ran, int] = defaultdict(int)
        self.last = self.last_eager = Ran()
        self.split_calls_s = self.in_pieces_s = 0.0
        """The time of the calls that ran in pieces without compiling, and the part of it inside graphs."""
        self.cuda_graphs: Usage | None = None
        # Also in `events`, but every call reads these two.
        self.fallback: FellBack | None = None
        self.limit: ReachedLimit | None = None

    def add(self, *events: Event) -> None:
        for event in events:
            if isinstance(event, Noted | Inlined) and event in self.events:
                continue
            self.events.append(event)
            if isinstance(event, FellBack | TriedAgain):
                self.fallback = event if isinstance(event, FellBack) else None
            elif isinstance(event, ReachedLimit):
                self.limit = event

    def count(self, ran: Ran) -> None:
        self.calls[ran] += 1
        self.last = ran
        if not ran.graphs:
            self.last_eager = ran

    def all(self, kind: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def graphs(self) -> list[Graph]:
        """The graphs that the region has run."""
        return list(dict.fromkeys(graph for ran in list(self.calls) for graph in ran.graphs))


def status_of(
    path: str, ledger: Ledger, target: object, shared_breaks: Iterable[GraphBreak] = ()
) -> RegionStatus:
    """`target` is the module or function. `shared_breaks` are those of code that an alike region compiled."""
    calls, graphs = Counter(dict(ledger.calls)), ledger.graphs
    met = {found.place for graph in graphs for found in graph.breaks}
    own, shared = ledger.all(GraphBreak), list(shared_breaks)
    # A break before a frame's first operation leaves no graph, which would tell who else meets it.
    breaks = by_line([*own, *(found for found in shared if not own or found.place in met)])
    built = sum(graph.builder() is target for graph in graphs)
    state, cause, reason = _state(ledger, calls, breaks, has_built=built > 0)
    notes = [note.text for note in ledger.all(Noted)]
    notes += [note for graph in graphs for note in graph.notes]
    notes += [graph.file_note for graph in graphs if graph.file_note]
    notes += [f"In other calls: {INLINED}"] if calls and ledger.all(Inlined) else []
    thunder = [graph.thunder for graph in graphs if graph.thunder]
    newest, is_timed = newest_graph(ledger), state == "partial" and ledger.split_calls_s > 0
    return RegionStatus(
        path=path,
        state=state,
        reason=reason,
        cause=cause,
        backend=newest.backend if newest else "",
        notes=tuple(dict.fromkeys(notes)),
        calls=calls.total(),
        eager_calls=_eager_calls(calls),
        compile_s=sum((event.seconds for event in ledger.all(Compiled)), 0.0),
        graphs=tuple(graph.number for graph in graphs),
        graphs_from_file=tuple(graph.number for graph in graphs if graph.is_from_file),
        graphs_built=built,
        breaks=breaks if state == "no_graph" or (state == "partial" and _ran_in_pieces(calls)) else (),
        eager_share=1 - ledger.in_pieces_s / ledger.split_calls_s if is_timed else None,
        recompiles=tuple(ledger.all(Recompile)),
        refused=ledger.limit.guard if ledger.limit else None,
        splits=tuple(line for graph in thunder for line in graph.splits()),
        executors=tuple(sorted({name for graph in thunder for name in graph.executors()})),
        cuda_graphs=ledger.cuda_graphs.status() if ledger.cuda_graphs else None,
    )


def newest_graph(ledger: Ledger) -> Graph | None:
    return next(reversed(ledger.last.graphs or ledger.graphs), None)


def by_line(breaks: Iterable[GraphBreak]) -> tuple[GraphBreak, ...]:
    lines: dict[tuple[str, int], GraphBreak] = {}
    for found in list(breaks):
        lines[found.place] = lines.get(found.place, found).merged(found)
    return tuple(lines.values())


def _state(
    ledger: Ledger, calls: Counter[Ran], found: Sequence[GraphBreak], has_built: bool
) -> tuple[State, Cause | None, str]:
    """The region's state, its cause, and the sentence that becomes `RegionStatus.reason`."""
    eager_calls, breaks = _eager_calls(calls), "\n".join(map(str, found))
    share = f"{eager_calls:,} of its {calls.total():,} calls ran eager."
    if ledger.fallback:
        return "fell_back", ledger.fallback.cause, ledger.fallback.reason
    if ledger.limit:
        serving = f"{ledger.limit.reason} The graphs that it has go on serving; {share}"
        return "fell_back", "recompile_limit", serving
    if not calls:
        return ("pending", "enclosing_compile", INLINED) if ledger.all(Inlined) else ("pending", None, "")
    if all(ran.how == "unseen" for ran in calls):
        return "pending", None, _UNSEEN
    known = ledger.last_eager.why_eager or breaks
    why_eager = known or "Dynamo found no tensor operation to capture."
    if not ledger.last.graphs and ledger.last.how != "unseen":
        return "no_graph", None if known else "no_operations", why_eager
    eager = f"{share} {why_eager}" if eager_calls else ""
    if _ran_in_pieces(calls):
        pieces = f"{breaks}\nThat leaves {extent(found)} eager."
        pieces = pieces if found else "Dynamo skipped its forward, and compiled functions that it calls."
        return "partial", None, f"{pieces}\n{eager}".strip()
    if eager_calls > calls.total() / 2:
        return "partial", None, eager
    causes = dict.fromkeys(recompile.cause for recompile in ledger.all(Recompile))
    recompiled = f"It needed another graph because {'; '.join(causes)}." if causes else ""
    return "compiled" if has_built else "reused", None, f"{recompiled} {eager}".strip()


def extent(breaks: Sequence[GraphBreak]) -> str:
    """Which of a region's code runs eager. Dynamo also skips, with no word, a rest in which it sees no tensor."""
    skipped = dict.fromkeys(name for found in breaks for name in found.skipped)
    lines = sum(found.function not in skipped for found in breaks)
    parts = [f"at least {count(lines, 'line')}"] * bool(lines)
    return " and ".join([*parts, *(f"all of {name}" for name in skipped)])


def _eager_calls(calls: Counter[Ran]) -> int:
    return sum(times for ran, times in calls.items() if ran.is_eager)


def _ran_in_pieces(calls: Counter[Ran]) -> bool:
    """DDP cuts a whole graph into several, so their number does not tell."""
    alone = (graph for ran in calls if ran.how == "alone" for graph in ran.graphs)
    return any(ran.how == "in_pieces" for ran in calls) or not all(graph.is_whole for graph in alone)
