"""A region's status, from the records of its calls."""

from collections.abc import Iterable

from compile_explorer.runtime.calls import CallRecord, History
from compile_explorer.runtime.graph import Graph
from compile_explorer.runtime.status import INLINED, INLINED_NOTE, GraphBreak, RegionStatus, State


class Tally:
    def __init__(self, region: History, shared_breaks: Iterable[GraphBreak]) -> None:
        self.failure = ""
        """Why it has fallen back for good."""
        self.is_inlined = False
        self.last_graphs: list[Graph] | None = None
        self._region = region
        self._shared_breaks = shared_breaks
        self._eager_calls = 0
        self._ran_in_pieces = False
        self._why_eager = ""

    def add(self, call: CallRecord) -> None:
        """For a call that has returned, and that did more than run the last call's graphs again."""
        self.last_graphs = call.graphs
        self._region.graphs.update(dict.fromkeys(call.graphs))
        self._ran_in_pieces |= not all(graph.is_whole for graph in call.graphs)
        if not call.graphs:
            self._eager_calls += 1
            self._why_eager = call.why_eager

    def continue_from(self, earlier: "Tally") -> None:
        for name in ("graphs", "calls", "spent", "limit_reason", "compile_s", "breaks", "recompiles"):
            setattr(self._region, name, getattr(earlier._region, name))
        self.failure, self.last_graphs = earlier.failure, earlier.last_graphs
        self._eager_calls = earlier._eager_calls

    def status(self) -> RegionStatus:
        region, graphs = self._region, list(self._region.graphs)
        state, reason = self._state()
        newest = next(reversed(self.last_graphs or graphs), None)
        backend, notes = region.observers.choose_backend(region.settings, (newest or region).device)
        notes += (*region.notes, *(note for graph in graphs for note in graph.notes))
        notes += tuple(graph.file_note for graph in graphs if graph.file_note)
        if self.is_inlined and region.calls:
            notes += (INLINED_NOTE,)
        thunder = [graph.thunder for graph in graphs if graph.thunder]
        return RegionStatus(
            path=region.path,
            state=state,
            reason=reason,
            backend=newest.backend if newest else backend,
            notes=tuple(dict.fromkeys(notes)),
            calls=region.calls,
            eager_calls=self._eager_calls,
            compile_s=region.compile_s,
            graphs=tuple(graph.number for graph in graphs),
            graphs_from_file=tuple(graph.number for graph in graphs if graph.is_from_file),
            graphs_built=sum(map(self._has_built, graphs)),
            breaks=self._breaks()
            if state == "no_graph" or (state == "partial" and self._ran_in_pieces)
            else (),
            recompiles=tuple(region.recompiles),
            splits=tuple(line for graph in thunder for line in graph.splits()),
            executors=tuple(sorted({name for graph in thunder for name in graph.executors()})),
            cuda_graphs=region.cuda_graphs.status() if region.cuda_graphs else None,
        )

    def _state(self) -> tuple[State, str]:
        region = self._region
        share = f"{self._eager_calls:,} of its {region.calls:,} calls ran eager."
        if self.failure:
            return "fell_back", self.failure
        if region.limit_reason:
            return "fell_back", f"{region.limit_reason} The graphs that it has go on serving; {share}"
        if not region.calls:
            return "pending", INLINED if self.is_inlined else ""
        breaks = "\n".join(map(str, self._breaks()))
        why_eager = self._why_eager or breaks or "Dynamo found no tensor operation to capture."
        if not self.last_graphs:
            return "no_graph", why_eager
        eager = f"{share} {why_eager}" if self._eager_calls else ""
        if self._ran_in_pieces:
            pieces = breaks or "Dynamo skipped its forward, and compiled functions that it calls."
            return "partial", f"{pieces}\n{eager}".strip()
        if self._eager_calls > region.calls / 2:
            return "partial", eager
        causes = dict.fromkeys(recompile.cause for recompile in region.recompiles)
        recompiled = f"It needed another graph because {'; '.join(causes)}." if causes else ""
        has_built = any(map(self._has_built, list(region.graphs)))
        return "compiled" if has_built else "reused", f"{recompiled} {eager}".strip()

    def _breaks(self) -> tuple[GraphBreak, ...]:
        return tuple(self._region.breaks.values() or self._shared_breaks)

    def _has_built(self, graph: Graph) -> bool:
        return graph.builder() is self._region.identity()
