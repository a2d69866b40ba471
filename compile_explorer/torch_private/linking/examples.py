"""The fake tensors and symbolic sizes that Dynamo keeps on a graph's nodes."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor, fx


def example(node: object) -> Any:
    """None for an argument that is a constant."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def version(tensor: Tensor) -> tuple[int | None, bool]:
    """Inference tensors count no writes."""
    return None if tensor.is_inference() else tensor._version, tensor.requires_grad


def is_symbolic(number: Any) -> bool:
    return isinstance(number, SymInt) and not number.node.expr.is_number


def describe(value: Any, symbolic: list[SymInt]) -> Any:
    """What compiled code takes for granted of a tensor or a size. Symbolic sizes stand as their present values."""
    if isinstance(value, Tensor):
        layout = describe((*value.shape, *value.stride()), symbolic)
        return value.dtype, value.device, value.requires_grad, value.is_conj(), value.is_neg(), layout
    if isinstance(value, tuple):
        return tuple(describe(item, symbolic) for item in value)
    if is_symbolic(value):
        symbolic.append(value)
        return "symbolic", value.node.hint
    return int(value)


def sharing(values: Iterable[Any]) -> tuple[int, ...]:
    """For each tensor, the position of the first that has its storage."""
    first: dict[int, int] = {}
    tensors = (value for value in values if isinstance(value, Tensor))
    return tuple(first.setdefault(storage(tensor), position) for position, tensor in enumerate(tensors))


def guard_equal(these: Sequence[SymInt], those: Sequence[SymInt]) -> None:
    """For sizes that are equal now, such as the lengths of two layers' caches. Dynamo then guards that they stay so."""
    for this, that in zip(these, those, strict=True):
        if this.node.expr != that.node.expr and not this == that:
            raise ValueError(f"{this} and {that} were taken for equal")


def another_like(tensor: Tensor) -> Tensor:
    """A fake tensor with a storage of its own."""
    with tensor.fake_mode:  # type: ignore[attr-defined]
        made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
        if not tensor.requires_grad:
            return made
        # No leaf, which could not be written to. Unlike `clone`, this keeps the strides.
        return torch._C._functions.DelayedError("A fake has no backward.", 1)(made.requires_grad_())
