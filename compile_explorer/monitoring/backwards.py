"""Which forwards still wait for their backward.

Each forward leaves a token on its outputs' nodes. Only autograd's graph holds that, so a dropped graph is not waited
for. A hook tells when the backward comes, but costs as much as all the rest of a step's recording. So a training loop
that lets go of its graphs gets none, and its last graph is only looked at once a plan is waiting.
"""

import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain, islice
from threading import get_ident
from typing import Any

from torch import Tensor, nn

from compile_explorer.monitoring.step import Step
from compile_explorer.torch_private import modes
from compile_explorer.torch_private.autograd.live_graphs import is_freed, live_nodes
from compile_explorer.torch_private.enclosing import never_compile

_KEPT_FORWARDS = 64
_MOST_OUTPUTS, _MOST_LEVELS, _MOST_PARTS = 8, 5, 64


class _Forward:
    __slots__ = ("__weakref__", "is_done")
    is_done: bool | None
    """None until it has a hook, or has been looked at."""


class Backwards:
    def __init__(self) -> None:
        self.has_seen_one = False
        self._forwards: deque[weakref.ref[_Forward]] = deque(maxlen=_KEPT_FORWARDS)

    def expect(self, output: Any, step: Step, is_plan_waiting: bool) -> None:
        # A Hugging Face loss leads back through the logits.
        has_logits = isinstance(output, dict) and len(output) <= 3 and "loss" in output
        main = output.get("logits") if has_logits else output
        node: Any = main.grad_fn if isinstance(main, Tensor) else None
        nodes = [node] if node else _nodes(output)
        if not nodes:
            return
        forward, forwards = _Forward(), self._forwards
        forward.is_done = None
        # A loop's `loss` holds the graph before this one until it is assigned again.
        lets_go = len(forwards) > 1 and forwards[-2]() is None
        for node in nodes:
            if lets_go and self.has_seen_one and step.kind == "train" and not is_plan_waiting:
                node.metadata[forward] = get_ident()
            else:
                self._hook(node, forward, step)
        forwards.append(weakref.ref(forward))

    def is_one_due(self) -> bool:
        forwards = [each() for each in list(self._forwards)]
        # A program that drops a graph and has never run a backward only lacks a `torch.no_grad()`.
        if None in forwards and not self.has_seen_one:
            return False
        if unhooked := {forward for forward in forwards if forward and forward.is_done is None}:
            self._look_at(unhooked)
        return any(forward and not forward.is_done for forward in forwards)

    def forget(self) -> None:
        self._forwards.clear()

    def _look_at(self, forwards: set[_Forward]) -> None:
        """One that is not found stays due while its graph lives."""
        found = [(node, forward) for node in live_nodes() for forward in forwards.intersection(node.metadata)]
        for node, forward in found:
            self._hook(node, forward, None)
        for forward in forwards:
            # Another thread's backward may be releasing its tensors at this moment.
            own = [node for node, held in found if held is forward and node.metadata[forward] == get_ident()]
            forward.is_done = any(map(is_freed, own))

    def _hook(self, node: Any, forward: _Forward, step: Step | None) -> None:
        forward.is_done = False
        node.register_prehook(partial(self._on_backward, forward, step))

    def _on_backward(self, forward: _Forward, step: Step | None, gradients: object) -> None:
        forward.is_done, self.has_seen_one = not modes.backward_keeps_graph(), True
        if step:
            step.kind = "train"


never_compile(Backwards._on_backward)


def _nodes(output: Any) -> list[Any]:
    """Of the outermost tensors that have a gradient, in containers or any object, such as a distribution."""
    level = [output]
    for _ in range(_MOST_LEVELS):
        if found := [value.grad_fn for value in level if isinstance(value, Tensor) and value.requires_grad]:
            return [node for node in found if node is not None][:_MOST_OUTPUTS]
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
