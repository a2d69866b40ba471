"""Outputs of a graph from which it also computes other outputs.

What those others send back stays inside the compiled backward. A hook or `retain_grad` on such an output would get only
a part of its gradient, and a hook that scales it would leave the weights' gradients wrong.
This can go when torch handles or refuses such hooks itself: https://github.com/pytorch/pytorch/issues/91468
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compile_explorer.errors import PlanError
from compile_explorer.torch_private.autograd.activation_hooks import HOOKED


@dataclass(frozen=True)
class InnerOutput:
    position: int
    number: int
    """Among the gradients that come into the graph's node."""
    dependents: frozenset[int]
    """The numbers of the outputs that are computed from it."""
    source: str


Watched = list[tuple[InnerOutput, "weakref.ref[Tensor]"]]


def watched(inner: Sequence[InnerOutput], outputs: Sequence[Any]) -> Watched:
    return [(each, weakref.ref(outputs[each.position])) for each in inner]


def refuse_partial_gradients(outputs: Watched, incoming: Sequence[Tensor | None]) -> None:
    """Call it from a hook on the graph's node."""
    node: Any = torch._C._current_autograd_node()
    hooked = () if node is None else node.metadata.get(HOOKED, ())
    for output, alive in outputs:
        is_read = output.number in hooked or ((tensor := alive()) is not None and tensor.retains_grad)
        if is_read and any(incoming[number] is not None for number in output.dependents):
            raise PlanError(
                f"A hook or retain_grad() would get only a part of the gradient of the tensor made at {output.source}, "
                "since its compiled graph goes on to compute other results from it. Leave the module that makes it "
                "eager with plan.eager(...), or run this step in `with applied.paused():`."
            )
