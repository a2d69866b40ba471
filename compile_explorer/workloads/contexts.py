"""Autocast and the default device belong to the caller's thread, so a trial's thread or process has to be told."""

import copy
from dataclasses import dataclass

import torch

from compile_explorer.workloads.subject import device_of
from compile_explorer.workloads.workload import Workload


@dataclass(frozen=True)
class Contexts:
    autocast: dict[str, torch.dtype]
    """By the type of device."""
    default_device: torch.device

    @classmethod
    def current(cls) -> "Contexts":
        kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu", "mps"))
        return cls({kind: torch.get_autocast_dtype(kind) for kind in kinds}, torch.get_default_device())

    def around(self, workload: Workload) -> Workload:
        """A workload whose steps run under them. Its own `autocast=` wins."""
        if not self.autocast and self.default_device.type == "cpu":
            return workload
        inside = copy.copy(workload)
        inside.skeleton = workload.skeleton
        inside.autocast = workload.autocast or self.autocast.get(device_of(workload).type)
        # The meta device is for building a model, and would leave a step nothing to compute.
        inside.default_device = None if self.default_device.type in ("cpu", "meta") else self.default_device
        return inside
