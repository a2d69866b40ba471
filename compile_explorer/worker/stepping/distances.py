"""How large a tensor is, and how far from another: in float64, on its device, and a piece at a time."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_BYTES_OF_TENSOR_PER_ELEMENT_OF_PIECE = 400
"""Working on an element takes about 50 bytes, so a piece takes an eighth of the tensor's size."""
_SMALLEST_PIECE, _LARGEST_PIECE = 2**16, 2**23


class Size(NamedTuple):
    norm: float
    largest: float


_NOTHING, _INFINITE = Size(0.0, 0.0), Size(math.inf, math.inf)


def size(tensor: Tensor) -> Size:
    """Of its finite elements."""
    return _summed(lambda piece: piece.nan_to_num(0, 0, 0).abs_(), tensor)


def distance(a: Tensor | None, b: Tensor | None) -> Size:
    """A gradient that is missing counts as zero. A NaN or infinity on one side only is infinitely far."""
    if a is None or b is None:
        present = b if a is None else a
        is_zero = present is None or not _summed(lambda piece: (piece != 0).double(), present).largest
        return _NOTHING if is_zero else _INFINITE
    if a.shape != b.shape or a.is_complex() != b.is_complex():
        return _INFINITE
    return _summed(_apart, a, b)


def _apart(a: Tensor, b: Tensor) -> Tensor:
    b = b.to(a.device)
    is_same = (a == b) | (a.isnan() & b.isnan())
    return (a - b).abs_().masked_fill_(is_same, 0).nan_to_num_(math.inf, math.inf)


def _summed(magnitudes: Callable[..., Tensor], *tensors: Tensor) -> Size:
    dense = [tensor.to_dense() for tensor in tensors]
    if not dense[0].numel():
        return _NOTHING
    most = dense[0].numel() * dense[0].element_size() // _BYTES_OF_TENSOR_PER_ELEMENT_OF_PIECE
    total = None
    for pieces in _pieces(dense, min(max(most, _SMALLEST_PIECE), _LARGEST_PIECE)):
        values = magnitudes(*map(_numbers, pieces))
        found = (torch.linalg.vector_norm(values), values.amax())
        # Summed on the device, which is waited for only at the end.
        total = (torch.hypot(total[0], found[0]), torch.maximum(total[1], found[1])) if total else found
    return Size(*map(float, total or _NOTHING))


def _pieces(tensors: list[Tensor], most: int) -> Iterator[list[Tensor]]:
    """Views alone: flattening would copy a tensor that is not contiguous."""
    first = tensors[0]
    if first.numel() <= most:
        yield tensors
        return
    dimension = next(index for index, length in enumerate(first.shape) if length > 1)
    step = max(1, most * first.shape[dimension] // first.numel())
    for parts in zip(*(tensor.split(step, dimension) for tensor in tensors), strict=True):
        yield from _pieces(list(parts), most)


def _numbers(piece: Tensor) -> Tensor:
    piece = piece.cpu() if piece.is_mps else piece  # It has no float64.
    return (torch.view_as_real(piece.resolve_conj()) if piece.is_complex() else piece).double()
