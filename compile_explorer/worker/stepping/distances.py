"""How large a tensor is, and how far from another: in float64, on its device, and a piece at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

_BYTES_OF_TENSOR_PER_ELEMENT_OF_PIECE = 400
"""Working on an element takes about 50 bytes, so a piece takes an eighth of the tensor's size."""
_SMALLEST_PIECE, _LARGEST_PIECE = 2**16, 2**23
_HUGE_FROM, _GAP = 5, 4
"""As powers of two: huge elements are at least 16 or so, and about 16 times as large as any other."""
_LOWEST_EXPONENT, _EXPONENTS = -1100, 2200


class Size(NamedTuple):
    norm: float
    largest: float


NOTHING, INFINITE = Size(0.0, 0.0), Size(math.inf, math.inf)


@dataclass(frozen=True, eq=False)
class Part:
    """The ordinary elements of eager's tensor, or else its huge ones, such as a mask, which would hide the others."""

    tensor: Tensor
    limit: float = math.inf
    """Elements from this size on are huge."""
    is_huge: bool = False
    """Each then counts relative to itself."""
    slack: float = 0.0
    """By how much each element may be off."""

    @cached_property
    def size(self) -> Size:
        return _summed(lambda own: self._weighed(own.nan_to_num(0, 0, 0).abs_(), own), self.tensor)

    def distance(self, a: Tensor | None, b: Tensor | None) -> Size:
        """Over these elements. A NaN or an infinity on one side only is infinitely far."""
        if a is None or b is None or not (is_shaped_like(a, self.tensor) and is_shaped_like(b, self.tensor)):
            return INFINITE
        # A mask of the lowest number becomes infinite where a score is added, or not, by the order of rounding.
        top = 0.99 * torch.finfo(self.tensor.dtype).max if self.tensor.is_floating_point() else math.inf

        def apart(own: Tensor, a: Tensor, b: Tensor) -> Tensor:
            a, b = a.to(own.device), b.to(own.device)
            is_same = (a == b) | (a.isnan() & b.isnan()) | ((a > top) & (b > top)) | ((a < -top) & (b < -top))
            gaps = (a - b).abs_().masked_fill_(is_same, 0).nan_to_num_(math.inf, math.inf)
            return self._weighed(gaps.sub_(self.slack).clamp_(min=0) if self.slack else gaps, own)

        return _summed(apart, self.tensor, a, b)

    def along(self, other: Tensor | None) -> float:
        """The part of its distance from `other` that a wrong scale would explain."""
        if (
            other is None
            or self.is_huge
            or self.slack
            or not (is_shaped_like(other, self.tensor) and self.size.norm)
        ):
            return 0.0
        products = (
            self._weighed((piece.to(own.device) - own).mul_(own).nan_to_num_(0, 0, 0), own).sum()
            for own, piece in _numbers_in_pieces(self.tensor, other)
        )
        return abs(float(sum(products))) / self.size.norm

    def _weighed(self, magnitudes: Tensor, own: Tensor) -> Tensor:
        if self.limit == math.inf:
            return magnitudes
        sizes = own.nan_to_num(0, 0, 0).abs_()
        if self.is_huge:
            return magnitudes.div_(sizes).masked_fill_(sizes < self.limit, 0)
        return magnitudes.masked_fill_(sizes >= self.limit, 0)


def parts_of(tensor: Tensor, slack: float = 0.0) -> list[Part]:
    whole = Part(tensor, slack=slack)
    if slack or not tensor.is_floating_point() or whole.size.largest < 2 ** (_HUGE_FROM - 1):
        return [whole]
    counts = sum(
        (piece.nan_to_num(0, 0, 0).frexp().exponent.flatten() - _LOWEST_EXPONENT).bincount(
            minlength=_EXPONENTS
        )
        for (piece,) in _numbers_in_pieces(tensor)
    )
    exponents = (torch.as_tensor(counts).nonzero().flatten() + _LOWEST_EXPONENT).tolist()
    for below, above in pairwise(exponents):
        if above >= _HUGE_FROM and above - below > _GAP:
            return [Part(tensor, 2.0 ** (above - 1), is_huge) for is_huge in (False, True)]
    return [whole]


def is_shaped_like(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.is_complex() == b.is_complex()


def is_same(a: Tensor | None, b: Tensor | None) -> bool:
    """In every digit. Unlike `torch.equal`, it takes any two tensors, and one NaN for another."""
    if a is b or a is None or b is None:
        return a is b
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    is_plain = type(a) is type(b) is Tensor and a.layout is b.layout is torch.strided
    if is_plain and a.device == b.device and a.is_cpu and torch.equal(a, b):
        return True
    return all(
        bool(((x == y.to(x.device)) | (x.isnan() & y.isnan().to(x.device))).all())
        for x, y in _numbers_in_pieces(a, b)
    )


def is_all_nan(tensor: Tensor) -> bool:
    return all(bool(piece.isnan().all()) for (piece,) in _numbers_in_pieces(tensor))


def _summed(magnitudes: Callable[..., Tensor], *tensors: Tensor) -> Size:
    total = None
    for pieces in _numbers_in_pieces(*tensors):
        values = magnitudes(*pieces)
        found = (torch.linalg.vector_norm(values), values.amax())
        # Summed on the device, which is waited for only at the end.
        total = (torch.hypot(total[0], found[0]), torch.maximum(total[1], found[1])) if total else found
    return Size(*map(float, total or NOTHING))


def _numbers_in_pieces(*tensors: Tensor) -> Iterator[list[Tensor]]:
    dense = [tensor.to_dense() for tensor in tensors]
    most = dense[0].numel() * dense[0].element_size() // _BYTES_OF_TENSOR_PER_ELEMENT_OF_PIECE
    for pieces in _pieces(dense, min(max(most, _SMALLEST_PIECE), _LARGEST_PIECE)) if dense[0].numel() else ():
        numbers = {id(piece): _numbers(piece) for piece in pieces}
        yield [numbers[id(piece)] for piece in pieces]


def _pieces(tensors: list[Tensor], most: int) -> Iterator[list[Tensor]]:
    """Views alone: flattening would copy a tensor that is not contiguous."""
    first = tensors[0]
    if first.numel() <= most:
        yield tensors
        return
    dimension = next(index for index, length in enumerate(first.shape) if length > 1)
    step = max(1, most * first.shape[dimension] // first.numel())
    splits = {id(tensor): tensor.split(step, dimension) for tensor in tensors}
    for parts in zip(*(splits[id(tensor)] for tensor in tensors), strict=True):
        yield from _pieces(list(parts), most)


def _numbers(piece: Tensor) -> Tensor:
    piece = piece.cpu() if piece.is_mps else piece  # It has no float64.
    return (torch.view_as_real(piece.resolve_conj()) if piece.is_complex() else piece).double()
