"""A few convolutions among eager code, where turning to channels last and back costs more than it gains.

This can go when Inductor weighs the cost of converting a graph's inputs, weights and outputs.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor

from compile_explorer.torch_private.compilers import Compiler
from compile_explorer.torch_private.linking.examples import example

_FEW_CONVOLUTIONS = 8
_DEFAULTS = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}


def keeping_them(inductor: Any, traced: fx.GraphModule) -> Compiler:
    convolutions = sum(node.target is torch.conv2d for node in traced.graph.nodes)
    if not 0 < convolutions <= _FEW_CONVOLUTIONS or inductor.config.get("layout_optimization"):
        return inductor  # type: ignore[no-any-return]
    inductor = copy.copy(inductor)
    inductor.config = inductor.config | {"layout_optimization": False}

    def compile_graph(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        for node in module.graph.find_nodes(op="call_function", target=torch.conv2d):
            if _is_quicker_as_product(node):
                _replace_by_product(node)
        module.recompile()
        return inductor(module, inputs)  # type: ignore[no-any-return]

    return compile_graph


def convolution_arguments(node: fx.Node) -> dict[str, Any]:
    """With a number for each side, where one stood for both."""
    given: dict[str, Any] = _DEFAULTS | dict(zip(("input", "weight", *_DEFAULTS), node.args, strict=False))
    given |= node.kwargs
    for name in ("stride", "padding", "dilation"):
        values = given[name] if isinstance(given[name], tuple | list) else [given[name]]
        given[name] = values[0], values[-1]
    return given


def is_pointwise(node: fx.Node) -> bool:
    given = convolution_arguments(node)
    return (
        all(
            type(size) is int and size == 1 for size in (*example(given["weight"]).shape[2:], given["groups"])
        )
        and given["stride"] == (1, 1)
        and given["padding"] == (0, 0)
    )


def unfolding(node: fx.Node) -> tuple[Any, ...]:
    """The arguments with which `F.unfold` turns a convolution into a product."""
    given = convolution_arguments(node)
    window = tuple(example(given["weight"]).shape[2:])
    return given["input"], window, given["dilation"], given["padding"], given["stride"]


def _is_quicker_as_product(node: fx.Node) -> bool:
    """Where the image needs no unfolding, or is then still smaller than it or the weight was."""
    given = convolution_arguments(node)
    nodes = node, given["input"], given["weight"]
    result, _, weight = fakes = [example(each) for each in nodes]
    if not (all(map(is_float32, nodes)) and all(fake.ndim == 4 and fake.is_contiguous() for fake in fakes)):
        return False
    if is_pointwise(node):
        return True
    geometry = *given["dilation"], *given["padding"], *given["stride"], given["groups"]
    if (
        not all(type(size) is int for size in (*result.shape, *weight.shape, *geometry))
        or given["groups"] > 1
    ):
        return False
    return bool(weight.shape[2:] == (1, 1) or result.numel() <= len(weight) ** 2)


def is_float32(node: Any) -> bool:
    """And a plain tensor on the CPU. Under autocast, a product's result is not."""
    value = example(node)
    is_plain = type(value) is FakeTensor and value.layout is torch.strided and not value.is_nested
    return is_plain and value.dtype is torch.float32 and value.device.type == "cpu"


def _replace_by_product(node: fx.Node) -> None:
    """For a convolution, oneDNN would reorder the image, the weight and the result. A product needs none of that."""
    graph, given = node.graph, convolution_arguments(node)

    def call(function: Callable[..., Any], *arguments: Any) -> fx.Node:
        with graph.inserting_before(node):
            new = graph.call_function(function, arguments)
        new.meta = {key: value for key, value in node.meta.items() if key != "example_value"}
        return new

    if is_pointwise(node):
        batch, *sides = (call(torch.ops.aten.sym_size.int, given["input"], at) for at in (0, 2, 3))
        columns = call(torch.flatten, given["input"], 2)
    else:
        batch, _, *sides = example(node).shape
        columns = call(F.unfold, *unfolding(node))
    weights = call(torch.broadcast_to, call(torch.flatten, given["weight"], 1), (batch, -1, -1))
    result = call(torch.unflatten, call(torch.bmm, weights, columns), 2, sides)
    bias = call(torch.reshape, given["bias"], (-1, 1, 1)) if given["bias"] else None
    result = call(torch.add, result, bias) if bias else call(torch.clone, result)  # Eager's is no view.
    result.meta = node.meta
    node.replace_all_uses_with(result)
    graph.erase_node(node)
