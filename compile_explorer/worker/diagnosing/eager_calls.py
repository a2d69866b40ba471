"""The calls that an eager step makes of some modules, copied so that each can be made again."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from compile_explorer.worker.stepping.comparing import OUTPUT
from compile_explorer.worker.stepping.intercept import intercepting
from compile_explorer.worker.stepping.observing import Observer
from compile_explorer.worker.stepping.pairing import Pairing
from compile_explorer.workloads.inputs import Call, autocast_dtype, map_tensors, tensors_in
from compile_explorer.workloads.room import free_bytes

MOST_BYTES = 2**30
"""Of copies at one time. A step that needs more runs again for the rest."""


@dataclass(frozen=True)
class Recorded:
    path: str
    number: int
    call: Call
    with_gradients: bool
    in_inference_mode: bool
    autocast: torch.dtype | None
    used_outputs: set[str] = field(default_factory=set)
    """The names of those that the step's backward reached."""

    @contextmanager
    def modes(self, device: torch.device) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.in_inference_mode))
            stack.enter_context(torch.set_grad_enabled(self.with_gradients))
            if self.autocast:
                stack.enter_context(torch.autocast(device.type, self.autocast))
            yield


def eager_calls(pairing: Pairing, modules: Mapping[str, nn.Module]) -> Iterator[Recorded]:
    """In order, but for those made from within another. The model has its first weights when each is given."""
    steps, numbers = pairing.steps, Counter[str]()
    for index in range(len(steps.batches)):
        done, has_more = 0, True
        while has_more:
            recorder = _Recorder(done, numbers, steps.subject.device)
            with pairing.eager(), intercepting(modules, recorder.around, recorder.after):
                Observer(steps, index).observe(seed=0)
            steps.state.rewind()
            done, has_more = done + len(recorder.kept), recorder.is_full
            while recorder.kept:
                yield recorder.kept.pop(0)


def alike_copy(tensor: Tensor) -> Tensor:
    """With the same strides, which `clone` does not keep for a slice or a broadcast. They decide the graph."""
    source = tensor.detach()
    if (
        type(source) is not Tensor
        or source.layout is not torch.strided
        or source.is_nested
        or not source.numel()
    ):
        return source.clone().requires_grad_(tensor.requires_grad)
    span = 1 + sum((length - 1) * step for length, step in zip(source.shape, source.stride(), strict=True))
    copy = source.new_empty_strided(source.shape, source.stride())
    copy.as_strided((span,), (1,)).copy_(source.as_strided((span,), (1,)))
    return copy.requires_grad_(tensor.requires_grad)


class _Recorder:
    def __init__(self, skip: int, numbers: Counter[str], device: torch.device) -> None:
        self.kept: list[Recorded] = []
        self.is_full = False
        self._skip, self._numbers, self._device = skip, numbers, device
        self._room = min(MOST_BYTES, free_bytes(device) // 4)
        self._depth = 0
        self._running: Recorded | None = None

    @contextmanager
    def around(self, path: str, call: Call) -> Iterator[None]:
        if not self._depth:
            self._keep(path, call)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def after(self, path: str, output: Any) -> None:
        if self._running and not self._depth:
            used = self._running.used_outputs
            for name, tensor in tensors_in(output, OUTPUT):
                if tensor.grad_fn:
                    tensor.register_hook(
                        lambda gradient, name=name: None if gradient is None else used.add(name)
                    )

    def _keep(self, path: str, call: Call) -> None:
        self._running = None
        self._skip -= 1
        if self._skip >= 0:
            return
        if self.kept and self._room <= 0:
            self.is_full = True
            return
        copy, autocast = map_tensors(alike_copy, call), autocast_dtype(self._device)
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._running = Recorded(path, self._numbers[path], copy, *modes, autocast)
        self.kept.append(self._running)
        self._numbers[path] += 1
        self._room -= sum(tensor.numel() * tensor.element_size() for _, tensor in tensors_in(copy))
