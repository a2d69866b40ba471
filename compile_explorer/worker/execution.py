"""Running one job where the model is: in the worker, or on a thread of the caller."""

import gc
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from compile_explorer.errors import TrialError
from compile_explorer.plans.settings import Settings
from compile_explorer.protocol.context import Context, Job, Outcome, WorkerState
from compile_explorer.protocol.failures import explained, ran_out_of_memory
from compile_explorer.protocol.fingerprint import fingerprint
from compile_explorer.protocol.namespaces import forget_namespaces
from compile_explorer.protocol.surroundings import forget_surroundings
from compile_explorer.protocol.torch_settings import TorchSettings
from compile_explorer.protocol.transfer import NotTransferable, read_workload
from compile_explorer.torch_private.measuring.probes import require_known_torch
from compile_explorer.torch_private.measuring.toolchain_files import toolchain_files_from
from compile_explorer.torch_private.measuring.trials import (
    allow_cuda_graphs_in_this_thread,
    compiler_configs,
    reset_compiler,
)
from compile_explorer.worker.stepping.toolchain import start_toolchains
from compile_explorer.worker.stepping.toolchain_cache import ToolchainCache, cache_folder
from compile_explorer.workloads.randomness import own_randomness
from compile_explorer.workloads.room import require_room_for_copy
from compile_explorer.workloads.subject import Subject, load_subject
from compile_explorer.workloads.workload import Workload


@dataclass(frozen=True)
class ImportJob:
    """Drops the workload with its patches, imports `modules`, and reports all the code that they draw on."""

    modules: frozenset[str]
    also: frozenset[str] = frozenset()
    """More to import. What these draw on is not reported."""
    plans = ()

    def run(self, context: Context) -> None:
        _unload(context.worker)
        for name in sorted(self.modules | self.also):
            # If the workload needs it, loading meets the same error, and reports it.
            with suppress(Exception):
                import_module(name)
        context.worker.module_names, context.worker.reported = self.modules, set()


@dataclass(frozen=True)
class LoadJob:
    source: Workload | Path
    name: str = ""
    needs: Mapping[torch.device, int] = field(default_factory=dict)
    """The bytes that loading takes on each device, once the earlier workload is gone."""
    plans = ()

    def run(self, context: Context) -> None:
        context.progress("Loading the model")
        require_known_torch()
        context.worker.trials = context.worker.first_size = 0
        _unload(context.worker)
        require_room_for_copy(self.name, self.needs)
        _load(context.worker, self.source)


@dataclass(frozen=True)
class WarmUpJob:
    """Starts the default toolchain before anybody waits for it."""

    plans = ()

    def run(self, context: Context) -> None:
        with context.exclusive():
            start_toolchains(context, [Settings()])


@dataclass(frozen=True)
class UnloadJob:
    """Drops the workload. The toolchains stay started."""

    plans = ()

    def run(self, context: Context) -> None:
        _unload(context.worker)
        context.worker.trials, context.worker.module_names = 0, frozenset()


def execute(job: Job[Any], context: Context, settings: TorchSettings) -> Outcome:
    subject = context.worker.subject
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
            if not isinstance(job, ImportJob | LoadJob | UnloadJob):
                _load_again_if_changed(context.worker)
            return Outcome(job.run(context), ends_worker=context.worker.is_unfit)
    except BaseException as error:  # noqa: BLE001  Even a step that calls sys.exit() must give an outcome.
        failure = explained(error)
        if _responds(device):
            return Outcome(error=failure, ends_worker=ran_out_of_memory(error) or context.worker.is_unfit)
        remedy = "Restart the kernel." if context.worker.in_process else "The next trial starts a new worker."
        dead = TrialError(f"{failure}\nThis left {device} unusable in the measuring process. {remedy}")
        dead.__notes__ = getattr(failure, "__notes__", [])
        return Outcome(error=dead, ends_worker=True)


def _load(worker: WorkerState, source: Workload | Path) -> None:
    _unload(worker)
    with own_randomness():
        workload = read_workload(source) if isinstance(source, Path) else source
        worker.subject = load_subject(workload)
    if isinstance(source, Path):
        worker.loaded = source, _fingerprint(worker.subject)


def _unload(worker: WorkerState) -> None:
    had_one, worker.subject, worker.loaded, worker.is_touched = (
        worker.subject is not None,
        None,
        None,
        False,
    )
    if worker.in_process:
        return
    forget_surroundings()  # Even a load that failed may have installed them.
    forget_namespaces()
    if had_one:
        reset_compiler()
        gc.collect()  # Two models may not fit.


def _load_again_if_changed(worker: WorkerState) -> None:
    """A trial may have written where nothing puts things back, and the next would measure another model."""
    if worker.is_touched and worker.loaded and worker.subject:
        file, as_loaded = worker.loaded
        if _fingerprint(worker.subject) != as_loaded:
            _load(worker, file)
    worker.is_touched = False


def _fingerprint(subject: Subject) -> bytes:
    try:
        return fingerprint(subject.workload, subject.model).digest
    except NotTransferable:  # A step has stored something that cannot be pickled, so it has changed.
        return os.urandom(8)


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
