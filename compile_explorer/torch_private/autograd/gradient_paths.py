"""Which inputs and other results of a graph the gradient of each of its results goes to."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import maybe_get_fake_mode

from compile_explorer.torch_private import modes
from compile_explorer.torch_private.autograd.edges import edge_of, edges_behind, needs_gradient
from compile_explorer.torch_private.linking import examples


@dataclass(frozen=True)
class Reach:
    inputs: list[frozenset[int]]
    """Their positions: for each output, and then for each input, which has any only if the graph writes to it."""
    dependents: dict[int, list[int]]
    """For each output that others are computed from, those others."""
    sources: dict[int, str]
    """The line that makes each such output."""


def count_results(traced: fx.GraphModule) -> int:
    """The tensors that a graph may give a history: outputs, and inputs that it writes to."""
    outputs = map(examples.example, traced.graph.output_node().all_input_nodes)
    inputs = map(examples.example, traced.graph.find_nodes(op="placeholder"))
    written = [fake for fake in inputs if needs_gradient(fake) and fake._version and torch.is_grad_enabled()]
    return sum(needs_gradient(fake) and not fake.is_leaf for fake in outputs) + len(written)


def inputs_reached(traced: fx.GraphModule, inputs: Sequence[Any]) -> Reach:
    """Asks autograd about a run on fake tensors, since only it knows what `detach`, a view or a write passes on."""
    nodes = traced.graph.find_nodes(op="placeholder")
    given = [node.meta.get("example_value", value) for node, value in zip(nodes, inputs, strict=True)]
    mode: Any = next(filter(None, map(maybe_get_fake_mode, given)))
    restore_modes = modes.snapshot()
    ignoring = mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else nullcontext()
    # A checkpoint around the call must not count what this run saves.
    hiding_saved = torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach(), lambda saved: saved)
    try:
        with mode, enable_python_dispatcher(), ignoring, hiding_saved:
            fresh = [_with_new_history(value) for value in given]
            before = [edge_of(value) for value in fresh]
            outputs = traced.forward(*fresh)
    finally:
        restore_modes()
    positions = {edge: position for position, edge in enumerate(before) if edge}
    written = [None if edge_of(value) == edge else value for value, edge in zip(fresh, before, strict=True)]
    made = {edge: at for at, edge in enumerate(map(edge_of, outputs)) if edge and edge not in positions}
    reached, dependents = [], defaultdict(list)
    for position, value in enumerate((*outputs, *written)):
        edges = list(edges_behind([edge_of(value)], lambda edge: edge not in positions))
        reached.append(frozenset(positions[edge] for edge in edges if edge in positions))
        for edge in made.keys() & edges[1:]:
            dependents[made[edge]].append(position)
    if _writes_to_shared_storage(fresh, written):
        reached = [frozenset(positions.values())] * len(reached)
    returned: Any = traced.graph.output_node().args[0]
    return Reach(reached, dict(dependents), {at: _source(returned[at]) for at in dependents})


def _source(node: fx.Node) -> str:
    places = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
    return ":".join(places[-1]) if places else node.name


def _with_new_history(value: Any) -> Any:
    """It is no leaf, which could not be written to."""
    if not isinstance(value, Tensor):
        return value
    if not value.requires_grad:
        # A float that Dynamo has made a tensor has its symbol on this very fake.
        return value.data if value.is_inference() or value._version else value
    return torch._C._functions.DelayedError("A fake has no backward.", 1)(value.data.requires_grad_())


def _writes_to_shared_storage(fresh: Sequence[Any], written: Sequence[Tensor | None]) -> bool:
    """The real inputs are then views of one tensor, and a write to one changes the history of all."""
    if not (storages := {examples.storage(tensor) for tensor in written if tensor is not None}):
        return False
    held = [examples.storage(value) for value in fresh if isinstance(value, Tensor) and not value.is_sparse]
    return any(held.count(storage) > 1 for storage in storages)
