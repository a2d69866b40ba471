"""The operators that ONNX Runtime is trusted with, and how others are put in their terms.

Some of the exporter's translations drop an argument or a special value, so only those that a test holds against eager
are used. The rest are decomposed, or refused.
"""

import math
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import core_aten_decompositions

_aten = torch.ops.aten
_WHOLE_QUOTIENT = torch.ops.prims.div.default
_MOVING = """
    _to_copy _unsafe_view alias as_strided cat clone constant_pad_nd embedding expand flip gather index
    index_put index_select masked_fill permute repeat select select_scatter slice slice_scatter split_with_sizes
    squeeze.default transpose tril triu unsqueeze view where
"""
_MAKING = "arange full full_like scalar_tensor"
_ELEMENTWISE = """
    abs add bitwise_and bitwise_not bitwise_or ceil clamp cos div.Scalar div.Tensor eq erf exp floor fmod ge gelu gt
    hardtanh isinf isnan le leaky_relu log logical_and logical_not logical_or lt maximum minimum mul ne neg pow
    reciprocal relu remainder round.default rsqrt sigmoid sin softplus sqrt sub tanh
"""
_REDUCING = "_log_softmax _softmax amax amin any argmax argmin cumsum mean sum"
_LAYERS = """
    _native_batch_norm_legit_no_training addmm avg_pool2d bmm convolution max_pool2d_with_indices mm native_group_norm
    native_layer_norm
"""
ALLOWED = frozenset(" ".join((_MOVING, _MAKING, _ELEMENTWISE, _REDUCING, _LAYERS)).split())
"""Each with all its overloads, or with the one that is named."""


class _Thread(threading.local):
    is_rewriting = False


_thread = _Thread()


def names_of(operator: Any) -> set[str]:
    return {operator.__name__, operator.__name__.partition(".")[0]}


def why_not_allowed(node: fx.Node) -> str:
    operator = node.target
    if not isinstance(operator, torch._ops.OperatorBase) or str(operator).startswith("aten.sym_"):
        return ""
    is_whole = isinstance(value := node.meta.get("val"), Tensor) and not value.is_floating_point()
    if operator is _aten.avg_pool2d.default and any(node.args[6:]):
        what = f"{operator} with divisor_override"
    elif is_whole and "pow" in names_of(operator):
        what = f"{operator} of whole numbers"
    elif is_whole and "arange" in names_of(operator) and any(type(end) is float for end in node.args):
        what = f"{operator} from fractions to whole numbers"
    elif _is_allowed(operator) or operator is _WHOLE_QUOTIENT:
        return ""
    else:
        what = str(operator)
    return f"ONNX's form of {what} is not known to give eager's result"


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """A random operator stays, so that it is refused as one."""
    found = {
        operator: function
        for operator, function in core_aten_decompositions().items()
        if not (_is_allowed(operator) or torch.Tag.nondeterministic_seeded in operator.tags)
    }
    own: dict[Any, Callable[..., Any]] = {
        _aten._scaled_dot_product_flash_attention_for_cpu.default: partial(_once, _attention),
        _aten.squeeze.dims: _squeeze,
        _aten.squeeze.dim: lambda x, dim: _squeeze(x, [dim]),
        _aten.t.default: lambda x: x.transpose(0, 1) if x.ndim == 2 else x.view(x.shape),
        _aten.copy.default: lambda x, source, *_: source.to(x.dtype).expand(x.shape).clone(),
        _aten.sign.default: lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
        _aten.pow.Tensor_Scalar: lambda x, power: x.sqrt() if power == 0.5 else x**power,
        _aten.div.Tensor_mode: _rounded_quotient,
        _aten.floor_divide.default: partial(_rounded_quotient, rounding_mode="floor"),
        _aten.linalg_vector_norm.default: _length,
        _aten.max.default: torch.amax,
        _aten.min.default: torch.amin,
        _aten.embedding.default: lambda table, ids, *_: _aten.embedding(table, _checked(ids, table.size(0))),
        _aten.index_select.default: lambda x, dim, ids: x.index_select(dim, _checked(ids, x.size(dim))),
        _aten.gather.default: lambda x, dim, ids, **_: x.gather(dim, _checked(ids, x.size(dim))),
        _aten.max.dim: partial(_with_position, torch.amax, torch.argmax),
        _aten.min.dim: partial(_with_position, torch.amin, torch.argmin),
    }
    own |= {each.default: partial(_extreme, each) for each in (_aten.amax, _aten.amin)}
    own |= {each.default: partial(_position, each) for each in (_aten.argmax, _aten.argmin)}
    return found | {
        op: partial(_once, function) if _is_allowed(op) else function for op, function in own.items()
    }


