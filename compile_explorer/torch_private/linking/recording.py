"""One CUDA graph for a whole linked step, from pieces that are compiled without any."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import compile_fx
from torch._inductor.cudagraph_utils import get_placeholder_info
from torch._inductor.utils import get_first_incompatible_cudagraph_node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from compile_explorer.torch_private.linking.examples import example, storage
from compile_explorer.torch_private.required import require_names

_MARK = "_dynamo_static_input_type"
_BRANCHING = ("cond", "while_loop", "scan", "map_impl")


def why_unrecordable(
    traced: fx.GraphModule,
    pieces: Iterable[tuple[fx.GraphModule, list[Any]]],
    device: torch.device,
    inlines_scalars: bool,
    place: Callable[[str], str],
) -> str:
    """Torch can record parts of a block's graph and leave others out. Of the whole step it records all or nothing.

    `place` words a stack trace.
    """
    fakes = {node: fake for node in traced.graph.nodes if isinstance(fake := example(node), Tensor)}
    if any(fake.grad_fn for fake in fakes.values()):
        return "CUDA graphs with gradients are recorded for each block"
    for node, fake in fakes.items():
        if fake.device != device:
            use = next(iter(node.users), node) if node.op == "placeholder" else node
            return f"one CUDA graph cannot hold {node.name}, which is on {fake.device}{place(use.stack_trace or '')}"
    given = {storage(fake): fake for node, fake in fakes.items() if node.op == "placeholder"}
    for node in traced.graph.output_node().all_input_nodes:
        if node in fakes and _reading(fakes[node]) != _reading(given.get(storage(fakes[node]), fakes[node])):
            return f"its output {node.name} views an input as another type"
    operations = _Operations()
    for module, inputs in pieces:
        fake_mode = torch._guards.TracingContext.get().fake_mode
        with fake_mode, torch.set_grad_enabled(torch.is_grad_enabled()), operations:  # type: ignore[union-attr]
            _Following(module, operations).run(*inputs)
    for used in operations.graph.find_nodes(op="placeholder"):
        if (fake := used.meta["val"]).device != device and (fake.dim() or not inlines_scalars):
            return f"one CUDA graph cannot hold a constant that is made on {fake.device}{place(used.stack_trace)}"
    branch = next((node for node in operations.graph.nodes if str(node.target) in _BRANCHING), None)
    if unsafe := branch or get_first_incompatible_cudagraph_node(operations):  # type: ignore[arg-type]
        return f"a CUDA graph cannot hold its operator {unsafe.target}{place(unsafe.stack_trace or '')}"
    return ""


class _Operations(TorchDispatchMode):
    """The ATen operators behind Dynamo's graph, in the form that torch's own rules for CUDA graphs read."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.stack_trace = ""
        self._literal: Tensor | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Without a card, `torch.tensor(data, device="cuda")` is made on the host and then copied.
        if func is torch.ops.aten.lift_fresh.default and torch._C._only_lift_cpu_tensors():
            self._literal = func(*args)
            return self._literal
        is_moving_it = func is torch.ops.aten._to_copy.default and args[0] is self._literal
        if func is not torch.ops.prim.device.default and not is_moving_it:
            node = self.graph.create_node("call_function", func, name="operation")
            node.stack_trace = self.stack_trace
            if isinstance(func, torch._ops.OpOverload):
                node.args, node.kwargs = tree_map_only(Tensor, self._input, (args, kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _input(self, tensor: Tensor) -> fx.Node:
        node = self.graph.placeholder("tensor")
        node.meta.update(val=tensor, stack_trace=self.stack_trace)
        return node


class _Following(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, operations: _Operations) -> None:
        super().__init__(module)
        self._operations = operations

    def run_node(self, node: fx.Node) -> Any:
        self._operations.stack_trace = node.stack_trace or ""
        return super().run_node(node)


def recorded(joined: fx.GraphModule, device: torch.device) -> Callable[..., Sequence[Any]]:
    """Torch's own recorder warms it up, records it for each new size, and replays it."""
    inputs = joined.graph.find_nodes(op="placeholder")
    static = [at for at, node in enumerate(inputs) if node.meta.get("tensor_dict", {}).get(_MARK)]
    written = tuple(at for at, node in enumerate(inputs) if _may_be_written(example(node)))
    forward = joined.forward

    def step(given: list[Any]) -> list[Any]:
        outputs = forward(*given)
        places = {storage(value): at for at, value in enumerate(given) if isinstance(value, Tensor)}
        found = [
            _ViewOfInput.of(value, given, places[storage(value)])
            if isinstance(value, Tensor) and storage(value) in places
            else value
            for value in outputs
        ]
        given.clear()
        return found

    results = joined.graph.output_node().args[0]
    run = compile_fx.cudagraphify(
        step,
        static,
        device_index=device.index or 0,
        stack_traces=[None] * len(results),  # type: ignore[arg-type]
        is_backward=False,
        is_inference=True,
        placeholders=get_placeholder_info(joined.graph),
        mutated_input_idxs=written,
    )
    return lambda *given: tuple(
        value.made_from(given) if type(value) is _ViewOfInput else value for value in run(list(given))
    )


class _ViewOfInput(int):
    """The position of the input that an output views. A replay reads a copy of it, which the next one overwrites.

    It is an int, since torch's recorder returns those unchanged from each replay.
    """

    layout: tuple[Sequence[int], Sequence[int], int]

    @classmethod
    def of(cls, view: Tensor, given: Sequence[Any], position: int) -> "_ViewOfInput":
        made = cls(position)
        made.layout = view.shape, view.stride(), view.storage_offset() - given[position].storage_offset()
        return made

    def made_from(self, given: Sequence[Tensor]) -> Tensor:
        source, (shape, strides, offset) = given[self], self.layout
        return source.as_strided(shape, strides, source.storage_offset() + offset)


def _reading(fake: Tensor) -> tuple[Any, ...]:
    return fake.dtype, fake.is_conj(), fake.is_neg()


def _may_be_written(fake: Any) -> bool:
    """Torch then records only if the input's address is fixed. Inference tensors count no writes."""
    return isinstance(fake, Tensor) and (fake.is_inference() or fake._version > 0)


def check() -> None:
    require_names(["torch.utils._python_dispatch:TorchDispatchMode.supports_higher_order_operators"])
