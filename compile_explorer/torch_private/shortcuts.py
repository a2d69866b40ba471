"""Running a frame's compiled code without going through Dynamo's frame evaluation. No guard is skipped."""

from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list as cache_entries
from torch._dynamo import eval_frame


class Shortcut:
    """For a function of `(forward, args, kwargs)` whose compiled code has no graph break."""

    def __init__(
        self,
        frame_code: CodeType,
        guarded_code: Any,
        frame_globals: dict[str, Any],
        graph: Callable[..., Any],
    ) -> None:
        # Dynamo wraps the graph to switch frame evaluation off, and here that is off already.
        unwrapped = {
            name: graph for name, value in frame_globals.items() if _is_disabling_wrapper(value, graph)
        }
        self.run = FunctionType(guarded_code.code, frame_globals | unwrapped)
        self._frame_code = frame_code
        self._guards = guarded_code.guard_manager
        self._check = self._guards.root.check

    def holds(self, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return (
            self._is_on_offer()
            and eval_frame._stance.stance == "default"
            and not torch._C._is_tracing()
            and self._check({"forward": forward, "args": args, "kwargs": kwargs})
        )

    def _is_on_offer(self) -> bool:
        """Dynamo drops an entry on a reset, and when an object that a guard knows by its address dies."""
        if torch.is_grad_enabled():
            # A checkpoint's recomputation must get the graph that Dynamo would pick: the first that matches.
            entries = cache_entries(self._frame_code)[:1]
        elif getattr(self._guards, "cache_entry", None) is not None:
            return True  # Quicker than listing the entries, but torch 2.16 has no such link.
        else:
            entries = cache_entries(self._frame_code)
        return any(entry.guard_manager is self._guards for entry in entries)


def _is_disabling_wrapper(value: Any, graph: Callable[..., Any]) -> bool:
    return isinstance(value, FunctionType) and vars(value).get("_torchdynamo_orig_callable") == graph
