"""The status of what the program compiles by itself, with `torch.compile` or `Module.compile`."""

import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from compile_explorer.errors import BackendError
from compile_explorer.monitoring.guard import never_raising
from compile_explorer.runtime.compiling import explain
from compile_explorer.runtime.graph import Graph
from compile_explorer.runtime.ledger import (
    Compiled,
    FellBack,
    Ledger,
    Noted,
    Ran,
    ReachedLimit,
    by_line,
    status_of,
)
from compile_explorer.runtime.status import GraphBreak, RegionStatus, State
from compile_explorer.torch_private import support
from compile_explorer.torch_private.enclosing import never_compile
from compile_explorer.torch_private.patching import SharedPatches

if TYPE_CHECKING:
    from compile_explorer.torch_private.watching.dynamo_compiles import Attempt

OnCompile = Callable[[str, str, float], None]
"""Takes the path, the cause and the seconds."""

FIRST_CALL = "its first call"
_UNKNOWN = torch.device("meta")
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+)_at_\d+")


class _Thread(threading.local):
    target: "Target | None" = None
    ran: "list[Attempt]"


class _Wrapped:
    """The modules, or methods of one, that have been handed to `torch.compile`."""

    def __init__(self) -> None:
        self.modules = 0
        self.uncalled: dict[weakref.ref[nn.Module], str] = {}
        """The class names of those whose compiled form has not been called."""

    def add(self, module: nn.Module) -> Callable[[], None]:
        self.modules += 1
        for part in module.modules():  # An outer compile traces through an inner one, without calling it.
            self.uncalled.pop(weakref.ref(part), None)
        self.uncalled[key := weakref.ref(module)] = type(module).__name__

        def on_call() -> None:
            self.uncalled.pop(key, None)

        return on_call


wrapped = _Wrapped()
_thread = _Thread()
_graphs: "weakref.WeakKeyDictionary[Attempt, Graph]" = weakref.WeakKeyDictionary()
_breaks: "weakref.WeakKeyDictionary[Attempt, tuple[GraphBreak, ...]]" = weakref.WeakKeyDictionary()
"""For alike layers, which run the first one's graphs and never meet its breaks."""


