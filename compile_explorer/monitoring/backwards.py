"""Which forwards still wait for their backward.

A hook on a forward's outputs tells. Only autograd's graph holds it, so a dropped graph is not waited for.
"""

import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import chain, islice
from typing import Any

from torch import Tensor, nn

from compile_explorer.monitoring.step import Step
from compile_explorer.torch_private import modes
from compile_explorer.torch_private.enclosing import never_compile

_KEPT_FORWARDS = 64
_MOST_OUTPUTS, _MOST_LEVELS, _MOST_PARTS = 8, 5, 64


class _Forward:
    """Autograd's graph alone holds it, as a hook, so it is gone once no backward can come."""

    __slots__ = ("__weakref__", "backwards", "is_done", "step")

    def __init__(self, backwards: "Backwards", step: Step) -> None:
        self.backwards, self.step, self.is_done = backwards, step, False

    def __call__(self, gradients: object) -> None:
        self.is_done = not modes.backward_keeps_graph()
        self.backwards.has_seen_one = True
        self.step.kind = "train"


never_compile(_Forward.__call__)


class Backwards:
    def __init__(self) -> None:
        self.has_seen_one = False
        self._forwards: deque[weakref.ref[_Forward]] = deque(maxlen=_KEPT_FORWARDS)

    def expect(self, output: Any, step: Step) -> None:
        forward, room = _Forward(self, step), _MOST_OUTPUTS
        for tensor in _tensors(output):
            if (node := tensor.grad_fn) is not None:
                node.register_prehook(forward)
                if not (room := room - 1):
                    break
        if room < _MOST_OUTPUTS:
            self._forwards.append(weakref.ref(forward))

    def is_one_due(self) -> bool:
        forwards = [each() for each in list(self._forwards)]
        # A program that drops a graph and has never run a backward only lacks a `torch.no_grad()`.
        if None in forwards and not self.has_seen_one:
            return False
        return any(forward and not forward.is_done for forward in forwards)

    def forget(self) -> None:
        self._forwards.clear()


def _tensors(output: Any) -> list[Tensor]:
    """The outermost that have a gradient, in containers or any object, such as a distribution."""
    if isinstance(output, dict):
        # Each hook costs microseconds, and a Hugging Face loss leads back through the logits.
        logits = output.get("logits")
        if isinstance(logits, Tensor) and logits.requires_grad and len(output) <= 3 and "loss" in output:
            return [logits]
    level = [output]
    for _ in range(_MOST_LEVELS):
        if found := [value for value in level if isinstance(value, Tensor) and value.requires_grad]:
            return found
        level = [part for value in level for part in islice(_parts(value), _MOST_PARTS)][:_MOST_PARTS]
    return []


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict | Mapping):
        return value.values()
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, Tensor | nn.Module | type):
        return ()
    slots = (getattr(value, name, None) for name in getattr(value, "__slots__", ()))
    return chain(getattr(value, "__dict__", {}).values(), slots)
