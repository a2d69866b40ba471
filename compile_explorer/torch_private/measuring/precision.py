"""Running eager code in a wider type, or with other rounding errors, one operator at a time.

These are dispatch modes, so they also reach autocast's casts, the backward, and a checkpoint's second forward.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

HALF = (torch.float16, torch.bfloat16)
Draws = list[tuple[Any, list[torch.dtype]]]
"""Each operator that drew random numbers, with the floating-point types among its arguments."""

_ROUND_NOTHING = ("empty", "fill", "full", "where", "scalar")
"""Parts of operators' names. Masks are made with these, and code relies on their elements being equal."""
_CONVOLUTIONS = [getattr(torch, f"conv{kind}{sides}d") for kind in ("", "_transpose") for sides in (1, 2, 3)]
_PIECE = 2**18


class Precision(TorchDispatchMode):
    supports_higher_order_operators = True

    @contextmanager
    def on(self) -> Iterator[None]:
        # Dynamo gives up for good on a function that it first meets under a dispatch mode.
        with torch.compiler.set_stance("force_eager"), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(func, "_schema"):
            return func(*args, **kwargs)
        if (
            torch.is_inference_mode_enabled()
        ):  # Only there do operators such as `to` and `dropout` arrive whole.
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        return self._run(func, args, kwargs)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


class RoundedDifferently(Precision):
    """Each element's own rounding error is multiplied by a random factor of up to `gain`. What was exact stays so."""

    def __init__(self, gain: float, seed: int) -> None:
        super().__init__()
        self.gain, self.seed = gain, seed
        self.draws: Draws = []
        self._generators: dict[torch.device, torch.Generator] = {}

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        leaves = tree_leaves((args, kwargs))
        dtypes = [dtype for dtype in map(_float_type, leaves) if dtype]
        if _draws(func, args, kwargs):
            self.draws.append((func, dtypes))
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if (
            func._schema.is_mutable
            or not any(isinstance(leaf, Tensor) and _float_type(leaf) for leaf in leaves)
            or not any(map(_float_type, tree_leaves(result)))
            or any(part in func._opname for part in _ROUND_NOTHING)
        ):
            return result
        if set(dtypes) == {torch.float64}:
            exact = tree_map(_half_a_digit_away, result)
        else:
            wide = torch.float64 if set(dtypes).isdisjoint(HALF) else torch.float32
            # Batch norm writes to its statistics without declaring it.
            args, kwargs = tree_map(lambda v: _as_type(v, wide, "batch_norm" in func._opname), (args, kwargs))
            try:
                exact = func(*args, **kwargs)
            except (RuntimeError, TypeError):  # It has no wider kernel, so its rounding stays as it is.
                return result
        for rounded, unrounded in zip(tree_leaves(result), tree_leaves(exact), strict=True):
            if isinstance(rounded, Tensor) and _float_type(rounded) and _are_alike(rounded, unrounded):
                self._move(rounded, unrounded)
        return result

    def _move(self, rounded: Tensor, exact: Tensor) -> None:
        if (device := rounded.device) not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self.seed)
        pieces: Any = [(rounded, exact)]
        if rounded.numel() > _PIECE and rounded.is_contiguous() and exact.is_contiguous():
            pieces = zip(rounded.view(-1).split(_PIECE), exact.view(-1).split(_PIECE), strict=True)
        for ours, wide in pieces:
            error = (wide - ours).nan_to_num_(0, 0, 0)
            if error.any():
                factor = torch.empty_like(error).uniform_(
                    1 - self.gain, 1 + self.gain, generator=self._generators[device]
                )
                top = torch.finfo(ours.dtype).max
                moved = error.mul_(factor).add_(ours).clamp_(-top, top)
                ours.copy_(moved.where(ours.isfinite(), ours))


class _BiasInTheInputsType(TorchFunctionMode):
    """A convolution compares those two types before a dispatch mode gets to see it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CONVOLUTIONS and len(args) > 2 and args[2] is not None:
            args = (*args[:2], _as_type(args[2], args[0].dtype), *args[3:])
        return func(*args, **kwargs or {})


class InWiderType(Precision):
    """A narrower tensor is widened for each operator that reads it, so a weight that is only read needs no copy."""

    def __init__(self, dtype: torch.dtype, draws: Draws) -> None:
        """Random numbers depend on their type, so they are drawn as in `draws`, and widened afterwards."""
        super().__init__()
        self.dtype = dtype
        self._draws = iter(draws)

    @contextmanager
    def on(self) -> Iterator[None]:
        with super().on(), _BiasInTheInputsType():
            yield

    def widened(self, tensor: Tensor) -> Tensor:
        """A new leaf, if it is narrower."""
        wide = _as_type(tensor.detach(), self.dtype)
        return tensor if wide.dtype == tensor.dtype else wide.requires_grad_(tensor.requires_grad)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        given = args, kwargs
        if _draws(func, args, kwargs):
            drawn_by, dtypes = next(self._draws, (None, []))
            if drawn_by is not func or len(dtypes) != sum(map(bool, map(_float_type, tree_leaves(given)))):
                raise RuntimeError(f"{func} draws other random numbers in {self.dtype}")
            narrow = iter(dtypes)
            args, kwargs = tree_map(lambda v: _cast(v, next(narrow)) if _float_type(v) else v, given)
        else:
            args, kwargs = tree_map(lambda value: _as_type(value, self.dtype), given)
        result = func(*args, **kwargs)
        if not func._schema.is_mutable:
            return tree_map(lambda value: _as_type(value, self.dtype), result)
        originals = {}
        for original, copy in zip(_written(func, *given), _written(func, args, kwargs), strict=True):
            originals[id(copy)] = original if copy is original else original.copy_(copy)
        return tree_map(lambda value: originals.get(id(value), value), result)


def _draws(func: Any, args: Any, kwargs: Any) -> bool:
    """Attention has the tag whether or not it has dropout."""
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return False
    for index, argument in enumerate(func._schema.arguments):
        if argument.name == "dropout_p":
            return bool(args[index] if index < len(args) else kwargs.get("dropout_p"))
    return True


def _written(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    values = [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _float_type(value: Any) -> torch.dtype | None:
    """Of a plain tensor, or a type itself. Eight bits are a way to store weights, and not to compute."""
    dtype = value.dtype if type(value) in (Tensor, torch.nn.Parameter) else value
    is_float = isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize > 1
    return dtype if is_float else None


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if isinstance(value, Tensor) else dtype


def _as_type(value: Any, wide: torch.dtype, always_copied: bool = False) -> Any:
    if (dtype := _float_type(value)) and dtype.itemsize < wide.itemsize:
        return _cast(value, wide)
    return value.clone() if always_copied and isinstance(value, Tensor) else value


def _half_a_digit_away(value: Any) -> Any:
    """Nothing is wider than float64. An element that float32 can hold is taken to be exact."""
    if not (isinstance(value, Tensor) and _float_type(value) == torch.float64 and _are_alike(value, value)):
        return value
    return value.where(value == value.float(), value * (1 + torch.finfo(torch.float64).eps))


def _are_alike(rounded: Tensor, exact: Any) -> bool:
    is_dense = rounded.layout is torch.strided and not (rounded.is_nested or rounded.is_meta)
    return is_dense and isinstance(exact, Tensor) and exact.shape == rounded.shape


def writes_so_far(tensor: Tensor) -> int:
    """Autograd's count, which misses a write through `.data` or NumPy."""
    return 0 if tensor.is_inference() else tensor._version
