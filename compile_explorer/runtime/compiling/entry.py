"""The function that Dynamo compiles: one for each variant and setting, shared by alike regions."""

import itertools
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from torch import fx

from compile_explorer.plans.settings import Settings
from compile_explorer.runtime.backends import GUARD_FILTER, STOCK_BACKENDS
from compile_explorer.runtime.calls import AppliedRegion, Failure, RegionCall
from compile_explorer.runtime.compiling import explain
from compile_explorer.runtime.compiling.admission import may_compile
from compile_explorer.runtime.compiling.compiled_graph import CompiledGraph
from compile_explorer.runtime.compiling.dynamic_dimensions import with_dimensions_marked
from compile_explorer.runtime.compiling.inlined_methods import inlined_methods
from compile_explorer.runtime.compiling.optimised_compile import Outcome, compile_frame
from compile_explorer.runtime.compiling.recomputation import Replay, unrepeatable
from compile_explorer.runtime.compiling.remedy_trials import BrokenFrames, Line, Trial
from compile_explorer.runtime.compiling.versions import Version, Versions
from compile_explorer.runtime.graph import Graph, is_out_of_memory
from compile_explorer.runtime.ledger import Compiled, by_line
from compile_explorer.runtime.status import GraphBreak
from compile_explorer.torch_private import current as current_module
from compile_explorer.torch_private import support
from compile_explorer.torch_private.compilers import make_tracing_safe_for_threads
from compile_explorer.torch_private.current import current
from compile_explorer.torch_private.dynamo import frames, patched_functions
from compile_explorer.torch_private.dynamo.compiled_code import CompiledCode
from compile_explorer.torch_private.modules import hooked_parts

_numbers = itertools.count(1)
_entries: weakref.WeakKeyDictionary[Any, dict[tuple[Any, ...], "Entry"]] = weakref.WeakKeyDictionary()
_MOST_LOOKUPS = 8
_MOST_REPAIRS = 32
"""Each leaves a dead entry in Dynamo's cache."""


class LookAgain(BaseException):
    """Raised by `Entry.run` before anything has run: Dynamo missed a graph that fits, so call it again."""


class GuardsChanged(BaseException):
    """Out of `Entry.run`, before anything has run: a recomputation no longer fits its forward's one graph."""


