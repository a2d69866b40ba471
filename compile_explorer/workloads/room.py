"""How much memory is left for copies of weights."""

import psutil
import torch

SMALL_BYTES = 2**20
"""Tensors up to this size are always copied. Batch norm writes its statistics without declaring it."""


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
