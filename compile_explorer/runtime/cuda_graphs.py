"""Keeping chained regions right under CUDA graphs, and counting what was recorded and replayed."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from compile_explorer.errors import BackendError
from compile_explorer.runtime.status import NEW_SHAPE, RECORDING, CudaGraphs
from compile_explorer.torch_private import checkpoints, modes, support
from compile_explorer.torch_private.current import current
from compile_explorer.torch_private.trees import storage_addresses

if TYPE_CHECKING:
    from compile_explorer.torch_private.cudagraph_trees import Watch

_PARTIAL = "only part of it can be recorded; TORCH_LOGS=cudagraphs names the other operations"


class _Step(threading.local):
    """One for all plans, so that a step may span several models."""

    is_open = False
    has_begun = False
    held: list[Tensor] | None = None


_step = _Step()
_awaiting_backward: "dict[torch.device, WeakKeyDictionary[Any, list[Tensor]]]" = defaultdict(
    WeakKeyDictionary
)
"""The autograd nodes whose saved tensors lie in a device's pool, with the weights, which do not."""


@contextmanager
def one_step() -> Iterator[None]:
    """Torch may reuse a CUDA graph's memory once the next step has begun."""
    was_open, _step.is_open = _step.is_open, True
    try:
        yield
    finally:
        _step.is_open = was_open
        _step.has_begun &= was_open


@contextmanager
def one_chain() -> Iterator[None]:
    """While one of their outputs lives, torch knows which recording follows which. Else each searches them all."""
    outer = _step.held
    _step.held = [] if outer is None else outer
    try:
        yield
    finally:
        _step.held = outer


class Usage:
    """What CUDA graphs have done in one region's calls."""

    def __init__(self) -> None:
        self.has_news = False
        """For the watchers: it has begun or ceased to replay."""
        self._recorded = 0
        self._replays = {False: 0, True: 0}
        self._why_not = {False: "", True: ""}

    def add(self, watch: "Watch", is_backward: bool) -> None:
        outcomes = watch.take_outcomes(is_backward)
        self._recorded += outcomes.count("recorded")
        self._replays[is_backward] += "replayed" in outcomes
        if not outcomes or "ran" in outcomes:
            why = "; ".join(watch.refusals) or (NEW_SHAPE if outcomes else "torch made no CUDA graph of it")
        else:
            why = RECORDING if "recorded" in outcomes else _PARTIAL if watch.is_partial[is_backward] else ""
        self.has_news |= why != self._why_not[is_backward]
        self._why_not[is_backward] = why

    def status(self) -> CudaGraphs:
        names = {False: "forward", True: "backward"}
        reasons = (
            f"Its last {names[side]} was no whole replay: {why}."
            for side, why in self._why_not.items()
            if why
        )
        return CudaGraphs(self._recorded, self._replays[False], self._replays[True], " ".join(reasons))


@dataclass(frozen=True)
class Unrecorded:
    """Compiled code that runs without a CUDA graph, though the settings ask for one."""

    run: Callable[..., Any]
    why: str

    def __call__(self, *inputs: Any) -> Any:
        return self.run(*inputs)


class CudaGraphed:
    """Copies a graph's outputs and gradients out of the CUDA-graph pool, where the next step would overwrite them.

    A KV cache, an accumulated gradient or an output that the user keeps outlives its step.
    """

    def __init__(self, compile_graph: Callable[[], Callable[..., Any]]) -> None:
        if problem := support.why_unusable("cudagraph_trees"):
            raise BackendError(
                f"compile_explorer cannot follow CUDA graphs on torch {torch.__version__} ({problem}). "
                f"Use a mode without them, or torch {support.TESTED_TORCH}"
            )
        from compile_explorer.torch_private import cudagraph_trees

        self._begin_step, self._copied = cudagraph_trees.begin_step, cudagraph_trees.copied_together
        self._watch = cudagraph_trees.Watch()
        with self._watch.compiling():
            self._graph = compile_graph()
        self._device = torch.device("cpu")
        self._pooled: list[list[int]] | None = None
        """The positions of the outputs that are in the pool, grouped by the memory that they share."""
        if isinstance(self._graph, Unrecorded):
            self._watch.refusals[self._graph.why], self._pooled = None, []

    def __call__(self, *inputs: Any) -> Any:
        ledger = current.call.region.ledger
        usage = ledger.cuda_graphs = ledger.cuda_graphs or Usage()
        if not _step.has_begun:
            _step.has_begun = _step.is_open
            self._begin_step()
        if any(_awaiting_backward.values()):
            _protect_saved_tensors()
        outputs = list(self._graph(*inputs))
        usage.add(self._watch, is_backward=False)
        if self._pooled is None:
            devices = [value.device for value in (*inputs, *outputs) if isinstance(value, Tensor)]
            self._device = next((device for device in devices if device.type != "cpu"), self._device)
            self._pooled = _pooled_positions(outputs, inputs)
        if _step.held == []:
            pooled = (outputs[first] for first, *_ in self._pooled if outputs[first].numel())
            _step.held += sorted(pooled, key=Tensor.numel)[:1]
        if node := _backward_node(outputs, inputs):
            node.register_prehook(_protect_saved_tensors)
            node.register_hook(partial(_after_backward, ref(node), self._device, self._watch, usage))
            if not checkpoints.saves_tensors_through_hooks():
                weights: list[Tensor] = [value for value in inputs if isinstance(value, nn.Parameter)]
                _awaiting_backward[self._device][node] = weights
        for positions in self._pooled:
            for at, copy in zip(positions, self._copied([outputs[at] for at in positions]), strict=True):
                outputs[at] = copy
        return tuple(outputs)


def _pooled_positions(outputs: Sequence[Any], inputs: Sequence[Any]) -> list[list[int]]:
    given = storage_addresses(inputs)  # Views of inputs are not in the pool.
    groups: dict[Any, list[int]] = {}
    for at, value in enumerate(outputs):
        if isinstance(value, Tensor) and given.isdisjoint(addresses := storage_addresses([value]) - {0}):
            groups.setdefault(frozenset(addresses) or at, []).append(at)
    return list(groups.values())


def _protect_saved_tensors(*_: Any) -> None:
    """Torch takes any backward for the end of a step, though others may still be due, as in a GAN."""
    from compile_explorer.torch_private import cudagraph_trees

    for device, awaiting in list(_awaiting_backward.items()):
        if awaiting and cudagraph_trees.will_reuse_pool(device):
            for node, weights in list(awaiting.items()):
                del awaiting[node]
                cudagraph_trees.copy_saved_tensors(node, kept=storage_addresses(weights))


def _after_backward(
    node: "ref[Any]",
    device: torch.device,
    watch: "Watch",
    usage: Usage,
    gradients: Sequence[Tensor | None],
    _: Any,
) -> tuple[Tensor | None, ...]:
    if not modes.backward_keeps_graph():
        _awaiting_backward[device].pop(node(), None)
    usage.add(watch, is_backward=True)
    return tuple(None if gradient is None else gradient.clone() for gradient in gradients)


def _backward_node(outputs: Iterable[Any], inputs: Iterable[Any]) -> Any:
    """An output may be a view that was made of the graph's own."""
    waiting: list[Any] = [value.grad_fn for value in outputs if isinstance(value, Tensor) and value.grad_fn]
    earlier = {value.grad_fn for value in inputs if isinstance(value, Tensor)} if waiting else ()
    while waiting:
        if (node := waiting.pop()) is not None and node not in earlier:
            if node.name() == "CompiledFunctionBackward":
                return node
            waiting += [following for following, _ in node.next_functions]
    return None
