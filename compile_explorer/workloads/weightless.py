"""A workload that is traced from its structure alone, so that nothing loads its weights."""

import torch

from compile_explorer.runtime.backends import default_device
from compile_explorer.workloads.room import free_bytes
from compile_explorer.workloads.workload import Workload


class Weightless(Workload):
    """Its subject is the skeleton, on the meta device."""


def for_tracing(workload: Workload) -> Workload:
    """`workload` itself, if its weights are here anyway."""
    return _recast(workload, Weightless) if _lacks_weights(workload) else workload


def for_rehearsal(workload: Workload) -> Workload:
    """It stays where it is, but a model given by name gets the dtype that it would have on a card."""
    traced = _recast(workload, type(for_tracing(workload)))
    traced.optimizer = None  # It is in no region, and holds the real weights.
    if isinstance(workload.model, str):
        traced.device = torch.device("cpu")
        traced.dtype = workload.dtype or getattr(getattr(workload.skeleton, "config", None), "dtype", None)
    return traced


def with_weights(workload: Workload) -> Workload:
    return _recast(workload, Workload)


def _lacks_weights(workload: Workload) -> bool:
    if isinstance(workload.model, str):
        return True
    # Accelerate keeps offloaded weights on the meta device between calls.
    is_offloaded = any(hasattr(module, "_hf_hook") for module in workload.skeleton.modules())
    return not is_offloaded and any(parameter.is_meta for parameter in workload.skeleton.parameters())


def is_too_large(workload: Workload) -> bool:
    """Whether the weights of a model given by name would surely not fit on its device."""
    if not isinstance(workload.model, str):
        return False
    device = workload.device or default_device()
    width = workload.dtype.itemsize if workload.dtype else 4 if device.type == "cpu" else 2
    # Asking a card for its free memory would start a context on it.
    room = (
        torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else free_bytes(device)
    )
    return width * sum(parameter.numel() for parameter in workload.skeleton.parameters()) > room


def _recast(workload: Workload, kind: type[Workload]) -> Workload:
    duplicate = kind.__new__(kind)
    vars(duplicate).update(vars(workload))
    return duplicate