def dimension_order(example: Tensor) -> list[int]:
    """From the outermost in memory to the innermost. Unlike `Tensor.dim_order`, it guards on no size."""
    strides = [size if type(size) is int else size.node.hint for size in example.stride()]  # type: ignore[attr-defined]
    return sorted(range(example.ndim), key=lambda dimension: -strides[dimension])


def _is_allowed(operator: Any) -> bool:
    return getattr(operator, "namespace", "") == "aten" and not ALLOWED.isdisjoint(names_of(operator))


def _once(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For a decomposition that uses the operator that it replaces."""
    if _thread.is_rewriting:
        return NotImplemented
    _thread.is_rewriting = True
    try:
        return function(*args, **kwargs)
    finally:
        _thread.is_rewriting = False


def _checked(ids: Tensor, size: int) -> Tensor:
    """ONNX counts a negative index from the end. One past the end fails there, and eager then raises its own error."""
    return ids.masked_fill(ids < 0, size)


def _extreme(operator: Any, x: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
    """ONNX Runtime skips a NaN."""
    dim = dim or list(range(x.ndim))
    found: Tensor = operator(x, dim, keepdim)
    if not x.is_floating_point():
        return found
    return found.masked_fill(x.isnan().to(x.dtype).amax(dim, keepdim) > 0, math.nan)


def _position(operator: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    found: Tensor = operator(x, dim, keepdim)
    if not x.is_floating_point():
        return found
    is_nan = x.isnan().to(x.dtype)
    return torch.where(
        is_nan.amax(list(range(x.ndim)) if dim is None else dim, keepdim) > 0,
        is_nan.argmax(dim, keepdim),
        found,
    )


def _with_position(
    extreme: Any, position: Any, x: Tensor, dim: int, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return extreme(x, dim, keepdim), position(x, dim, keepdim)


def _length(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if order != 2 or dtype or x.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    return (x * x).sum(dim, keepdim).sqrt()


def _squeeze(x: Tensor, dims: list[int]) -> Tensor:
    dropped = {dim % x.ndim for dim in dims if x.ndim and x.size(dim) == 1}
    return x.view([size for dim, size in enumerate(x.shape) if dim not in dropped])


def _rounded_quotient(x: Tensor, y: Any, *, rounding_mode: str | None) -> Any:
    """Only of whole numbers, rounded down. ONNX rounds towards zero."""
    dtype = torch.result_type(x, y)
    if rounding_mode != "floor" or dtype.is_floating_point:
        return NotImplemented
    divisor = y.to(dtype) if isinstance(y, Tensor) else torch.scalar_tensor(y, dtype=dtype, device=x.device)
    x, divisor = torch.broadcast_tensors(x.to(dtype), divisor)
    quotient = _WHOLE_QUOTIENT(x, divisor)
    return quotient - ((quotient * divisor != x) & ((x < 0) != (divisor < 0))).to(dtype)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Torch's own decomposition tests every score for a row that is all masked. This tests only each row's largest."""
    batch, heads, length, depth = query.shape
    # Heads that share a key are rows of one product, so that keys and values need no copies.
    scaled = query * (depth**-0.5 if scale is None else scale)
    scores = scaled.reshape(batch, key.size(1), -1, depth) @ key.transpose(-2, -1)
    scores = scores.reshape(batch, heads, length, key.size(2))
    if is_causal:
        is_later = (
            torch.arange(key.size(2), device=key.device) > torch.arange(length, device=key.device)[:, None]
        )
        scores = scores.masked_fill(is_later, -math.inf)
    if attn_mask is not None:
        scores = scores + attn_mask
    weighed = scores.softmax(-1).reshape(batch, key.size(1), -1, key.size(2)) @ value
    output = weighed.reshape(batch, heads, length, value.size(-1))
    if attn_mask is not None:
        output = output.masked_fill(scores.amax(-1, keepdim=True) == -math.inf, 0.0)
    # The kernel's output is laid out like its query, and the views that follow count on that.
    order = dimension_order(query)
    laid_out = output.permute(order).contiguous().permute([order.index(at) for at in range(4)])
    return laid_out, output.new_zeros(batch, heads, length)
