"""The accelerators that a model is on. With `device_map="auto"` there are several."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain

import torch
from torch import nn


def devices_of(model: nn.Module, first: torch.device) -> tuple[torch.device, ...]:
    """`first`, then the others of its kind that hold a weight or a buffer."""
    if first.type not in ("cuda", "xpu"):
        return (first,)
    if first.index is None:
        first = torch.device(first.type, torch.accelerator.current_device_index())
    used = {tensor.device for tensor in chain(model.parameters(), model.buffers())}
    return (first, *sorted((device for device in used - {first} if device.type == first.type), key=str))


def card_names(devices: Iterable[torch.device]) -> str:
    """Such as "2 × NVIDIA H100"; empty for devices that have no name."""
    getters = ((getattr(torch.get_device_module(d), "get_device_name", None), d) for d in devices)
    names = Counter(get_name(device) for get_name, device in getters if get_name)
    return ", ".join(name if count == 1 else f"{count} × {name}" for name, count in names.items())


def used_and_total_bytes(devices: Iterable[torch.device]) -> tuple[int, int]:
    """Of all processes, as the driver counts. Asking waits for no kernel."""
    free, total = map(sum, zip(*(torch.get_device_module(d).mem_get_info(d) for d in devices), strict=True))
    return total - free, total
