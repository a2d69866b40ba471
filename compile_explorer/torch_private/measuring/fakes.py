"""Fake tensors: a shape, a dtype and a device, and no memory."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves

from compile_explorer.torch_private.patching import ThreadPatches

MOST_KNOWN_ELEMENTS = 2**20
_NO_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


class Fakes:
    """Small tensors that owe nothing to a weight keep their values, since models branch on masks and positions."""

    def __init__(self) -> None:
        # No subclass: checkpoints, flex attention and their kin look a mode up by its exact class.
        self.mode = FakeTensorMode(allow_non_fake_inputs=True)
        vars(self.mode).update(dispatch=self._dispatch, may_turn_const=_may_keep_values)
        self._is_dispatching = False

    def like(self, tensor: Tensor, device: torch.device) -> Tensor:
        if isinstance(tensor, nn.Parameter) or tensor.requires_grad or not _may_keep_values(tensor):
            shell = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            fake = FakeTensor(self.mode, shell, device).requires_grad_(tensor.requires_grad)
            return nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
        return self._known(tensor.to(device, copy=True))

    def _dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_inside_another, self._is_dispatching = self._is_dispatching, True
        try:
            result = FakeTensorMode.dispatch(self.mode, func, types, args, kwargs or {})
            if is_inside_another or not isinstance(result, FakeTensor) or result.is_meta:
                return result
            with no_dispatch():
                real = _made_from_nothing(func, args, kwargs or {}, result)
            return result if real is None else self._known(real)
        finally:
            self._is_dispatching = is_inside_another

    def _known(self, real: Tensor) -> Tensor:
        return self.mode.fake_tensor_converter.from_real_tensor(self.mode, real, make_constant=True)


_aten = torch.ops.aten
_SHAPED_LIKE: dict[Any, Callable[[Any], Any]] = {
    **dict.fromkeys((_aten.zeros_like, _aten.new_zeros), lambda args: 0),
    **dict.fromkeys((_aten.ones_like, _aten.new_ones), lambda args: 1),
    _aten.full_like: lambda args: args[1],
    _aten.new_full: lambda args: args[2],
}
"""These take only a tensor's shape, dtype or device. Each with the value that it fills in."""


def _may_keep_values(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_meta
    return is_plain and tensor.numel() <= MOST_KNOWN_ELEMENTS


def _made_from_nothing(func: Any, args: Any, kwargs: dict[str, Any], fake: FakeTensor) -> Tensor | None:
    """The real result of a small factory, such as `arange`; None for any other operator."""
    fill = _SHAPED_LIKE.get(getattr(func, "overloadpacket", None))
    if not fill and any(isinstance(leaf, Tensor) for leaf in tree_leaves((args, kwargs))):
        return None
    if fake.numel() > MOST_KNOWN_ELEMENTS or fake.layout is not torch.strided or "empty" in str(func):
        return None
    if not fill:
        return func(*args, **kwargs)  # type: ignore[no-any-return]
    like = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.fake_device)
    return like.fill_(fill(args))


def without_inductor() -> AbstractContextManager[None]:
    """For what a model compiles by itself, such as flex attention: a kernel would crash on a fake tensor."""
    return _only_tracing.on(True)


def _patches() -> Iterator[AbstractContextManager[Any]]:
    usual = torch._TorchCompileInductorWrapper.__call__

    def compile_graph(self: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        return graph.forward if _only_tracing.value else usual(self, graph, *args, **kwargs)

    yield patch.object(torch._TorchCompileInductorWrapper, "__call__", compile_graph)


_only_tracing: ThreadPatches[bool] = ThreadPatches(_patches)


def needs_values(error: BaseException) -> bool:
    """Whether a step raised this only because its tensors are fake."""
    is_unsupported = isinstance(error, (*_NO_VALUES, fake_tensor.UnsupportedOperatorException))
    return is_unsupported or any(words in str(error) for words in ("FakeTensor", "for tensor subclasses"))
