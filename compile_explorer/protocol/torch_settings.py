"""The caller's torch settings, which a job has to run under too."""

import copy
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch

from compile_explorer.torch_private.measuring.trials import changed_compiler_configs
from compile_explorer.workloads.changed_settings import ATTENTION_KERNELS, BACKEND_FLAGS, matmul_precision
from compile_explorer.workloads.subject import device_of
from compile_explorer.workloads.workload import Workload


@dataclass(frozen=True)
class TorchSettings:
    threads: int
    default_dtype: torch.dtype
    deterministic: tuple[bool, bool]
    matmul_precision: str
    cudnn_tf32: bool
    flags: dict[str, Any]
    attention_kernels: dict[str, bool]
    attention_fast_path: bool
    compiler_configs: dict[str, dict[str, Any]]

    @classmethod
    def current(cls) -> "TorchSettings":
        # torch has two ways to ask for TF32, and reading the older raises once the newer has been used.
        cudnn_tf32 = True
        with suppress(RuntimeError):
            cudnn_tf32 = torch.backends.cudnn.allow_tf32
        return cls(
            torch.get_num_threads(),
            torch.get_default_dtype(),
            (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            matmul_precision(),
            cudnn_tf32,
            {name: attrgetter(name)(torch.backends) for name in BACKEND_FLAGS},
            {name: getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in ATTENTION_KERNELS},
            torch.backends.mha.get_fastpath_enabled(),
            changed_compiler_configs(),
        )

    def set_globals(self) -> None:
        """All but `compiler_configs`, which belong to a thread."""
        now = self.current()
        if self.threads != now.threads:
            torch.set_num_threads(self.threads)
        if self.deterministic != now.deterministic:
            torch.use_deterministic_algorithms(self.deterministic[0], warn_only=self.deterministic[1])
        torch.set_default_dtype(self.default_dtype)
        torch.set_float32_matmul_precision(self.matmul_precision)
        torch.backends.cudnn.allow_tf32 = self.cudnn_tf32
        for name, value in self.flags.items():
            owner, flag = name.rsplit(".", 1)
            setattr(attrgetter(owner)(torch.backends), flag, value)
        torch.backends.mha.set_fastpath_enabled(self.attention_fast_path)
        for name, is_on in self.attention_kernels.items():
            getattr(torch.backends.cuda, f"enable_{name}_sdp")(is_on)


@dataclass(frozen=True)
class Contexts:
    """Autocast and the default device belong to the caller's thread, so a trial's thread has to be told."""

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
