"""Going beneath the autocast that accelerate's `prepare` has wrapped around a model's `forward`.

A plan that is applied first ends up there by itself. Above it, the autocast would be traced, and no model would link.
"""

import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from compile_explorer.runtime.attaching.forward_wrapper import ForwardWrapper, wrapper_behind

_AUTOCAST = torch.autocast("cpu", enabled=False)(lambda: None).__code__


def forward_beneath(module: nn.Module) -> Callable[..., Any] | None:
    if not (autocast := _autocast_of(module)):
        return None
    inner = vars(autocast)["__wrapped__"]
    if (wrapper := wrapper_behind(inner)) and wrapper.module is module:
        return wrapper
    return MethodType(inner, module) if isinstance(module.forward, MethodType) else inner


def put_beneath(wrapper: ForwardWrapper) -> None:
    module = wrapper.module
    if (autocast := _autocast_of(module)) and forward_beneath(module) == wrapper.__wrapped__:
        _set_inner(autocast, wrapper.__func__ if isinstance(module.forward, MethodType) else wrapper)


def take_from_beneath(wrapper: ForwardWrapper) -> None:
    module, forward = wrapper.module, wrapper.__wrapped__
    if (autocast := _autocast_of(module)) and forward_beneath(module) is wrapper:
        _set_inner(autocast, forward.__func__ if isinstance(module.forward, MethodType) else forward)  # type: ignore[attr-defined]


def _autocast_of(module: nn.Module) -> FunctionType | None:
    def is_autocast(link: Any) -> bool:
        return type(link) is FunctionType and link.__code__ is _AUTOCAST

    if "_original_forward" not in vars(module):
        return None
    forward = module.forward
    found = inspect.unwrap(forward.__func__ if isinstance(forward, MethodType) else forward, stop=is_autocast)
    return found if is_autocast(found) else None


def _set_inner(autocast: FunctionType, function: Callable[..., Any]) -> None:
    """The decorator calls what its closure holds, and `unwrap_model` follows `__wrapped__`."""
    for cell in autocast.__closure__ or ():
        if cell.cell_contents is vars(autocast)["__wrapped__"]:
            cell.cell_contents = function
    vars(autocast)["__wrapped__"] = function
