"""The kinds of work that a step is split into, and which operator or GPU kernel is of which."""

import json
import re
from collections.abc import Mapping
from functools import cache
from math import prod
from typing import Any, Literal, get_args

from compile_explorer.present.document import Stacks
from compile_explorer.present.wording import duration_ms

WorkKind = Literal["products", "convolutions", "attention", "elementwise", "copies", "overhead"]
Parts = dict[WorkKind, float]
"""Milliseconds by kind."""
KINDS: tuple[WorkKind, ...] = get_args(WorkKind)
LIBRARY = KINDS[:3]
"""These run in a library's kernels, which Inductor calls as eager does."""
NAMES: dict[WorkKind, str] = {
    "products": "matrix products",
    "convolutions": "convolutions",
    "attention": "attention",
    "elementwise": "elementwise work and norms",
    "copies": "copies",
    "overhead": "Python and launches",
}
_HIGHEST_CEILING = 100

# The first that matches counts. Wrappers such as `linear` and `matmul` only call one of these.
_OPERATORS: dict[WorkKind, str] = {
    "attention": r".*::(.*(flash|efficient|cudnn|fused)_attention.*|.*flash_attn.*|.*attention_math_for_mps)",
    "convolutions": r".*::(.*convolution.*|q?conv\dd_.*|qconv.*)|quantized::conv.*",
    "products": r"aten::((add|b|addb|badd)?mm|(add)?mv|v?dot)_?|.*::_.*_mm(_.*)?|aten::_addmm_activation"
    r"|(mkl|mkldnn|onednn|quantized)::.*linear.*|aten::(mkldnn_linear|(mkldnn|_cudnn|miopen)_rnn).*|generated::product",
    "copies": r"aten::(_?(copy|cat|stack|index|index_put|index_put_impl|index_copy|index_select|gather|fill|zero"
    r"|repeat|roll|flip|constant_pad_nd|foreach_copy)_?)",
    "overhead": r"aten::_?(.*view.*|as_strided_?|t|transpose|permute|expand(_as)?|reshape.*|(un)?squeeze_?|slice|select"
    r"|narrow|(un)?flatten|(unsafe_)?(split.*|chunk)|unbind|alias|detach_?|(new_)?empty.*|resize_|resolve_.*|lift_fresh"
    r"|to|to_copy|type_as|contiguous|clone|item|local_scalar_dense|is_nonzero|result_type|numpy_T|linear|matmul|einsum"
    r"|conv(_transpose)?\dd|scaled_dot_product_attention|embedding|dropout|layer_norm|batch_norm.*index|batch_norm)",
    "elementwise": r"(?!autograd|torch)\w+::.*",
}
# A replayed CUDA graph and Inductor's own kernels have no operator above them.
_KERNELS: dict[WorkKind, str] = {
    "elementwise": r"triton_(poi|red|per|for|spl)_.*",
    "attention": r".*(flash|fmha|attention|sdpa).*",
    "convolutions": r".*(convol|conv\dd|fprop|dgrad|wgrad).*",
    "products": r"triton_tem_.*|.*(gemm|gemv|cutlass|nvjet|cublas).*",
    "copies": r".*(memcpy|memset|copy).*",
}


@cache
def kind_of_operator(name: str) -> WorkKind:
    return next((kind for kind, pattern in _OPERATORS.items() if re.fullmatch(pattern, name)), "overhead")


@cache
def kind_of_kernel(name: str) -> WorkKind:
    found = (kind for kind, pattern in _KERNELS.items() if re.fullmatch(pattern, name, re.IGNORECASE))
    return next(found, "elementwise")


def flops_of(name: str, arguments: Mapping[str, Any]) -> float | None:
    """Of a product or a convolution, from what the profiler has recorded of it. None for one without a formula."""
    shapes, values = arguments.get("Input Dims"), arguments.get("Concrete Inputs")
    operator = name.removeprefix("aten::").rstrip("_")
    if not shapes:
        return None
    if operator in ("mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"):
        left, right = shapes[1:3] if "add" in operator else shapes[:2]
        return float(2 * prod(left) * (right[-1] if len(right) > 1 else 1))
    if operator == "convolution" and values:
        image, weight = shapes[:2]
        # One number serves for all dimensions.
        lists = (json.loads(text) * len(image) for text in values[3:6])
        sides = zip(image[2:], weight[2:], *lists, strict=False)
        output = [(size + 2 * pad - gap * (k - 1) - 1) // stride + 1 for size, k, stride, pad, gap in sides]
        return float(2 * image[0] * prod(image[2:] if values[6] == "True" else output) * prod(weight))
    if operator == "convolution_backward" and values:
        gradient, image, weight = shapes[:3]
        wanted = values[-1].strip("[]").split(", ")[:2].count("True")
        places = prod((image if values[7] == "True" else gradient)[2:])
        return float(2 * wanted * image[0] * places * prod(weight))
    return None


def total_ms(parts: Parts) -> float:
    return sum(parts.values())


def library_ms(parts: Parts) -> float:
    return sum(parts[kind] for kind in LIBRARY)


def removable_ms(parts: Parts) -> float:
    """What fusing and removing overhead can shorten."""
    return total_ms(parts) - library_ms(parts)


def ceiling_of(step_ms: float, saved_ms: float) -> float:
    return step_ms / max(step_ms - saved_ms, step_ms / _HIGHEST_CEILING)


def scaled_to(parts: Parts, ms: float) -> Parts:
    return {kind: parts[kind] * ms / (total_ms(parts) or 1) for kind in KINDS}


def library_in_words(parts: Parts) -> str:
    """Such as "matrix products and attention"."""
    names = [NAMES[kind] for kind in LIBRARY if parts[kind]]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]])) or "library kernels"


def stacks_of(bars: Mapping[str, Parts | None]) -> Stacks:
    rows = {label: [parts[kind] for kind in KINDS] for label, parts in bars.items() if parts}
    return Stacks(list(NAMES.values()), rows, duration_ms)
