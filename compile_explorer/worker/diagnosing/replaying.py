"""Making a recorded call again, and collecting all that it computes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from compile_explorer.torch_private.trees import leaves
from compile_explorer.worker.diagnosing.recording import Recorded, alike_copy
from compile_explorer.worker.stepping.agreement import Seen
from compile_explorer.worker.stepping.scratch import scratch
from compile_explorer.worker.stepping.steps import GRADIENT
from compile_explorer.workloads.inputs import Call, map_tensors, tensors_in
from compile_explorer.workloads.randomness import seed_step
from compile_explorer.workloads.room import free_bytes

_NARROW = (torch.float32, torch.float16, torch.bfloat16)


def replay(module: nn.Module, recorded: Recorded, device: torch.device, seed: int = 0) -> Seen:
    """Its outputs, what it wrote to its arguments and buffers, and its gradients. The module is left as it was."""
    with scratch(module) as state:
        state.copy(module.buffers())
        seed_step(seed, device)
        with recorded.modes(device):
            sources = map_tensors(alike_copy, recorded.call)
            call = map_tensors(_writable, sources)
            output = module.forward(*call.args, **call.kwargs)
        outputs = dict(tensors_in(output, "output"))
        if numbers := [leaf for leaf in leaves(output) if isinstance(leaf, int | float)]:
            outputs["the numbers in its output"] = torch.tensor(numbers, dtype=torch.float64)
        seen = {name: tensor.detach().clone() for name, tensor in outputs.items()}
        seen |= {name: tensor.detach() for name, tensor in _arguments(call)}
        seen |= {f"buffer {name}": buffer.detach().clone() for name, buffer in module.named_buffers()}
        if ends := [
            tensor for tensor in outputs.values() if tensor.requires_grad and recorded.with_gradients
        ]:
            torch.autograd.backward(ends, [_upstream(end, number) for number, end in enumerate(ends)])
            reached = chain(_arguments(sources), module.named_parameters())
            seen |= {GRADIENT + name: t.grad for name, t in reached if t.grad is not None}
    return seen


def replay_in_float64(module: nn.Module, recorded: Recorded, device: torch.device) -> Seen | None:
    """None where that does not fit, or where the device or an operator has no float64."""
    tensors = [tensor for tensor in chain(module.parameters(), module.buffers()) if tensor.dtype in _NARROW]
    needed = 8 * sum(tensor.numel() * (1 + tensor.requires_grad) for tensor in tensors)
    if 2 * needed > free_bytes(device) or any(type(t) not in (Tensor, nn.Parameter) for t in tensors):
        return None
    try:
        wide = replace(recorded, call=map_tensors(_widened, recorded.call), autocast=None)
        with _weights_widened(tensors), _StayingInFloat64():
            return replay(module, wide, device)
    except (RuntimeError, TypeError, ValueError, AssertionError):
        return None  # A fault's detail says that there was no such run.


def with_arguments_changed(recorded: Recorded, change: Callable[[Tensor], Tensor]) -> Recorded:
    def changed(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        return change(tensor.detach()).requires_grad_(tensor.requires_grad)

    return replace(recorded, call=map_tensors(changed, recorded.call))


def _arguments(call: Call) -> Iterator[tuple[str, Tensor]]:
    named = chain(enumerate(call.args), call.kwargs.items())
    return chain.from_iterable(tensors_in(value, f"argument {name}") for name, value in named)


def _writable(tensor: Tensor) -> Tensor:
    """A block may write to its argument, which autograd forbids for a leaf."""
    if not tensor.requires_grad or not torch.is_grad_enabled():
        return tensor
    copy = tensor.clone()
    return copy if copy.layout is not torch.strided or copy.stride() == tensor.stride() else tensor


def _upstream(end: Tensor, seed: int) -> Tensor:
    """Random, since a gradient of ones vanishes in a norm, and the real one may be zero. Exact in every dtype."""
    generator = torch.Generator(end.device).manual_seed(seed)
    whole = torch.randint(-16, 17, end.shape, generator=generator, device=end.device, dtype=torch.int8)
    return whole.to(end.dtype).div_(64)


def _widened(tensor: Tensor) -> Tensor:
    if tensor.dtype not in _NARROW:
        return tensor
    return tensor.detach().double().requires_grad_(tensor.requires_grad)


@contextmanager
def _weights_widened(tensors: list[Tensor]) -> Iterator[None]:
    """In place, so that a forward which holds the module in a closure gets them too."""
    originals = [tensor.data for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.data = tensor.data.double()
        yield
    finally:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = original


class _StayingInFloat64(TorchFunctionMode):
    """Norms and softmax often cast to float32, which would give the reference eager's own rounding."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def wide(value: Any) -> Any:
            return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value

        if func in (Tensor.float, Tensor.half, Tensor.bfloat16):
            func = Tensor.double
        return func(*map(wide, args), **{name: wide(value) for name, value in (kwargs or {}).items()})
