"""How much memory is left for copies of weights."""

from collections import Counter
from collections.abc import Iterable, Mapping

import psutil
import torch

from compile_explorer.errors import WorkloadError

SMALL_BYTES = 2**20
"""Tensors up to this size are always copied. Batch norm writes its statistics without declaring it."""


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def bytes_by_device(storages: Iterable[torch.UntypedStorage]) -> dict[torch.device, int]:
    sizes: Counter[torch.device] = Counter()
    for storage in {id(storage): storage for storage in storages}.values():
        sizes[storage.device] += storage.nbytes()
    return {device: size for device, size in sizes.items() if device.type != "meta"}


def require_room_for_copy(name: str, sizes: Mapping[torch.device, int]) -> None:
    for device, size in sizes.items():
        if size > (free := free_bytes(device)):
            remedy = (
                "Measure it in the worker, which maps the weights from a file."
                if device.type == "cpu"
                else f"Keep yours on the CPU with model.cpu(), and pass device={str(device)!r} to ce.Workload."
            )
            raise WorkloadError(
                f"A trial runs on a copy of {name}, so that yours cannot change. The copy needs "
                f"{size / 2**30:.1f} GiB on {device}, which has {free / 2**30:.1f} GiB free. {remedy} "
                "Or delete yours and pass the model's name or folder, or measure fewer layers."
            )
