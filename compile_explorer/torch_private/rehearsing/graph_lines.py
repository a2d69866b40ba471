"""Finding in a graph what keeps it from being recorded, and the user's lines for that."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, fx

_WAIT_FOR_THE_CARD = {
    # By torch.linalg's docs. The first is how inv, solve, cholesky, lu_factor and ldl_factor do it.
    *("_linalg_check_errors", "_linalg_svd", "linalg_pinv", "_linalg_eigh", "linalg_eig", "_linalg_eigvals"),
    # By ATen's source: two check for errors inside, and one reads a norm on the host.
    *("linalg_lstsq", "cholesky_inverse", "linalg_matrix_exp"),
}
"""They have no `cudagraph_unsafe` tag. Each can go once all supported versions of torch leave it out of a recording."""


def waiting_operators(graph: fx.Graph) -> Iterator[tuple[str, str]]:
    """The name and the stack trace of each operator that synchronises the card with the host."""
    for node in graph.nodes:
        operator = node.args[1] if node.target is torch.ops.higher_order.with_effects else node.target
        if not isinstance(operator, torch._ops.OpOverload) or operator.namespace != "aten":
            continue
        waits = operator.overloadpacket.__name__ in _WAIT_FOR_THE_CARD or node.kwargs.get("check_errors")
        if waits and any(getattr(each.meta.get("val"), "is_cuda", False) for each in node.all_input_nodes):
            yield str(operator), stack_traces([node])[0]


def float_uses(dynamo_graph: fx.Graph) -> list[str]:
    """The stack traces of what uses a Python float that changes. Inductor's graph has lost them."""
    inputs = dynamo_graph.find_nodes(op="placeholder")
    wrapped = (node for node in inputs if getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False))
    items = (user for node in wrapped for user in node.users if user.target == "item")
    uses = [user for item in items for user in item.users]
    return stack_traces(uses) if uses else []


def is_wrapped_float(node: fx.Node) -> bool:
    """Whether an input has the form in which Dynamo passes such a float."""
    value = node.meta.get("val")
    return isinstance(value, Tensor) and (value.dim(), value.is_cpu, value.dtype) == (0, True, torch.float64)


def inputs_behind(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    waiting = list(nodes)
    seen = set(waiting)
    for node in waiting:
        waiting += (each for each in node.all_input_nodes if each not in seen)
        seen.update(node.all_input_nodes)
    return [node for node in waiting if node.op == "placeholder"]


def stack_traces(nodes: Sequence[fx.Node]) -> list[str]:
    """A copy that Inductor has put in has none of its own, and gets those of its users."""
    waiting, seen = list(nodes), set(nodes)
    for node in waiting:
        if not node.stack_trace:
            waiting += (user for user in node.users if user not in seen)
            seen.update(node.users)
    return list(dict.fromkeys(node.stack_trace for node in waiting if node.stack_trace)) or [""]
