"""Noting what a graph holds, in the source's own names, before a backend rewrites it."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn

from compile_explorer.runtime.calls import AppliedRegion
from compile_explorer.runtime.compiling.explain import as_written
from compile_explorer.runtime.graph import Graph
from compile_explorer.runtime.kernels.listing import GraphNode
from compile_explorer.torch_private import compilers, support

_MOST_SHAPES = 4
_BOUND_MODULE = re.compile(r"\.forward(?:\.__wrapped__)*\.__self__")
"""How Dynamo gets from a linked block, through our wrapper, back to that block."""


@contextmanager
def following_kernels(
    graph: Graph,
    traced: fx.GraphModule,
    region: AppliedRegion,
    sources: list[str],
    module: str = "",
) -> Iterator[None]:
    """Around a backend's call. `sources` has an expression for each input; `module` is the graph's, in the region."""

    names = region.argument_names
    if isinstance(region.identity(), nn.Module) and names[:1] == region.forward_code[-1].co_varnames[:1]:
        names = ("self", *names[1:])  # Whatever its `forward` calls it.

    def plainly(expression: str) -> str:
        text = _BOUND_MODULE.sub("", as_written(expression, names))
        return re.sub(rf"^self\.{re.escape(module)}(?=\.|$)", "self", text) if module else text

    inputs = dict(zip(traced.graph.find_nodes(op="placeholder"), map(plainly, sources), strict=True))
    nodes = dict(_walk(traced, inputs, plainly))
    graph.nodes = tuple(nodes.values())
    graph.serves = f"{_shapes(inputs)}; {_mode(graph.device, region.identity())}"
    # Another backend may give Inductor two alike parts of this graph, and the second would get the first's lines.
    followed = list(nodes) if graph.backend == "inductor" else []
    steps = [_callee(node) if node.op.startswith("call") else node.op for node in followed]
    graph.digest = hashlib.sha256(repr(steps).encode()).hexdigest()[:8]
    with ExitStack() as stack:
        stack.enter_context(compilers.recording_generated_code(graph.generated_code))
        if graph.backend not in ("eager", "aot_eager") and not support.why_unusable("provenance"):
            from compile_explorer.torch_private import provenance

            has_file = region.context.loaded_file is not None
            stack.enter_context(provenance.marking(followed, graph.digest, takes_any_entry=has_file))
        yield


def _walk(
    traced: fx.GraphModule, inputs: Mapping[fx.Node, str], plainly: Callable[[str], str], indent: str = ""
) -> Iterator[tuple[fx.Node, GraphNode]]:
    """The body of a checkpoint or a branch is indented, under its name."""

    def shown(value: Any) -> str:
        return repr(fx.map_arg(value, lambda node: _Name(inputs.get(node, node.name))))

    for node in traced.graph.nodes:
        text = inputs.get(node, node.name)
        text += f": {kind}" if (kind := _kind(node.meta.get("example_value"))) else ""
        body = getattr(traced, str(node.target), None) if node.op == "get_attr" else None
        if node.op == "output":
            text = f"return {shown(node.args[0])}"
        elif isinstance(body, fx.GraphModule):
            text = f"def {node.name}:"
        elif node.op.startswith("call"):
            given = [*map(shown, node.args), *(f"{key}={shown(value)}" for key, value in node.kwargs.items())]
            owner = f"{given.pop(0)}." if node.op == "call_method" else ""
            text += f" = {owner}{_callee(node)}({', '.join(given)})"
        path, _ = next(reversed((node.meta.get("nn_module_stack") or {}).values()), ("", None))
        owner, _, module = plainly(path).partition(".")
        stack_trace = (
            node.op.startswith("call") and node.stack_trace
        ) or ""  # An input has its first user's.
        yield node, GraphNode(node.name, indent + text, stack_trace, module * (owner == "self"))
        if isinstance(body, fx.GraphModule):
            yield from _walk(body, {}, plainly, f"{indent}    ")


class _Name(str):
    __slots__ = ()
    __repr__ = str.__str__


def _callee(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "call")


def _kind(example: Any) -> str:
    """A size that may vary is a symbol, such as s0."""
    if isinstance(example, Tensor):
        sizes = "nested" if example.is_nested else ", ".join(map(str, example.shape))
        return f"{str(example.dtype).removeprefix('torch.')}[{sizes}]"
    return str(example) if isinstance(example, torch.SymInt) else ""


def _shapes(inputs: Mapping[fx.Node, str]) -> str:
    """Of the tensors that it is given, and not of its own weights and buffers."""
    examples = ((name, node.meta.get("example_value")) for node, name in inputs.items())
    given = [
        f"{name}: {_kind(example)}"
        for name, example in examples
        if isinstance(example, Tensor) and not (isinstance(example, nn.Parameter) or name.startswith("self."))
    ]
    return ", ".join(given[:_MOST_SHAPES] + ["…"] * (len(given) > _MOST_SHAPES)) or "its own tensors"


def _mode(device: torch.device, target: object) -> str:
    gradients = "with gradients" if torch.is_grad_enabled() else "without gradients"
    words = [f"on {device}", "in inference mode" if torch.is_inference_mode_enabled() else gradients]
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        words.append(f"under autocast to {str(torch.get_autocast_dtype(device.type)).removeprefix('torch.')}")
    if isinstance(target, nn.Module):
        words.append("built in train()" if target.training else "built in eval()")
    return ", ".join(words)
