"""One CUDA graph for a whole linked step, from pieces that are compiled without any."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import compile_fx
from torch._inductor.cudagraph_utils import get_placeholder_info

from compile_explorer.torch_private.linking.examples import example
from compile_explorer.torch_private.linking.signals import Unlinkable

_MARK = "_dynamo_static_input_type"


def require_recordable(traced: fx.GraphModule, device: torch.device) -> None:
    """Torch can record parts of a block's graph and leave others out. Of the whole step it records all or nothing."""
    for node in traced.graph.nodes:
        fake = example(node)
        if isinstance(fake, Tensor) and fake.device != device:
            raise Unlinkable(f"one CUDA graph cannot hold {node.name}, which is on {fake.device}")
        if isinstance(fake, Tensor) and fake.grad_fn is not None:
            raise Unlinkable("CUDA graphs with gradients are recorded for each block")


def recorded(joined: fx.GraphModule, device: torch.device) -> Callable[..., Sequence[Any]]:
    """Torch's own recorder warms it up, records it for each new size, and replays it."""
    inputs = joined.graph.find_nodes(op="placeholder")
    static = [at for at, node in enumerate(inputs) if node.meta.get("tensor_dict", {}).get(_MARK)]
    written = tuple(at for at, node in enumerate(inputs) if _may_be_written(example(node)))
    forward = joined.forward

    def step(given: list[Any]) -> list[Any]:
        outputs = forward(*given)
        given.clear()
        return list(outputs)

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
    return lambda *given: tuple(run(list(given)))


def _may_be_written(fake: Any) -> bool:
    """Torch then records only if the input's address is fixed. Inference tensors count no writes."""
    return isinstance(fake, Tensor) and (fake.is_inference() or fake._version > 0)
