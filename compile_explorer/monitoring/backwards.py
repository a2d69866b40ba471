"""Which forwards still wait for their backward."""

import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from compile_explorer.monitoring.steps import Step
from compile_explorer.torch_private.enclosing import never_compile
from compile_explorer.workloads.inputs import tensors_in

_KEPT_FORWARDS = 64
_MOST_OUTPUTS = 8


class _Forward:
    """Autograd's graph alone holds it, as a hook, so it is gone once no backward can come."""

    __slots__ = ("__weakref__", "backwards", "is_done", "step")

    def __init__(self, backwards: "Backwards", step: Step) -> None:
        self.backwards, self.step, self.is_done = backwards, step, False

    def __call__(self, gradients: object) -> None:
        self.is_done = self.backwards.has_seen_one = True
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


def _tensors(output: Any) -> Iterator[Tensor]:
    """Those at the top suffice where there are any; a KV cache has dozens."""
    top = output.values() if isinstance(output, Mapping) else output if type(output) is tuple else (output,)
    found = [value for value in top if isinstance(value, Tensor) and value.requires_grad]
    return iter(found) if found else (tensor for _, tensor in tensors_in(output))
