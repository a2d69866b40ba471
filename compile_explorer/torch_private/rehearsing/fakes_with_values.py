"""Fake tensors on any device, whose values are worked out on the CPU wherever their inputs' are known.

The values hang on a tensor's storage, so its views see them, and see writes to them.
"""

from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._decomp import decomposition_table
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from compile_explorer.errors import ModelError
from compile_explorer.torch_private.measuring.fakes import MOST_KNOWN_ELEMENTS, needs_values

_aten = torch.ops.aten
_TAKE_ONLY_A_SHAPE = {
    *(_aten.zeros_like, _aten.ones_like, _aten.full_like, _aten.empty_like),
    *(_aten.new_zeros, _aten.new_ones, _aten.new_full, _aten.new_empty, _aten.new_empty_strided),
}


def check() -> None:
    FakesWithValues(has_weights=False).like(torch.ones(1), torch.device("cpu"))


class FakesWithValues:
    def __init__(self, has_weights: bool) -> None:
        """Without weights, large tensors get no values, since the model may be larger than the memory."""
        self.mode = FakeTensorMode(allow_non_fake_inputs=True)
        vars(self.mode).update(dispatch=self._dispatch, may_turn_const=lambda tensor: False)
        self._most_elements = torch.inf if has_weights else MOST_KNOWN_ELEMENTS
        self._is_dispatching = False

    def like(self, tensor: Tensor, device: torch.device) -> Tensor:
        """As `tensor.to(device)` would give it. No write reaches `tensor`."""
        is_weight = isinstance(tensor, nn.Parameter)
        fake = self._plain_like(tensor.detach(), device, is_shared=is_weight)
        return (
            nn.Parameter(fake, tensor.requires_grad)
            if is_weight
            else fake.requires_grad_(tensor.requires_grad)
        )

    def _plain_like(self, tensor: Tensor, device: torch.device, is_shared: bool = False) -> Tensor:
        if is_traceable_wrapper_subclass(tensor):
            return transform_subclass(tensor, lambda _, inner: self._plain_like(inner, device))
        if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_quantized:
            kind = f"{type(tensor).__name__} of {tensor.dtype}, {tensor.layout}"
            raise ModelError(f"A rehearsal cannot make a fake tensor for a {kind}. Check without device=.")
        with no_dispatch():
            is_shared &= not tensor.storage_offset() and is_non_overlapping_and_dense_or_false(tensor)
            real = tensor if is_shared else tensor.clone()
            shell = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device="meta")
            fake = FakeTensor(self.mode, shell, device)
            if not real.is_meta:
                _notes(fake).update(values=real.cpu().untyped_storage(), is_shared=is_shared)
        return fake

    def _dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        usual = partial(FakeTensorMode.dispatch, self.mode, func, types)
        if self._is_dispatching or func.namespace in ("prim", "profiler"):
            return usual(args, kwargs or {})
        self._is_dispatching = True
        try:
            if not isinstance(func, torch._ops.OpOverload):
                return usual(args, kwargs or {})
            args, kwargs = tree_map_only(Tensor, self._as_fake, (args, kwargs or {}))
            if func in self.mode.lift_fns:
                return args[0]
            try:
                result = usual(args, kwargs)
            except Exception as error:
                if not needs_values(error) or (real := _on_the_cpu(func, args, kwargs)) is None:
                    raise
                device = next(iter(_fakes((args, kwargs)))).fake_device
                return tree_map_only(Tensor, lambda tensor: self._plain_like(tensor, device), real[0])
            self._work_out(func, args, kwargs, result)
            return result
        finally:
            self._is_dispatching = False

    def _as_fake(self, tensor: Tensor) -> Tensor:
        return self._plain_like(tensor, tensor.device) if type(tensor) in (Tensor, nn.Parameter) else tensor

    def _work_out(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        given, written = {id(_notes(fake)) for fake in _fakes((args, kwargs))}, _written(func, args, kwargs)
        new = [fake for fake in _fakes(result) if id(_notes(fake)) not in given]
        if not (new or written):
            return
        is_small = all(fake.numel() <= self._most_elements and not fake.is_meta for fake in new)
        if not is_small or (real := _on_the_cpu(func, args, kwargs)) is None:
            forget_values(written)
            return
        with no_dispatch():
            for fake, value in zip(tree_leaves(result), tree_leaves(real[0]), strict=False):
                if (
                    any(fake is each for each in new)
                    and isinstance(value, Tensor)
                    and value.shape == fake.shape
                ):
                    copy = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device="cpu")
                    copy.zero_() if "empty" in func.__name__ else copy.copy_(value)
                    _notes(fake)["values"] = copy.untyped_storage()


def readable_as_arrays() -> AbstractContextManager[Any]:
    """`numpy()` is no operator, so the mode never sees it."""

    def numpy(fake: FakeTensor, *, force: bool = False) -> Any:
        if "values" not in _notes(fake) or not (force or (fake.is_cpu and not fake.requires_grad)):
            return Tensor.numpy(fake, force=force)
        with no_dispatch():
            return _values(fake).numpy(force=True).copy()

    return patch.object(FakeTensor, "numpy", numpy, create=True)


def forget_values(values: Any) -> None:
    for fake in _fakes(values):
        _notes(fake).clear()


def _fakes(values: Any) -> list[FakeTensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, FakeTensor)]


def _notes(fake: Tensor) -> dict[str, Any]:
    return vars(fake.untyped_storage()) if fake.layout is torch.strided else {}


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[FakeTensor]:
    if torch.Tag.inplace_view in func.tags:
        return []
    schema = func._schema.arguments
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    return _fakes([given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write])


def _values(fake: Tensor) -> Tensor:
    real = torch.empty(0, dtype=fake.dtype, device="cpu")
    real.set_(_notes(fake)["values"], fake.storage_offset(), fake.shape, fake.stride())
    return real.conj() if fake.is_conj() else real


def _on_the_cpu(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any] | None:
    """None where an input has no values, or the operator exists only for a card."""
    is_shaped_like = func.overloadpacket in _TAKE_ONLY_A_SHAPE
    if not is_shaped_like and any("values" not in _notes(fake) for fake in _fakes((args, kwargs))):
        return None

    def real(value: Any) -> Any:
        if isinstance(value, FakeTensor) and is_shaped_like:
            return torch.empty((), dtype=value.dtype, device="cpu").expand(value.shape)
        if isinstance(value, FakeTensor):
            return _values(value)
        return torch.device("cpu") if isinstance(value, torch.device) else value

    with no_dispatch():
        for notes in map(_notes, _written(func, args, kwargs)):
            if notes.pop("is_shared", False):
                notes["values"] = notes["values"].clone()
        args, kwargs = tree_map(real, (args, {k: v for k, v in kwargs.items() if k != "pin_memory"}))
        for implementation in filter(None, (func, decomposition_table.get(func))):
            # A step that reads these values later stops there, and the report says so.
            with suppress(RuntimeError):
                return (implementation(*args, **kwargs),)
    return None
