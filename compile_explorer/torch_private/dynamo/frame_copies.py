"""A copy of a frame on fake tensors, which Dynamo can trace again with other settings. Nothing in it ever runs."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from compile_explorer.torch_private import modes
from compile_explorer.torch_private.dynamo import frames

_DEEPEST = 64
_LONGEST = 10_000
"""A longer list or dict is a data set or a vocabulary, and is not searched for tensors."""


class FrameCopy:
    """It holds none of the call's activations, so it may be kept after the call."""

    def __init__(self, frame: frames.Frame) -> None:
        raw, copy = frame.raw, _Copier().copy
        with _disable_current_modes(), torch.inference_mode(False):
            self._frame = SimpleNamespace(
                f_code=raw.f_code,
                f_locals={name: copy(value) for name, value in frame.locals.items()},
                closure=copy(raw.closure),
                f_globals=raw.f_globals,
                f_builtins=raw.f_builtins,
                f_lasti=raw.f_lasti,
                f_back=None,
            )
        self._enter_modes = modes.snapshot()

    def breaks(self, backend: str, dynamic: bool | None, settings: Mapping[str, Any]) -> list[frames.Break]:
        """Those of a new trace, whose code is thrown away."""
        with ExitStack() as stack:
            stack.enter_context(_disable_current_modes())
            stack.enter_context(torch.inference_mode(False))
            stack.callback(modes.snapshot())
            self._enter_modes()
            return frames.breaks_in(self._frame, backend, dynamic, settings)


class _Copier:
    """Copies what leads to a tensor, and shares the rest: tracing writes to neither."""

    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._copies: dict[int, tuple[Any, Any]] = {}

    def copy(self, value: Any, depth: int = 0) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value  # A way back to it ends here.
            if depth < _DEEPEST:
                self._copies[id(value)] = value, self._new(value, lambda part: self.copy(part, depth + 1))
        return self._copies[id(value)][1]

    def _new(self, value: Any, copy: Callable[[Any], Any]) -> Any:
        kind = type(value)
        if issubclass(kind, Tensor):
            return self._fake(value)
        if kind is MethodType:
            return MethodType(value.__func__, copy(value.__self__))
        if kind is CellType:
            with suppress(ValueError):  # It is empty.
                return CellType(copy(value.cell_contents))
        if (kind in (list, tuple) or (issubclass(kind, tuple) and hasattr(kind, "_make"))) and len(
            value
        ) < _LONGEST:
            items = getattr(kind, "_make", kind)(map(copy, value))
            return value if all(new is old for new, old in zip(items, value, strict=True)) else items
        if (kind is dict or issubclass(kind, OrderedDict)) and len(value) < _LONGEST:
            return _with_copied_items(value, copy)
        # A copy with `__del__` would close what the original goes on using.
        if issubclass(kind, type | ModuleType | FunctionType) or hasattr(kind, "__del__"):
            return value
        with suppress(AttributeError, TypeError):  # It has no attributes, or is built in C.
            duplicate, attributes = object.__new__(kind), object.__getattribute__(value, "__dict__")
            if (copied := copy(attributes)) is not attributes:
                object.__setattr__(duplicate, "__dict__", copied)
                return duplicate
        return value

    def _fake(self, tensor: Tensor) -> Tensor:
        """Torch's own converter keeps weak references, with which `Module.to` cannot swap a weight."""
        is_plain = type(tensor) in (Tensor, nn.Parameter, FakeTensor) and tensor.layout == torch.strided
        if not is_plain or tensor.is_quantized or tensor.is_nested:
            return tensor
        with self._mode:
            fake = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
            )
            if isinstance(tensor, nn.Parameter):
                return nn.Parameter(fake, tensor.requires_grad)
            fake.requires_grad_(tensor.requires_grad)
            return fake if tensor.is_leaf else fake.clone()


def _with_copied_items(table: Any, copy: Callable[[Any], Any]) -> Any:
    """A subclass, such as transformers' `ModelOutput`, is rebuilt without running its own methods."""
    base: Any = dict if type(table) is dict else OrderedDict
    items = [(key, item, copy(item)) for key, item in list(base.items(table))]
    if all(new is old for _, old, new in items):
        return table
    duplicate = base.__new__(type(table))
    for key, _, new in items:
        base.__setitem__(duplicate, key, new)
    if base is OrderedDict:
        vars(duplicate).update(copy(vars(table)))
    return duplicate