class Target:
    """A module or a function that the program has compiled. For a module, it is told of each call."""

    def __init__(self, path: str, on_compile: OnCompile, may_have_older_graphs: bool = False) -> None:
        self.path, self._on_compile = path, on_compile
        self._may_have_older_graphs = may_have_older_graphs
        self._ledger = Ledger()
        self._ledger.add(Noted("The program compiled it, not a plan."))
        self._attempts: dict[Attempt, None] = {}
        """Those whose graphs it has run."""

    def enter(self, module: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if _thread.target is not None:
            return False
        _thread.target, _thread.ran = self, []
        return True

    def leave(self, entered: bool, output: Any) -> None:
        if entered:
            _thread.target = None
            self.count_call(_thread.ran)

    def count_call(self, ran: "list[Attempt]") -> None:
        ledger = self._ledger
        self._attempts.update(dict.fromkeys(ran))
        if ran:
            graphs = tuple(dict.fromkeys(_graphs[attempt] for attempt in ran if attempt in _graphs))
            ledger.count(Ran(graphs, how="in_pieces" if len(graphs) > 1 else "alone"))
        elif self._may_have_older_graphs:
            ledger.count(Ran(how="unseen"))
        else:
            # Alike layers share their code, and with it one limit. Only the first to reach it is told.
            if _limits and not (ledger.limit or ledger.all(GraphBreak)):
                ledger.add(replace(_limits[-1], reason=f"For this or for other code, {_limits[-1].reason}"))
            ledger.count(Ran(why_eager="" if ledger.all(GraphBreak) else "Dynamo built no graph for it."))

    def add(self, attempt: "Attempt") -> None:
        # Alike layers share their code, and another's graphs may not fit for quite other reasons.
        own = tuple(f"{each.name}: " for each in self._attempts)
        failed = min(attempt.guards, key=lambda reason: not reason.startswith(own), default=None)
        guard, ledger = explain.describe_guard(failed, ()) if failed else None, self._ledger
        if guard and attempt.hit_limit:
            reason = f"Dynamo reached its recompile_limit, and would compile again because {guard.cause}."
            _limits[:] = [ReachedLimit(reason, guard)]
            ledger.add(_limits[-1])
            return
        ledger.add(*(explain.describe_break(found, attempt.code) for found in attempt.breaks))
        if attempt.error and not attempt.breaks:
            failure = explain.failure(attempt.error, "compile_error", "Compiling failed with", attempt.code)
            ledger.add(FellBack(failure.cause, failure.reason))
        if attempt.has_graph:
            _breaks[attempt] = breaks = by_line(ledger.all(GraphBreak))
            _graphs[attempt] = Graph(weakref.ref(self), attempt.backend, _UNKNOWN, "", is_whole=not breaks)
        ledger.add(Compiled(attempt.seconds), *filter(None, [guard]))
        if attempt.has_graph or attempt.breaks or attempt.error:
            self._on_compile(self.path, guard.cause if guard else FIRST_CALL, attempt.seconds)

    def status(self) -> RegionStatus:
        shared = [found for attempt in list(self._attempts) for found in _breaks.get(attempt, ())]
        status = status_of(self.path, self._ledger, self, shared)
        if status.breaks or not (breaks := by_line(self._ledger.all(GraphBreak))):
            return status
        if status.state == "fell_back":
            return replace(status, breaks=breaks)
        # Only a graph's run tells of a function's call, so one that a break leaves eager is not counted.
        state: State = "partial" if status.graphs else "no_graph"
        return replace(status, state=state, reason="\n".join(map(str, breaks)), breaks=breaks)


never_compile(Target.enter)
never_compile(Target.leave)

_limits: list[ReachedLimit] = []
_listeners: list[OnCompile] = []
_functions: dict[str, Target] = {}
_owners: "weakref.WeakKeyDictionary[Attempt, Target]" = weakref.WeakKeyDictionary()


@contextmanager
def watching(on_compile: OnCompile) -> Iterator[None]:
    """`on_compile` is told what is compiled outside every `Target`."""
    support.require_frame_hook()
    if problem := support.why_unusable("watching.dynamo_compiles"):
        raise BackendError(
            f"The program's own compiles cannot be followed on this torch ({problem}). "
            f"That works on torch {support.TESTED_TORCH}."
        )
    with _patches.held():
        _listeners.append(on_compile)
        try:
            yield
        finally:
            _listeners.remove(on_compile)


@contextmanager
def _listening_to_dynamo() -> Iterator[None]:
    from compile_explorer.torch_private.watching import dynamo_compiles

    try:
        with dynamo_compiles.watching(wrapped.add, _on_attempt, _on_run):
            yield
    finally:
        _functions.clear()
        _limits.clear()
        wrapped.uncalled.clear()


_patches = SharedPatches(lambda: [_listening_to_dynamo()])


def module_target(module: nn.Module, path: str, on_compile: OnCompile) -> Target:
    from compile_explorer.torch_private.watching.dynamo_compiles import has_unwatched_graphs

    return Target(path, on_compile, has_unwatched_graphs(module))


def function_statuses() -> dict[str, RegionStatus]:
    """Of compiled code outside the modules that are watched, such as a training step or a loss."""
    statuses = {name: target.status() for name, target in list(_functions.items())}
    return {name: status for name, status in statuses.items() if status.state != "pending"}


def uncalled_compiles() -> list[str]:
    """The classes of the modules whose compile had no effect. A compiled function may have traced through any."""
    has_traced_through = any(status.graphs for status in function_statuses().values())
    return [] if has_traced_through else list(dict.fromkeys(wrapped.uncalled.values()))


@never_raising
def _on_attempt(attempt: "Attempt") -> None:
    if (target := _thread.target) is None:
        code = attempt.entry or attempt.code
        function = resumed[1] if (resumed := _RESUMED.match(code.co_name)) else code.co_name
        name = f"{function}() in {Path(code.co_filename).name}"
        if name not in _functions:
            _functions[name] = Target(name, _tell_listeners)
        target = _owners[attempt] = _functions[name]
    target.add(attempt)


def _on_run(attempt: "Attempt") -> None:
    if _thread.target is not None:
        _thread.ran.append(attempt)
    elif target := _owners.get(attempt):
        target.count_call([attempt])


def _tell_listeners(path: str, cause: str, seconds: float) -> None:
    for listener in list(_listeners):
        listener(path, cause, seconds)
