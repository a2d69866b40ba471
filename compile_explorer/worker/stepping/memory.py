"""The memory that a step needs."""

from collections.abc import Sequence
from itertools import accumulate, chain

import torch

from compile_explorer.torch_private.measuring.trials import cpu_allocations
from compile_explorer.worker.stepping.steps import Steps
from compile_explorer.workloads.clocks import synchronize
from compile_explorer.workloads.inputs import tensors_in


def peak_memory_bytes(steps: Steps) -> int | None:
    """Weights and optimizer state, plus the most that a step allocates. None where torch does not count.

    The allocator's own total would count the first values of the weights, which we keep.
    """
    device = steps.subject.device
    growth = [_growth(steps, index) for index in range(len(steps.batches)) if device.type in _COUNTED]
    if not growth:
        return None
    state = tensors_in(list(steps.optimizer.state.values()) if steps.optimizer else [])
    held = chain(steps.model.parameters(), steps.model.buffers(), (tensor for _, tensor in state))
    return max(growth) + sum(t.numel() * t.element_size() for t in held if t.device.type == device.type)


def cuda_graph_bytes(devices: Sequence[torch.device]) -> int:
    """A replayed CUDA graph allocates nothing: it works in a pool that it has set aside."""
    segments = torch.cuda.memory_snapshot() if devices[0].type == "cuda" else []
    here = [s for s in segments if s["device"] in {device.index for device in devices}]
    return sum(s["total_size"] for s in here if tuple(s["segment_pool_id"]) != (0, 0))


_COUNTED = ("cpu", "cuda", "xpu")


def _growth(steps: Steps, index: int) -> int:
    """Over several cards, the sum of their peaks."""
    steps.context.check_cancelled()
    if steps.subject.device.type == "cpu":
        return max(accumulate(cpu_allocations(lambda: steps.run(index)), initial=0))
    devices = steps.subject.devices
    synchronize(*devices)
    for device in devices:
        torch.accelerator.reset_peak_memory_stats(device)
    before = sum(map(torch.accelerator.memory_allocated, devices))
    steps.run(index)
    synchronize(*devices)
    return sum(map(torch.accelerator.max_memory_allocated, devices)) - before
