"""A few convolutions among eager code, where turning to channels last and back costs more than it gains.

This can go when Inductor weighs the cost of converting a graph's inputs, weights and outputs.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor

from compile_explorer.torch_private.compilers import Compiler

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
            if _is_pointwise(node):
                _replace_by_product(node)
                module.recompile()
        return inductor(module, inputs)  # type: ignore[no-any-return]

    return compile_graph


def convolution_arguments(node: fx.Node) -> dict[str, Any]:
    return _DEFAULTS | dict(zip(("input", "weight", *_DEFAULTS), node.args, strict=False)) | node.kwargs


def _is_pointwise(node: fx.Node) -> bool:
    given = convolution_arguments(node)
    examples = [each.meta.get("example_value") for each in (node, given["input"], given["weight"])]
    return (
        all(type(each) is FakeTensor and each.dtype is torch.float32 and each.ndim == 4 for each in examples)
        and all(each.layout is torch.strided and each.is_contiguous() for each in examples)
        and all(type(size) is int and size == 1 for size in (*examples[2].shape[2:], given["groups"]))
        and given["stride"] in (1, (1, 1), [1, 1])
        and given["padding"] in (0, (0, 0), [0, 0], "valid", "same")
    )


def _replace_by_product(node: fx.Node) -> None:
    """For a convolution, oneDNN would reorder the image, the weight and the result. A product needs none of that."""
    graph, given = node.graph, convolution_arguments(node)

    def call(function: Callable[..., Any], *arguments: Any) -> fx.Node:
        with graph.inserting_before(node):
            new = graph.call_function(function, arguments)
        new.meta = {key: value for key, value in node.meta.items() if key != "example_value"}
        return new

    batch, height, width = (call(torch.ops.aten.sym_size.int, given["input"], at) for at in (0, 2, 3))
    weights = call(torch.broadcast_to, call(torch.flatten, given["weight"], 1), (batch, -1, -1))
    product = call(torch.bmm, weights, call(torch.flatten, given["input"], 2))
    result = call(torch.unflatten, product, 2, (height, width))
    bias = call(torch.reshape, given["bias"], (-1, 1, 1)) if given["bias"] else None
    result = call(torch.add, result, bias) if bias else call(torch.clone, result)  # Eager's is no view.
    result.meta = node.meta
    node.replace_all_uses_with(result)
    graph.erase_node(node)
