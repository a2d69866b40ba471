"""The function that Dynamo compiles: one for each variant and setting, shared by alike regions."""

import itertools
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any

from torch import fx

from compile_explorer.plans.settings import Settings
from compile_explorer.runtime import explain
from compile_explorer.runtime.backends import compiler_for, uses_cuda_graphs
from compile_explorer.runtime.calls import Call, Failure, current
from compile_explorer.runtime.graph import Graph, is_out_of_memory
from compile_explorer.runtime.status import GraphBreak
from compile_explorer.torch_private import frames
from compile_explorer.torch_private.shortcuts import Shortcut

_numbers = itertools.count(1)
_entries: weakref.WeakKeyDictionary[Any, dict[tuple[Any, ...], "Entry"]] = weakref.WeakKeyDictionary()


class _LimitReached(BaseException):
    """Stops a recompile from inside Dynamo's guard callback, which swallows any `Exception`."""


def _enter(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


class Entry:
    """Calls any `forward` from a frame of our own, which Dynamo traces even for stock layers.

    It refers to no module, so that its graphs keep no model alive.
    """

    def __init__(self, settings: Settings, backend: str, is_on_cuda: bool) -> None:
        self.cuda_graphs = uses_cuda_graphs(settings, backend)
        self.breaks: dict[GraphBreak, None] = {}
        self.shortcuts: dict[Graph, Shortcut] = {}
        self._is_functional = isinstance(settings.backend, str) and backend in ("inductor", "aot_eager")
        self._globals = {"__name__": __name__, "__builtins__": __builtins__}
        self._compiler = compiler_for(settings, backend)
        self._copies_outputs = self.cuda_graphs and is_on_cuda
        self._new_graphs: list[Graph] = []
        self._backend_error: Exception | None = None
        # Dynamo keeps graphs by code object, and the history of shapes by name.
        name = f"region_{next(_numbers)}"
        self._code = _enter.__code__.replace(co_name=name, co_qualname=name)
        # Dynamo never lets go of a backend, so it gets one that does not hold us.
        entry = weakref.proxy(self)
        self.run = frames.optimize(
            FunctionType(self._code, self._globals),
            lambda graph, inputs: entry._compile_graph(graph, inputs),
            fullgraph=settings.fullgraph,
            dynamic=settings.dynamic,
            on_frame=lambda frame: entry._on_frame(frame),
            on_guard_failure=_on_guard_failure,
        )
        weakref.finalize(self, frames.drop_compiled_code, self._code).atexit = False

    def _compile_graph(self, traced: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if not any(node.op.startswith("call") for node in traced.graph.nodes):
            return traced.forward  # An empty graph must not count as having run compiled.
        try:
            graph = Graph(traced, inputs, self._compiler, self._copies_outputs)
        except frames.RESTART_SIGNALS:
            raise
        except Exception as error:
            # Dynamo turns some errors of a backend into a silent skip.
            self._backend_error = error
            raise
        self._new_graphs.append(graph)
        return graph.run

    def _on_frame(self, frame: frames.Frame) -> None:
        call = current.call
        if call.failure:
            return
        if frame.code is self._code and call.history.is_split:
            frame.compile_only_callees()
        elif why := frames.why_dynamo_is_off():
            call.why_eager = why
        elif frames.in_dispatch_mode():
            call.why_eager = (
                "It was called under a dispatch mode such as FlopCounterMode, where nothing is traced."
            )
        else:
            start = time.perf_counter()
            with frames.compile_lock:
                self._compile_or_fall_back(frame, call)
            call.history.compile_s += time.perf_counter() - start

    def _compile_or_fall_back(self, frame: frames.Frame, call: Call) -> None:
        history = call.history
        call.guard = None
        try:
            self._compile(frame, call)
        except _LimitReached:
            assert call.guard
            call.failure = Failure(
                f"It compiled in {history.compiling_calls} calls, which is its recompile_limit, "
                f"and would compile again because {call.guard.cause} (guard: {call.guard.guard})"
            )
        except Exception as error:  # noqa: BLE001 - it becomes the region's reason
            if is_out_of_memory(cause := frames.root_cause(error)):
                raise cause from None
            reason = explain.describe_error(error, history.forward_code[-1])
            call.failure = Failure(f"Compiling failed with {reason}", error)
        finally:
            self._new_graphs.clear()
            self._backend_error = None

    def _compile(self, frame: frames.Frame, call: Call) -> None:
        history = call.history
        is_entry = frame.code is self._code
        if is_entry:
            call.start_compiling()
        has_code = frame.compile(
            is_entry=is_entry, split_for_ddp=history.is_root, checkpointed=history.is_checkpointed()
        )
        if self._backend_error:
            raise self._backend_error
        breaks = {explain.describe_break(found, history.forward_code[-1]): found for found in frame.breaks}
        for described, found in breaks.items():
            if found.is_exception:
                # Code compiled around a bad input's error would go on serving good inputs.
                call.failure = Failure(f"Tracing raised an error that eager does not raise, at {described}")
                return
        if has_code or breaks:
            call.start_compiling()
        if call.guard:
            history.recompiles.append(call.guard)
        self._note_breaks(breaks, call)
        for graph in self._new_graphs:
            graph.is_whole = not breaks and (is_entry or frame.code in history.forward_code)
            if is_entry and has_code and graph.is_whole and self._needs_no_dynamo(graph):
                self.shortcuts[graph] = frame.shortcut(self._globals, graph.run)
        if is_entry and (breaks or not has_code) and frames.is_library_code(history.forward_code[-1]):
            # Code that breaks at its first call matches every region. Those that do not break would be
            # compiled from their `forward` instead, which Dynamo does not do for stock layers.
            history.is_split = True
            frame.compile_only_callees()
        else:
            frame.keep()

    def _needs_no_dynamo(self, graph: Graph) -> bool:
        """Dynamo restores torch's modes after an error, and CUDA graphs tell steps apart by its count of calls."""
        return not self.cuda_graphs and (self._is_functional or not graph.may_change_modes)

    def _note_breaks(self, breaks: Iterable[GraphBreak], call: Call) -> None:
        """Each enclosing frame reports the same line again, with a vaguer cause."""
        for found in breaks:
            same_line = (
                known for known in self.breaks if (known.file, known.line) == (found.file, found.line)
            )
            first = next(same_line, found)
            self.breaks[first] = call.history.breaks[first] = None


def entry_for(owner: Any, variant: str, settings: Settings, backend: str, is_on_cuda: bool) -> Entry:
    """The same entry for as long as `owner` lives, so that going back to a setting compiles nothing."""
    # These settings leave the graph as it is, except that Thunder compiles its NVTX ranges in.
    ignored = {"recompile_limit": 1, "on_error": "fallback", "nvtx": settings.nvtx and backend == "thunder"}
    if isinstance(settings.backend, str):
        ignored["backend"] = backend
    key = (variant, settings.model_copy(update=ignored), is_on_cuda)
    entries = _entries.setdefault(owner, {})
    if key not in entries:
        entries[key] = Entry(settings, backend, is_on_cuda)
    return entries[key]


def forget_entries(owner: Any) -> None:
    _entries.pop(owner, None)


def _on_guard_failure(reason: str) -> None:
    call = current.call
    history = call.history
    # Dynamo reports one failure for each graph that it has, the most recently used first.
    call.guard = call.guard or explain.describe_guard(reason, history.argument_names)
    if history.compiling_calls >= history.recompile_limit:
        raise _LimitReached
