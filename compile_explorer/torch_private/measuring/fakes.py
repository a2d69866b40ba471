"""Fake tensors: a shape, a dtype and a device, and no memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves

_MOST_KNOWN_ELEMENTS = 2**20
_NO_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


class Fakes(FakeTensorMode):
    """Small tensors that owe nothing to a weight keep their values, since models branch on masks and positions."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self._is_dispatching = False

    def like(self, tensor: Tensor, device: torch.device) -> Tensor:
        if isinstance(tensor, nn.Parameter) or tensor.requires_grad or not self.may_turn_const(tensor):
            shell = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            fake = FakeTensor(self, shell, device).requires_grad_(tensor.requires_grad)
            return nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
        return self._known(tensor.to(device, copy=True))

    def may_turn_const(self, t: Tensor) -> bool:
        is_plain = type(t) is Tensor and t.layout is torch.strided and not t.is_meta
        return is_plain and t.numel() <= _MOST_KNOWN_ELEMENTS

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_inside_another, self._is_dispatching = self._is_dispatching, True
        try:
            result = super().dispatch(func, types, args, kwargs or {})
            if is_inside_another or not isinstance(result, FakeTensor) or result.is_meta:
                return result
            with no_dispatch():
                real = _made_from_nothing(func, args, kwargs or {}, result)
            return result if real is None else self._known(real)
        finally:
            self._is_dispatching = is_inside_another

    def _known(self, real: Tensor) -> Tensor:
        return self.fake_tensor_converter.from_real_tensor(self, real, make_constant=True)


_aten = torch.ops.aten
_SHAPED_LIKE: dict[Any, Callable[[Any], Any]] = {
    **dict.fromkeys((_aten.zeros_like, _aten.new_zeros), lambda args: 0),
    **dict.fromkeys((_aten.ones_like, _aten.new_ones), lambda args: 1),
    _aten.full_like: lambda args: args[1],
    _aten.new_full: lambda args: args[2],
}
"""These take only a tensor's shape, dtype or device. Each with the value that it fills in."""


def _made_from_nothing(func: Any, args: Any, kwargs: dict[str, Any], fake: FakeTensor) -> Tensor | None:
    """The real result of a small factory, such as `arange`; None for any other operator."""
    fill = _SHAPED_LIKE.get(getattr(func, "overloadpacket", None))
    if not fill and any(isinstance(leaf, Tensor) for leaf in tree_leaves((args, kwargs))):
        return None
    if fake.numel() > _MOST_KNOWN_ELEMENTS or fake.layout is not torch.strided or "empty" in str(func):
        return None
    if not fill:
        return func(*args, **kwargs)  # type: ignore[no-any-return]
    like = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.fake_device)
    return like.fill_(fill(args))


def needs_values(error: BaseException) -> bool:
    """Whether a step raised this only because its tensors are fake."""
    is_unsupported = isinstance(error, (*_NO_VALUES, fake_tensor.UnsupportedOperatorException))
    return is_unsupported or any(words in str(error) for words in ("FakeTensor", "for tensor subclasses"))
