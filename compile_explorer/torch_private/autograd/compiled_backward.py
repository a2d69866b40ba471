"""A compiled graph whose backward gives what eager's gives."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, fx, nn

from compile_explorer.torch_private.autograd import edges, inner_outputs
from compile_explorer.torch_private.autograd.gradient_paths import Reach, count_results, inputs_reached
from compile_explorer.torch_private.autograd.missing_gradients import (
    Gradients,
    Hooks,
    MissingGradients,
    tensor_hooks,
)
from compile_explorer.torch_private.autograd.saved_tensors import SavedTensors
from compile_explorer.torch_private.required import require_names

Compiled = Callable[..., Any]

# A backward would be too late to find one missing, and to run eager instead.
_NAMES = (
    "torch:Tensor._backward_hooks",
    "torch:Tensor._post_accumulate_grad_hooks",
    "torch._C:_current_autograd_node",
    "torch._C:_current_graph_task_id",
    "torch._C:_FunctionBase._raw_saved_tensors",
    "torch.autograd:_get_sequence_nr",
)


def wrapper_for(
    traced: fx.GraphModule, inputs: Sequence[Any], *, may_be_written_to: bool
) -> Callable[[Compiled], Compiled]:
    """Call it before the backend, which rewrites the graph.

    `may_be_written_to`: whether code after the graph may write in place to its inputs or outputs.
    """
    if not (results := count_results(traced)):
        return lambda compiled: compiled
    require_names(_NAMES)
    return partial(
        CompiledBackward,
        reach=inputs_reached(traced, inputs) if results > 1 else None,
        differentiable=[at for at, value in enumerate(inputs) if edges.needs_gradient(value)],
        saved=SavedTensors() if may_be_written_to else None,
    )


class CompiledBackward:
    """The first call shows how the graph's node is connected. Later ones only put a hook on theirs."""

    def __init__(
        self,
        compiled: Compiled,
        *,
        reach: Reach | None,
        differentiable: list[int],
        saved: SavedTensors | None,
    ) -> None:
        self._compiled = compiled
        self._reach = reach
        self._differentiable = differentiable
        self._saved = saved
        self._layout: _Layout | None = None

    def __call__(self, *inputs: Any) -> Any:
        layout, saved = self._layout, self._saved
        before = None if layout else [edges.edge_of(value) for value in inputs]
        first = edges.next_number()
        if saved and saved.is_needed:
            with saved.around_call(inputs):
                outputs = self._compiled(*inputs)
        else:
            outputs = self._compiled(*inputs)
        made = range(first, edges.next_number())
        if before is not None:
            layout = _Layout(outputs, inputs, before, made, self._reach)
            # A piece of a linked model also serves inputs that need a gradient only after a later write.
            if all(before[at] for at in self._differentiable):
                self._layout = layout
        if layout and (node := layout.node_of(outputs, inputs, made)) is not None:
            hooks = [(weakref.ref(inputs[at]), tensor_hooks(inputs[at])) for at in layout.activations]
            inner = inner_outputs.watched(layout.inner, outputs) if layout.inner else []
            node.register_hook(partial(_after_backward, layout.missing, saved, hooks, inner))
            if saved and saved.is_needed:
                saved.after_call(node, outputs, inputs)
        return outputs


class _Layout:
    """A position counts through a call's outputs and then its inputs."""

    def __init__(
        self,
        outputs: Sequence[Any],
        inputs: Sequence[Any],
        before: list[edges.Edge | None],
        made: range,
        reach: Reach | None,
    ) -> None:
        values = (*outputs, *inputs)
        found = [
            (at, edge) for at, value in enumerate(values) for edge in edges.edges_into_compiled(value, made)
        ]
        # Quickest is a result that the node itself has made.
        self._position: int | None
        self._position, (node, _) = min(
            found, key=lambda each: values[each[0]].grad_fn is not each[1][0], default=(None, (None, 0))
        )
        self._kind = type(node)
        reached: dict[int, frozenset[int]] = defaultdict(frozenset)
        self.inner: list[inner_outputs.InnerOutput] = []
        # A backend that splits the graph leaves several nodes, of which `reach` says nothing.
        if reach and all(other is node for _, (other, _) in found):
            for position, (_, number) in found:
                reached[number] |= reach.inputs[position]
            numbers = {position: number for position, (_, number) in found}
            for position, dependents in reach.dependents.items():
                if position in numbers and outputs[position].grad_fn is node:
                    others = frozenset(numbers[at] for at in dependents if at in numbers) - {
                        numbers[position]
                    }
                    source = reach.sources[position]
                    self.inner.append(inner_outputs.InnerOutput(position, numbers[position], others, source))
        inputs_of: dict[edges.Edge | None, frozenset[int]] = defaultdict(frozenset)
        for position, edge in enumerate(before):
            inputs_of[edge] |= {position}
        following = () if node is None else node.next_functions
        self.missing = MissingGradients(dict(reached), [inputs_of[edge] for edge in following])
        self.activations = [
            at for at, edge in enumerate(before) if edge and type(inputs[at]) is not nn.Parameter
        ]

    def node_of(self, outputs: Sequence[Any], inputs: Sequence[Any], made: range) -> Any:
        if (position := self._position) is None:
            return None
        value = outputs[position] if position < len(outputs) else inputs[position - len(outputs)]
        if type(node := value.grad_fn) is self._kind:
            return node
        found = (node for node, _ in edges.edges_into_compiled(value, made) if type(node) is self._kind)
        return next(found, None)


def _after_backward(
    missing: MissingGradients,
    saved: SavedTensors | None,
    hooks: list[tuple["weakref.ref[Tensor]", Hooks | None]],
    inner: inner_outputs.Watched,
    outgoing: Gradients,
    incoming: Gradients,
) -> Gradients | None:
    if inner:
        inner_outputs.refuse_partial_gradients(inner, incoming)
    if saved:
        saved.saw_backward()
    # A hook may have been put on since the forward, and outlives its tensor.
    present = (earlier if (tensor := alive()) is None else tensor_hooks(tensor) for alive, earlier in hooks)
    return missing.drop(outgoing, incoming, present)
