"""Telling which `torch.utils.checkpoint` a call belongs to, and whether it is the forward or a recomputation."""

import copy
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._C._autograd import _top_saved_tensors_default_hooks as saved_tensor_hooks
from torch._higher_order_ops import wrap
from torch.utils import checkpoint as torch_checkpoint

from compile_explorer.torch_private.required import one_line

SIGNALS = (torch_checkpoint._StopRecomputationError, torch_checkpoint.CheckpointError)
"""What checkpointing raises through a running graph."""


class Checkpoint(NamedTuple):
    state: Any
    """Torch's object for it, which lives from the forward to the last recomputation."""
    is_recomputing: bool


def saves_tensors_through_hooks() -> bool:
    return saved_tensor_hooks(True) is not None


def innermost() -> Checkpoint | None:
    """The checkpoint that gets the tensors which autograd saves now. A reentrant one gets none."""
    pack: Any = (saved_tensor_hooks(True) or [None])[0]
    pack = getattr(pack, "__wrapped__", pack)
    if getattr(pack, "__module__", None) != torch_checkpoint.__name__:
        return None
    for cell in pack.__closure__ or ():
        # The forward's hook holds that object, and the recomputation's a weak reference to it.
        held = cell.cell_contents
        state = held() if isinstance(held, weakref.ref) else held
        if hasattr(state, "recompute_fn"):
            return Checkpoint(state, is_recomputing=state is not held)
    return None


def around_each_recomputation(state: Any, context: Callable[[], AbstractContextManager[Any]]) -> None:
    recompute = state.recompute_fn

    def recompute_in_context(*args: Any) -> Any:
        with context():
            return recompute(*args)

    state.recompute_fn = recompute_in_context


def with_random_state(traced: fx.GraphModule) -> fx.GraphModule:
    """For a graph that may run as it is. Its checkpoints would recompute with new random numbers, since Dynamo leaves
    that to AOTAutograd. `traced` stays as it is. This can go when torch's `eager` backend keeps the random state.
    """
    modules = (module for module in traced.modules() if isinstance(module, fx.GraphModule))
    if not any(_is_checkpoint(node) for module in modules for node in module.graph.nodes):
        return traced
    graph = copy.deepcopy(traced.graph)
    for node, original in zip(graph.nodes, traced.graph.nodes, strict=True):
        node._dynamo_source = getattr(original, "_dynamo_source", None)
        if _is_checkpoint(node):
            node.target = _checkpoint
    copied = fx.GraphModule(traced, graph)
    copied.meta = dict(traced.meta)
    copied._param_name_to_source = getattr(traced, "_param_name_to_source", {})  # type: ignore[assignment]
    for name, body in list(copied.named_children()):
        if isinstance(body, fx.GraphModule):
            setattr(copied, name, with_random_state(body))
    return copied


def _is_checkpoint(node: fx.Node) -> bool:
    return node.target is wrap.tag_activation_checkpoint


def _checkpoint(body: fx.GraphModule, *args: Any, **keywords: Any) -> Any:
    if torch._guards.detect_fake_mode(args):  # A backend traces it after all.
        return wrap.tag_activation_checkpoint(body, *args, **keywords)
    contexts = body.meta.get("_checkpoint_context_fn", torch_checkpoint.noop_context_fn)
    keywords.update(use_reentrant=False, context_fn=contexts)
    return torch_checkpoint.checkpoint(body, *args, **keywords)


@cache
def why_unrecognised() -> str | None:
    """Tries the functions above on a real checkpoint, in a thread that has none of the user's modes."""
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(_try_out).exception()
    return one_line(error) if error else None


def _try_out() -> None:
    seen = []

    def function(x: torch.Tensor) -> torch.Tensor:
        seen.append(innermost())
        return x.exp()

    x = torch.ones(1, requires_grad=True)
    y = torch_checkpoint.checkpoint(function, x, use_reentrant=False, preserve_rng_state=False)
    y.grad_fn._saved_result  # noqa: B018 - reading it recomputes
    if not seen[0] or seen != [(seen[0].state, False), (seen[0].state, True)]:
        raise LookupError("its saved-tensor hooks are not those that we know")
