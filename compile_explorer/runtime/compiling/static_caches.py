"""A static KV cache marks its tensors' addresses as fixed when it makes them, unless it is being traced.

Without the marks no CUDA graph may write to the cache, so decoding would run without one.
"""

from collections.abc import Iterable
from types import CodeType
from typing import Any

from torch import Tensor

from compile_explorer.runtime.compiling.inlined_methods import arguments, cache_parts
from compile_explorer.torch_private.compilers import mark_static_address


def skips_marks(traced: Iterable[CodeType]) -> bool:
    return any("mark_static_address" in code.co_names for code in traced)


def mark_addresses(given: Any) -> None:
    """Of the static cache layers among a call's arguments."""
    for part in cache_parts(given):
        is_fixed = getattr(part, "is_compileable", False) and not getattr(part, "record_past", False)
        if is_fixed and not hasattr(part, "layers") and getattr(part, "is_initialized", True):
            for value in arguments(vars(part)):
                if isinstance(value, Tensor):
                    mark_static_address(value)
