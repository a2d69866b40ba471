"""The kinds of fault, and a backend that has whichever is chosen, so that one trace serves them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, fx, nn

Graph = Callable[..., Sequence[Any]]
Run = Callable[[Graph, list[Any], float], Sequence[Any]]
Change = Callable[[Tensor, float], Tensor]


@dataclass(frozen=True)
class Fault:
    region: Literal["block", "head"]
    kind: Literal["forward", "train"]
    run: Run
    """Calls the graph with a fault of some strength."""
    shows_in: Literal["logits", "one logit", "gradient", "buffer", None]
    """What its size is measured in. None for a fault that has no size."""


@dataclass
class Mutant:
    fault: Fault | None = None
    strength: float = 0.0

    def backend(self, region: str) -> Callable[..., Any]:
        def compile_graph(graph: fx.GraphModule, example_inputs: Any) -> Graph:
            def run(*inputs: Any) -> Any:
                if self.fault is None or self.fault.region != region:
                    return graph(*inputs)
                return self.fault.run(graph, list(inputs), self.strength)

            return run

        return compile_graph


def _in_output(change: Change, only_in_training: bool = False) -> Run:
    """Computed in float64 and rounded once. Masked elements are left as they are."""

    def run(graph: Graph, inputs: list[Any], strength: float) -> Sequence[Any]:
        first, *others = graph(*inputs)
        if first.requires_grad or not only_in_training:
            first = change(first.double(), strength).to(first.dtype).where(first > -1e4, first)
        return [first, *others]

    return run


def _in_weight(change: Change) -> Run:
    """In the last matrix or filter that the graph reads."""

    def run(graph: Graph, inputs: list[Any], strength: float) -> Sequence[Any]:
        at = max(n for n, value in enumerate(inputs) if isinstance(value, nn.Parameter) and value.ndim > 1)
        return graph(*inputs[:at], change(inputs[at], strength), *inputs[at + 1 :])

    return run


def _in_gradient(change: Change) -> Change:
    def hooked(tensor: Tensor, strength: float) -> Tensor:
        view = tensor.view_as(tensor)
        view.register_hook(lambda gradient: change(gradient.double(), strength).to(gradient.dtype))
        return view

    return hooked


def _in_buffer(change: Callable[[Tensor, Tensor, float], Tensor]) -> Run:
    def run(graph: Graph, inputs: list[Any], strength: float) -> Sequence[Any]:
        [buffer] = (t for t in inputs if t.is_floating_point() and not t.requires_grad)
        before, outputs = buffer.clone(), graph(*inputs)
        buffer.copy_(change(before, buffer.double(), strength))
        return outputs

    return run


def _scale(tensor: Tensor, strength: float) -> Tensor:
    return tensor * (1 + strength)


def _noise(tensor: Tensor, strength: float) -> Tensor:
    return tensor + strength * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))


def _shift(where: Callable[[Tensor], Tensor]) -> Change:
    def change(tensor: Tensor, strength: float) -> Tensor:
        shift = torch.zeros(tensor.shape, dtype=tensor.dtype)
        where(shift.flatten(0, -2)).fill_(strength)
        return tensor + shift

    return change


def _tied(graph: Graph, inputs: list[Any], strength: float) -> Sequence[Any]:
    first, second = graph(*inputs)
    return first + 0 * second, second


FAULTS = {
    "scale": Fault("head", "forward", _in_output(_scale), "logits"),
    "bias": Fault("head", "forward", _in_output(lambda tensor, strength: tensor + strength), "logits"),
    "noise": Fault("head", "forward", _in_output(_noise), "logits"),
    "one element": Fault("head", "forward", _in_output(_shift(lambda rows: rows[1, 50])), "one logit"),
    "one row": Fault("head", "forward", _in_output(_shift(lambda rows: rows[-1])), "logits"),
    "one channel of a block": Fault(
        "block", "forward", _in_output(_shift(lambda rows: rows[:, 3])), "logits"
    ),
    "one product of a block": Fault("block", "forward", _in_weight(_scale), "logits"),
    "training only": Fault("head", "train", _in_output(_scale, only_in_training=True), "logits"),
    "one gradient": Fault("block", "train", _in_weight(_in_gradient(_scale)), "gradient"),
    "noise in one gradient": Fault("block", "train", _in_weight(_in_gradient(_noise)), "gradient"),
    "the backward only": Fault("block", "train", _in_output(_in_gradient(_scale)), "gradient"),
    "a wrong write": Fault("head", "train", _in_buffer(lambda old, new, by: _scale(new, by)), "buffer"),
    "a dropped write": Fault("head", "train", _in_buffer(lambda old, new, by: old), None),
    "a missing gradient": Fault("block", "train", _in_weight(lambda weight, _: weight.detach()), None),
    "zero for no gradient": Fault("head", "train", _tied, None),
}
