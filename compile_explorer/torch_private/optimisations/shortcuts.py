"""Running a frame's compiled code without going through Dynamo's frame evaluation. No guard is skipped.

This can go when `python -m benchmarks.wrapper_overhead` no longer shows a gain from it.
"""

from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list as cache_entries

from compile_explorer.torch_private.dynamo.compiled_code import CompiledCode


class Shortcut:
    """For a function of `(forward, args, kwargs)` whose compiled code has no graph break."""

    def __init__(
        self,
        frame_code: CodeType,
        compiled: CompiledCode,
        frame_globals: dict[str, Any],
        graph: Callable[..., Any],
    ) -> None:
        # Dynamo wraps the graph to switch frame evaluation off, and here that is off already.
        unwrapped = {
            name: graph for name, value in frame_globals.items() if _is_disabling_wrapper(value, graph)
        }
        self.run = FunctionType(compiled.guarded.code, frame_globals | unwrapped)
        self._frame_code = frame_code
        self._guards = compiled.guards
        self._check = self._guards.root.check

    def holds(self, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return self._is_on_offer() and self._check({"forward": forward, "args": args, "kwargs": kwargs})

    def _is_on_offer(self) -> bool:
        """Dynamo drops an entry on a reset, and when an object that a guard knows by its address dies."""
        if getattr(self._guards, "cache_entry", None) is not None:
            return True  # Quicker than listing the entries, but torch 2.16 has no such link.
        return any(entry.guard_manager is self._guards for entry in cache_entries(self._frame_code))


def check() -> None:
    if cache_entries(check.__code__) != []:
        raise LookupError("Dynamo lists compiled code for a function that has none")


def _is_disabling_wrapper(value: Any, graph: Callable[..., Any]) -> bool:
    return isinstance(value, FunctionType) and vars(value).get("_torchdynamo_orig_callable") == graph
