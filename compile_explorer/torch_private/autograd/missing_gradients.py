"""Leaving no gradient where eager leaves none.

A compiled backward takes zeros for an output that the loss does not use, and so gives zeros to the weights that feed
only that output. An optimizer then decays them, and counts a step for them.
This can go when AOTAutograd keeps undefined gradients: https://github.com/pytorch/pytorch/issues/131794
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from compile_explorer.torch_private import compilers
from compile_explorer.torch_private.autograd.activation_hooks import VISITED, expects_none
from compile_explorer.torch_private.autograd.edges import Edge, edges_behind

Gradients = Sequence[Tensor | None]
Hooks = dict[int, Callable[..., Any]]


class MissingGradients:
    """For the nodes of one compiled graph."""

    def __init__(self, reach: dict[int, frozenset[int]], inputs_of_edges: list[frozenset[int]]) -> None:
        """`reach` gives, for a gradient that comes in, the inputs that it goes to. One that it lacks goes to all.

        `inputs_of_edges` gives the inputs behind each gradient that goes out, and is empty where they are unknown.
        """
        self._reach = reach
        self._inputs_of_edges = inputs_of_edges
        self._unreached: dict[tuple[bool, ...], list[int]] = {}

    def drop(
        self, outgoing: Gradients, incoming: Gradients, hooks: Iterable[Hooks | None]
    ) -> Gradients | None:
        """Call it from a hook on the node. `hooks` are those on the call's inputs. None stands for no change."""
        are_given = tuple([gradient is not None for gradient in incoming])
        if (unreached := self._unreached.get(are_given)) is None:
            unreached = self._unreached[are_given] = self._find_unreached(are_given)
        if not unreached or not (dropped := {at for at in unreached if outgoing[at] is not None}):
            return None
        if (node := torch._C._current_autograd_node()) is None:
            return None  # Compiled autograd has traced the earlier nodes for a gradient that is there.
        edges = node.next_functions
        _prepare_for_none(edges[at] for at in dropped)
        for each in hooks:
            _skip_for_none(each)
        return tuple(None if at in dropped else gradient for at, gradient in enumerate(outgoing))

    def _find_unreached(self, are_given: tuple[bool, ...]) -> list[int]:
        given = [position for position, is_given in enumerate(are_given) if is_given]
        if not given:
            return list(range(len(self._inputs_of_edges)))
        if not all(position in self._reach for position in given):
            return []
        reached = frozenset().union(*(self._reach[position] for position in given))
        return [at for at, inputs in enumerate(self._inputs_of_edges) if inputs and not inputs & reached]


def tensor_hooks(tensor: Tensor) -> Hooks | None:
    """What `register_hook` has put on it. Autograd reads this very dict."""
    return tensor._backward_hooks


def _prepare_for_none(start: Iterable[Edge]) -> None:
    """Autograd still runs the nodes that eager would never reach. Torch's own pass on that there is no gradient."""
    backward = torch._C._current_graph_task_id()

    def visit(edge: Edge) -> bool:
        node = edge[0]
        if (last := node.metadata.get(VISITED)) == backward:
            return False
        node.metadata[VISITED] = backward
        if isinstance(node, BackwardCFunction):
            if last is None:
                _skip_backward_for_none(node)
        elif isinstance(leaf := getattr(node, "variable", None), Tensor):
            _skip_for_none(tensor_hooks(leaf))
            if hooks := leaf._post_accumulate_grad_hooks:
                _skip_unless_accumulated(node, hooks)
        return True

    for _ in edges_behind(start, visit):
        pass


def _skip_backward_for_none(node: Any) -> None:
    """An `autograd.Function` is given zeros for None. A reentrant checkpoint would add those to its weights."""
    node.register_hook(_none_from_none)
    if not node._forward_cls.__module__.startswith("torch.distributed"):
        node.register_prehook(_choose_backward)


def _choose_backward(incoming: Gradients) -> None:
    node: Any = torch._C._current_autograd_node()
    if node is None:
        return
    nothing = (None,) * len(node.needs_input_grad)
    for name in ("apply", "apply_boxed"):  # The engine looks these up on the node.
        if all(gradient is None for gradient in incoming):
            setattr(node, name, lambda *gradients: nothing)
        else:
            vars(node).pop(name, None)


def _none_from_none(outgoing: Gradients, incoming: Gradients) -> Gradients | None:
    return (None,) * len(outgoing) if all(gradient is None for gradient in incoming) else None


def _unless_none(hook: Callable[..., Any], gradient: Tensor | None) -> Any:
    return None if gradient is None else hook(gradient)


def _skip_unless_accumulated(node: Any, hooks: Hooks) -> None:
    """These get the weight and not its gradient, as where an optimizer steps inside the backward."""
    arrived: list[bool] = []
    noting = node.register_prehook(lambda gradients: arrived.append(gradients[0] is not None))
    compilers.at_end_of_backward(noting.remove)

    def unless_none(hook: Callable[..., Any], weight: Tensor) -> None:
        if arrived[-1]:
            hook(weight)

    _skip_for_none(hooks, unless_none)


def _skip_for_none(hooks: Hooks | None, unless_none: Callable[..., Any] = _unless_none) -> None:
    """Until this backward ends."""
    for key, hook in list(hooks.items()) if hooks else ():
        if hooks and not expects_none(hook):
            hooks[key] = skipping = partial(unless_none, hook)
            compilers.at_end_of_backward(partial(_put_back, hooks, key, skipping))


def _put_back(hooks: Hooks, key: int, skipping: partial[Any]) -> None:
    if hooks.get(key) is skipping:
        hooks[key] = skipping.args[0]
