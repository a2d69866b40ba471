"""Walking autograd's graph."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

Edge = tuple[Any, int]
"""A node, and which of its forward's outputs the gradient is for."""


def next_number() -> int:
    """Each thread numbers the nodes that it makes."""
    return torch.autograd._get_sequence_nr()


def needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def edge_of(value: Any) -> Edge | None:
    if not needs_gradient(value):
        return None
    return (value.grad_fn, value.output_nr) if value.grad_fn else (get_gradient_edge(value).node, 0)


def edges_behind(start: Iterable[Edge | None], goes_past: Callable[[Edge], bool]) -> Iterator[Edge]:
    waiting = [edge for edge in start if edge and edge[0] is not None]
    seen = set(waiting)
    while waiting:
        yield (edge := waiting.pop())
        for following in edge[0].next_functions if goes_past(edge) else ():
            if following[0] is not None and following not in seen:
                seen.add(following)
                waiting.append(following)


def edges_into_compiled(value: Any, made: Collection[int]) -> list[Edge]:
    """`value` may be a view or a copy of what the compiled graph gave. `made` numbers the nodes of its call."""
    edges = edges_behind(
        [edge_of(value)], lambda edge: edge[0]._sequence_nr() in made and not is_compiled(edge[0])
    )
    return [edge for edge in edges if is_compiled(edge[0]) and edge[0]._sequence_nr() in made]


def is_compiled(node: Any) -> bool:
    return type(node).__name__ in ("CompiledFunctionBackward", "ThunderFunctionBackward")
