"""Running one job where the model is: in the worker, or on a thread of the caller."""

import gc
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from compile_explorer.errors import TrialError
from compile_explorer.protocol.context import Context, Job, Outcome
from compile_explorer.protocol.failures import explained, ran_out_of_memory
from compile_explorer.protocol.namespaces import forget_namespaces
from compile_explorer.protocol.torch_settings import TorchSettings
from compile_explorer.protocol.transfer import read_workload
from compile_explorer.torch_private.toolchain_files import toolchain_files_from
from compile_explorer.torch_private.trials import (
    allow_cuda_graphs_in_this_thread,
    compiler_configs,
    reset_compiler,
)
from compile_explorer.worker.stepping.toolchain_cache import ToolchainCache, cache_folder
from compile_explorer.workloads.randomness import own_randomness
from compile_explorer.workloads.subject import load_subject
from compile_explorer.workloads.workload import Workload


@dataclass(frozen=True)
class LoadJob:
    source: Workload | Path
    plans = ()

    def run(self, context: Context) -> None:
        context.progress("Loading the model")
        host = context.host
        had_one, host.subject, host.trials, host.first_size = host.subject is not None, None, 0, 0
        if had_one and not host.in_process:
            forget_namespaces()
            reset_compiler()
            gc.collect()  # Two models may not fit.
        with own_randomness():
            workload = read_workload(self.source) if isinstance(self.source, Path) else self.source
            host.subject = load_subject(workload)


def execute(job: Job[Any], context: Context, settings: TorchSettings) -> Outcome:
    subject = context.host.subject
    device = subject.device if subject else torch.device("cpu")
    try:
        if device.type == "cuda":
            allow_cuda_graphs_in_this_thread()
        # Streams, events and memory statistics all belong to the current device.
        with (
            compiler_configs(settings.compiler_configs),
            torch.accelerator.device_index(_index(device)),
            toolchain_files_from(ToolchainCache(cache_folder(), context.notice)),
        ):
            return Outcome(job.run(context))
    except BaseException as error:  # noqa: BLE001  Even a step that calls sys.exit() must give an outcome.
        failure = explained(error)
        if _responds(device):
            return Outcome(error=failure, spent=ran_out_of_memory(error))
        remedy = "Restart the kernel." if context.host.in_process else "The next trial starts a new worker."
        dead = TrialError(f"{failure}\nThis left {device} unusable in the measuring process. {remedy}")
        dead.__notes__ = getattr(failure, "__notes__", [])
        return Outcome(error=dead, spent=True)


def _index(device: torch.device) -> int | None:
    return device.index if device.type in ("cuda", "xpu") else None


def _responds(device: torch.device) -> bool:
    """After a device-side assertion or an illegal access, every CUDA call in the process fails."""
    try:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
    except RuntimeError:
        return False
    return True
