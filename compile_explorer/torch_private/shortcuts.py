"""Running a frame's compiled code without going through Dynamo's frame evaluation. No guard is skipped."""

from types import CodeType, FunctionType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list as cache_entries
from torch._dynamo import eval_frame


class Shortcut:
    """For a function of `(forward, args, kwargs)` whose compiled code has no graph break."""

    def __init__(self, frame_code: CodeType, guarded_code: Any, frame_globals: dict[str, Any]) -> None:
        self.run = FunctionType(guarded_code.code, frame_globals)
        self._frame_code = frame_code
        self._guards = guarded_code.guard_manager
        self._check = self._guards.root.check

    def holds(self, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        # Dynamo drops an entry on a reset, and when an object that a guard knows by its address dies.
        entries = cache_entries(self._frame_code)
        if torch.is_grad_enabled():
            # A checkpoint's recomputation must get the graph that Dynamo would pick: the first that matches.
            entries = entries[:1]
        return (
            self._guards in [entry.guard_manager for entry in entries]
            and eval_frame._stance.stance == "default"
            and not torch._C._is_tracing()
            and self._check({"forward": forward, "args": args, "kwargs": kwargs})
        )
