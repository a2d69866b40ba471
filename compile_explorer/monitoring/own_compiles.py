"""The status of what the program compiles by itself, with `torch.compile` or `Module.compile`."""

import itertools
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from compile_explorer.errors import BackendError
from compile_explorer.monitoring.guard import never_raising
from compile_explorer.runtime.compiling import explain
from compile_explorer.runtime.status import GraphBreak, Recompile, RegionStatus, State
from compile_explorer.torch_private import support
from compile_explorer.torch_private.enclosing import never_compile

if TYPE_CHECKING:
    from compile_explorer.torch_private.watching.dynamo_compiles import Attempt

OnCompile = Callable[[str, str, float], None]
"""Takes the path, the cause and the seconds."""

FIRST_CALL = "its first call"
_UNSEEN = "It was compiled before the monitor opened, so its graphs cannot be seen to run."
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+)_at_\d+")


class _Thread(threading.local):
    target: "Target | None" = None
    ran: "list[Attempt]"


class _Wrapped:
    modules = 0
    """How many modules, or methods of one, have been handed to `torch.compile`."""

    def count(self) -> None:
        self.modules += 1


wrapped = _Wrapped()
_thread = _Thread()
_numbers: "weakref.WeakKeyDictionary[Attempt, int]" = weakref.WeakKeyDictionary()
_next_number = itertools.count(10**6)  # Apart from those of plans' graphs.


class Target:
    """A module or a function that the program has compiled. For a module, it listens at a gate."""

    def __init__(self, path: str, on_compile: OnCompile, may_have_older_graphs: bool = False) -> None:
        self.path, self._on_compile = path, on_compile
        self._may_have_older_graphs = may_have_older_graphs
        self._calls = self._eager_calls = 0
        self._compile_s = 0.0
        self._ran: dict[Attempt, None] = {}
        self._built: list[Attempt] = []
        self._breaks: dict[tuple[str, int], GraphBreak] = {}
        self._recompiles: list[Recompile] = []
        self._failure = ""
        self._ran_in_pieces = False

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
        self._calls += 1
        self._eager_calls += not ran
        self._ran_in_pieces |= len(ran) > 1
        self._ran.update(dict.fromkeys(ran))

    def add(self, attempt: "Attempt") -> None:
        # Alike layers share their code, and another's graphs may not fit for quite other reasons.
        own = tuple(f"{each.name}: " for each in self._ran)
        failed = min(attempt.guards, key=lambda reason: not reason.startswith(own), default=None)
        guard = explain.describe_guard(failed, ()) if failed else None
        if guard and attempt.hit_limit:
            self._failure = (
                f"Dynamo reached its recompile_limit, and would compile again because {guard.cause}."
            )
            _limits[:] = [self._failure]
            return
        for found in attempt.breaks:
            described = explain.describe_break(found, attempt.code)
            place = described.file, described.line
            self._breaks[place] = explain.merged(self._breaks.get(place, described), described)
        if attempt.error and not attempt.breaks:
            self._failure = f"Compiling failed with {explain.describe_error(attempt.error, attempt.code)}"
        if attempt.has_graph:
            self._built.append(attempt)
            _numbers[attempt] = next(_next_number)
        if guard:
            self._recompiles.append(guard)
        self._compile_s += attempt.seconds
        if attempt.has_graph or attempt.breaks or attempt.error:
            self._on_compile(self.path, guard.cause if guard else FIRST_CALL, attempt.seconds)

    def status(self) -> RegionStatus:
        state, reason = self._state()
        graphs = list(self._ran or self._built)
        return RegionStatus(
            self.path,
            state,
            reason,
            backend=graphs[-1].backend if graphs else "",
            notes=("The program compiled it, not a plan.",),
            calls=self._calls,
            eager_calls=0 if self._may_have_older_graphs else self._eager_calls,
            compile_s=self._compile_s,
            graphs=tuple(_numbers.get(attempt, 0) for attempt in graphs),
            graphs_built=len(self._built),
            breaks=tuple(self._breaks.values()),
            recompiles=tuple(self._recompiles),
        )

    def _state(self) -> tuple[State, str]:
        share = f"{self._eager_calls:,} of its {self._calls:,} calls ran eager."
        if self._failure:
            return "fell_back", self._failure
        breaks = "\n".join(map(str, self._breaks.values()))
        if not self._calls:
            return "no_graph" if breaks else "pending", breaks
        if self._eager_calls and self._may_have_older_graphs:
            if not self._ran:
                return "pending", _UNSEEN
        elif self._eager_calls and _limits and not breaks:
            # Alike layers share their code, and with it one limit. Only the first to reach it is told.
            return "fell_back", f"{share} For this or for other code, {_limits[-1]}"
        elif not self._ran:
            return "no_graph", breaks or "Dynamo built no graph for it."
        elif self._eager_calls:
            return "partial", f"{breaks}\n{share}".strip()
        if self._ran_in_pieces or breaks:
            return "partial", breaks or "It runs several graphs, with Python between them."
        return "compiled" if self._built else "reused", ""


never_compile(Target.enter)
never_compile(Target.leave)

_limits: list[str] = []
_listeners: list[OnCompile] = []
_patches = ExitStack()
_functions: dict[str, Target] = {}
_owners: "weakref.WeakKeyDictionary[Attempt, Target]" = weakref.WeakKeyDictionary()


@contextmanager
def watching(on_compile: OnCompile) -> Iterator[None]:
    """`on_compile` hears of what is compiled outside every `Target`."""
    support.require_frame_hook()
    if problem := support.why_unusable("watching.dynamo_compiles"):
        raise BackendError(
            f"The program's own compiles cannot be followed on this torch ({problem}). "
            f"That works on torch {support.TESTED_TORCH}."
        )
    from compile_explorer.torch_private.watching import dynamo_compiles

    if not _listeners:
        _patches.enter_context(dynamo_compiles.watching(wrapped.count, _on_attempt, _on_run))
        _patches.callback(_functions.clear)
        _patches.callback(_limits.clear)
    _listeners.append(on_compile)
    try:
        yield
    finally:
        _listeners.remove(on_compile)
        if not _listeners:
            _patches.close()


def module_target(module: nn.Module, path: str, on_compile: OnCompile) -> Target:
    from compile_explorer.torch_private.watching.dynamo_compiles import has_unwatched_graphs

    return Target(path, on_compile, has_unwatched_graphs(module))


def function_statuses() -> dict[str, RegionStatus]:
    """Of compiled code outside the modules that are watched, such as a training step or a loss."""
    statuses = {name: target.status() for name, target in list(_functions.items())}
    return {name: status for name, status in statuses.items() if status.state != "pending"}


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
    for listener in _listeners:
        listener(path, cause, seconds)