def _enter(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


class Entry:
    """Calls any `forward` from a frame of our own, which Dynamo traces even for stock layers.

    It refers to no module, so that its graphs keep no model alive.
    """

    def __init__(self, settings: Settings, is_repeated: bool) -> None:
        make_tracing_safe_for_threads()
        self.breaks: tuple[GraphBreak, ...] = ()
        self.trials: dict[Line, Trial] = {}
        self.versions = Versions()
        self.shortcuts: dict[Graph, Any] = {}
        self.replays: dict[Graph, Replay] = {}
        self._is_repeated = is_repeated
        self._globals = {"__name__": __name__, "__builtins__": __builtins__}
        self._given_up: set[CodeType] = set()
        self._new_graphs: list[CompiledGraph] = []
        self._traced_code: set[CodeType] = set()
        self._backend_error: Exception | None = None
        # Dynamo keeps graphs by code object, and the history of shapes by name.
        name = f"region_{next(_numbers)}"
        self._code = _enter.__code__.replace(co_name=name, co_qualname=name)
        guard_filter = (settings.options or {}).get(GUARD_FILTER)
        # Dynamo never lets go of a backend, so it gets one that does not hold us.
        entry = weakref.proxy(self)
        self.run, self.run_despite_stance = frames.optimize(
            FunctionType(self._code, self._globals),
            lambda graph, inputs: entry._compile_graph(graph, inputs),
            fullgraph=settings.fullgraph,
            dynamic=settings.torch_dynamic,
            settings=settings.dynamo or {},
            guard_filter=guard_filter and partial(_keeping_cache_guards, guard_filter),
            on_frame=lambda frame: entry._on_frame(frame),
            # Another backend may record CUDA graphs that we know nothing of.
            is_a_step=settings.backend not in STOCK_BACKENDS,
        )
        weakref.finalize(self, frames.drop_compiled_code, self._code).atexit = False

    def _compile_graph(self, traced: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if not any(node.op.startswith("call") for node in traced.graph.nodes):
            return traced.forward  # An empty graph must not count as having run compiled.
        try:
            with patched_functions.applied_once(traced):
                graph = self._new_graph(traced, inputs, current.call.region)
        except frames.RESTART_SIGNALS:
            raise
        except Exception as error:
            # Dynamo turns some errors of a backend into a silent skip.
            self._backend_error = error
            raise
        self._new_graphs.append(graph)
        self._traced_code |= graph.traced_code
        return graph.run

    def _new_graph(
        self, traced: fx.GraphModule, inputs: Sequence[Any], region: AppliedRegion
    ) -> CompiledGraph:
        return CompiledGraph(traced, inputs, region)

    def _trace(self, frame: frames.Frame, region: AppliedRegion) -> Outcome:
        is_entry = frame.code is self._code
        return compile_frame(
            frame, region, is_entry=is_entry, is_repeated=self._is_repeated, before_each_try=self._start_anew
        )

    def _on_frame(self, frame: frames.Frame) -> None:
        call = current.call
        if frame.code is self._code and call.graph_to_repeat in self.replays:
            raise GuardsChanged
        if (frame.code is self._code and call.region.is_split) or frame.code in self._given_up:
            frame.compile_only_callees()
        elif why := frames.why_dynamo_is_off():
            call.why_eager = why
        # Asked before the lock too, so that an eager call does not wait for another thread's compile.
        elif not call.is_cut_short and self._should_compile(frame, call):
            with frames.compile_lock:
                if self._should_compile(frame, call):
                    self._compile_or_fall_back(frame, call)

    def _should_compile(self, frame: frames.Frame, call: RegionCall) -> bool:
        """Whether no version fits the frame, and `may_compile` allows another."""
        if not (version := self.versions.overlooked(frame)):
            return may_compile(frame, call, self.versions)
        if frame.code is self._code and not version.is_new and call.lookups < _MOST_LOOKUPS:
            raise LookAgain
        version.times_overlooked += 1
        if call.forward or version.is_new or version.times_overlooked <= _MOST_REPAIRS:
            frame.run(version.code)
        else:
            call.why_eager = "Dynamo missed its graph, because another thread was using the same code."
        return False

    def _compile_or_fall_back(self, frame: frames.Frame, call: RegionCall) -> None:
        region, start = call.region, time.perf_counter()
        try:
            self._compile(frame, call)
        except Exception as error:  # noqa: BLE001 - it becomes the region's reason
            if is_out_of_memory(cause := frames.root_cause(error)):
                raise cause from None
            call.failure = explain.failure(
                error, "compile_error", "Compiling failed with", region.forward_code[-1]
            )
        finally:
            self._start_anew()
            call.report(Compiled(time.perf_counter() - start))
        if call.failure and call.forward:
            raise unrepeatable(region.name, call.failure.reason) from call.failure.error

    def _start_anew(self) -> None:
        self._new_graphs.clear()
        self._traced_code.clear()
        self._backend_error = None

    def _compile(self, frame: frames.Frame, call: RegionCall) -> None:
        region, is_entry = call.region, frame.code is self._code
        if is_entry:
            call.start_compiling()
        guard = self.versions.why_none_fits(frame, call)
        with with_dimensions_marked(call, frame.locals):
            outcome = self._trace(frame, region)
        if self._backend_error:
            raise self._backend_error
        breaks = {explain.describe_break(found, region.forward_code[-1]): found for found in frame.breaks}
        for described, found in breaks.items():
            if found.is_exception:
                # Code compiled around a bad input's error would go on serving good inputs.
                call.failure = Failure(
                    "tracing_error", f"Tracing raised an error that eager does not raise, at {described}"
                )
                return
        if (
            call.forward
            and self._new_graphs
            and not self._new_graphs[0].graph.saves_like(call.graph_to_repeat)
        ):
            change = guard.cause if guard else "it runs other code"
            call.failure = Failure("compile_error", f"It has changed since: {change}.")
            return
        if outcome.code or breaks:
            call.start_compiling()
        if guard:
            call.report(guard)
        noted = self._note_breaks(list(breaks), call)
        if noted:
            region.context.broken_frames.setdefault(self, BrokenFrames(region, self.trials)).keep(
                frame, noted
            )
        for built in self._new_graphs:
            built.graph.breaks = noted
            built.graph.is_whole = not breaks and (is_entry or frame.code in region.forward_code)
            built.graph.notes += outcome.notes
        if is_entry and (breaks or not outcome.code) and frames.is_library_code(region.forward_code[-1]):
            # Code that breaks at its first call matches every region. Those that do not break would be
            # compiled from their `forward` instead, which Dynamo does not do for stock layers.
            region.is_split = True
            frame.compile_only_callees()
        elif outcome.code:
            first = self._new_graphs[0].graph if self._new_graphs else None
            methods = inlined_methods(region.identity(), frame.locals, self._traced_code)
            version = Version(outcome.code, first, frame, methods, outcome.bind)
            if is_entry and any(found.is_in_hook or it.kind == "hook" for it, found in breaks.items()):
                version.hooked = hooked_parts(region.identity())
            self.versions.add(version, call)
            if is_entry and len(self._new_graphs) == 1:
                self._offer_shortcut(self._new_graphs[0], outcome.code, region)
                if first and first.is_whole:
                    self.replays[first] = Replay(self._new_graphs[0], outcome.code, outcome.bind)
            frame.keep()
        elif self.versions.of(frame.code):
            # Dynamo would skip this code from now on, and with it the graphs that it has for other inputs.
            self._given_up.add(frame.code)
            frame.compile_only_callees()
        else:
            frame.keep()

    def _offer_shortcut(self, built: CompiledGraph, code: CompiledCode, region: AppliedRegion) -> None:
        if not built.graph.is_whole or built.enters_modes:  # Dynamo restores torch's modes after an error.
            return
        if region.context.why_off("shortcut") is None:
            try:
                shortcut = support.load("shortcut").Shortcut(self._code, code, self._globals, built.run)
            except Exception as error:  # noqa: BLE001 - it becomes a note
                built.graph.notes += (support.stepped_aside("shortcut", error),)
            else:
                self.shortcuts[built.graph] = shortcut

    def _note_breaks(self, breaks: Sequence[GraphBreak], call: RegionCall) -> tuple[GraphBreak, ...]:
        """Alike regions name a line by its first report, whichever of them that came from."""
        self.breaks, lines = by_line([*self.breaks, *breaks]), {found.place for found in breaks}
        noted = tuple(known for known in self.breaks if known.place in lines)
        call.events += noted
        return noted


def entry_for(
    owner: Any, variant: str, region: AppliedRegion, is_repeated: bool, kind: type[Entry] = Entry
) -> Entry:
    """The same entry for as long as `owner` lives, so that going back to a setting compiles nothing."""
    settings = region.settings
    backend, _ = region.context.choose_backend(settings, region.device)
    # These settings leave the graph as it is, except that Thunder compiles its NVTX ranges in.
    ignored = {"recompile_limit": 1, "on_error": "fallback", "nvtx": settings.nvtx and backend == "thunder"}
    if isinstance(settings.backend, str):
        ignored["backend"] = backend
    key = (variant, settings.model_copy(update=ignored), is_repeated, region.context.switched_off)
    entries = _entries.setdefault(owner, {})
    if key not in entries:
        entries[key] = kind(settings, is_repeated)
    return entries[key]


def forget_entries(owner: Any) -> None:
    _entries.pop(owner, None)


def _keeping_cache_guards(guard_filter: Callable[..., Any], guards: Sequence[Any]) -> list[bool]:
    """The cache view makes a cache's items look like globals, which a filter may take for constants."""
    ours = current_module.__name__.replace(".", "_dot_")
    return [keep or ours in guard.name for keep, guard in zip(guard_filter(guards), guards, strict=True)]
