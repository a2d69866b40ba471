"""Takes one job at a time to the worker and back, and replaces a worker that is lost."""

import pickle
import queue
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from compile_explorer.errors import Cancelled, ExplorerError, TrialError
from compile_explorer.protocol.context import Heartbeat, Imported, Job, Outcome
from compile_explorer.protocol.fingerprint import digest_of_patches, fingerprint
from compile_explorer.protocol.imported_code import catalogue, relevant_modules
from compile_explorer.protocol.patches import Patch, find_patches, identity_at
from compile_explorer.protocol.transfer import JobPickler, NotTransferable, write_workload
from compile_explorer.protocol.user_code import is_users_module
from compile_explorer.results.events import Event, Notice, Progress, Sample
from compile_explorer.sessions.in_process import InProcess
from compile_explorer.sessions.run import Request
from compile_explorer.sessions.spare_worker import keep_as_spare, take_spare
from compile_explorer.sessions.worker_process import WorkerProcess, search_path
from compile_explorer.worker.execution import ImportJob, LoadJob, UnloadJob, WarmUpJob
from compile_explorer.workloads.subject import device_of

CANCEL_GRACE_S = 1.0
_POLL_S = 0.01
_LOADING_LIMIT_S = 3600.0


@dataclass(frozen=True)
class WriteJob:
    """Writes the workload for a process that we do not start. The worker only tells which code is patched."""

    path: Path
    plans = ()


class _MorePatches(Exception):
    """The job has imported a module that is patched here, so it has to start again."""


class Dispatcher:
    """Only the session's thread may use this, except for `closing` and `worker_pid`."""

    def __init__(self, in_process: bool, in_background: bool) -> None:
        self.closing = threading.Event()
        self._in_process = in_process
        self._here = InProcess(in_background)
        self._worker: WorkerProcess | None = None
        self._loaded: bytes | None = None
        self._refusal = (b"", "")
        self._file: Path | None = None
        self._patched_modules: set[str] = set()
        """Modules that the user has patched, and that a job imported only while it ran."""

    @property
    def worker_pid(self) -> int | None:
        worker = self._worker
        return worker.pid if worker else None

    def execute(self, request: Request) -> Outcome:
        if isinstance(request.run.job, UnloadJob):
            return self._leave_as_spare(request)
        if self._in_process:
            return self._here.execute(request)
        if isinstance(request.run.job, WriteJob):
            return self._write(request.run.job.path, request)
        try:
            while True:
                with suppress(_MorePatches):
                    loading = self._load_in_worker(request)
                    return loading if loading.error else self._exchange(request.run.job, request)
        except NotTransferable as error:
            if isinstance(request.run.job, WarmUpJob):
                return Outcome()
            reason = (
                f"{error} So it is measured in this process, where Cancel has to wait for a running compile. "
            )
        return self._here.execute(request, reason + "in_process=True asks for that.")

    def close(self) -> None:
        self._here.close()
        if self._worker:
            self._worker.stop()
        self._worker = self._loaded = self._file = None

    def _leave_as_spare(self, request: Request) -> Outcome:
        """A worker that has used an accelerator would go on holding some of its memory."""
        is_on_cpu = device_of(request.workload).type == "cpu"
        if self._worker and (self._file is None or (self._loaded and is_on_cpu)):
            outcome = self._exchange(request.run.job, request)
            if self._worker and not outcome.error:
                if self._file:
                    self._file.unlink(missing_ok=True)
                worker, self._worker = self._worker, None
                keep_as_spare(worker)
        self.close()
        return Outcome()

    def _write(self, path: Path, request: Request) -> Outcome:
        # Nobody will watch what its steps import.
        named = fingerprint(request.workload, request.workload.skeleton).modules
        libraries = [name for name in relevant_modules(named) if not is_users_module(sys.modules[name])]
        patches = self._patches(ImportJob(named, frozenset(libraries)), request)
        if isinstance(patches, Outcome):
            return patches
        write_workload(request.workload, path, patches)
        return Outcome()

    def _load_in_worker(self, request: Request) -> Outcome:
        found = fingerprint(request.workload, request.workload.skeleton)
        release_cached_memory()
        worker = self._worker if self._worker and self._worker.is_alive and self._loaded else None
        if worker and self._loaded == found.digest + digest_of_patches(find_patches(worker.code)):
            return Outcome()
        patches = self._patches(ImportJob(found.modules, frozenset(self._patched_modules)), request)
        if isinstance(patches, Outcome):
            return patches
        wanted = found.digest + digest_of_patches(patches)
        if wanted == self._refusal[0]:
            raise NotTransferable(self._refusal[1])
        assert self._worker is not None
        self._worker.patched |= {patch.place: identity_at(patch.place) for patch in patches}
        if self._file:
            with suppress(OSError):
                self._file.unlink()
        # The last file may still be mapped, so it must not be overwritten.
        file = self._file = self._worker.folder / f"workload-{time.monotonic_ns()}.pt"
        try:
            write_workload(request.workload, file, patches)
            on_cards = {device: size for device, size in found.sizes.items() if device.type != "cpu"}
            outcome = self._exchange(LoadJob(file, request.workload.name, on_cards), request)
        except ExplorerError as error:
            if isinstance(error, NotTransferable):
                self._refusal = (wanted, str(error))
            file.unlink(missing_ok=True)
            raise
        if not outcome.error:
            self._loaded = wanted
        return outcome

    def _patches(self, job: ImportJob, request: Request) -> tuple[Patch, ...] | Outcome:
        """The user's patches that a new worker lacks, or the `Outcome` if importing failed there."""
        if self._worker is None or not self._worker.is_alive or self._worker.has_stale_patch():
            self.close()
            request.run.emit(Progress("Starting the worker"))
            self._worker = take_spare() or WorkerProcess()
        worker, self._loaded = self._worker, None
        catalogue(relevant_modules(job.modules))  # The first takes a while, in which the worker is starting.
        worker.code = {}
        outcome = self._exchange(job, request)
        return outcome if outcome.error else find_patches(worker.code)

    def _exchange(self, job: Job[Any], request: Request) -> Outcome:
        assert self._worker is not None
        pickler = JobPickler(in_worker=False)
        message = pickler.dumps((job, request.settings), *job.plans)
        self._worker.send("job", search_path(), str(Path.cwd()), message)
        newly_patched: set[str] = set()
        outcome = self._follow(self._worker, pickler, request, job, newly_patched)
        if outcome.ends_worker:
            self.close()
        if newly_patched and not request.run.mailbox.cancelled.is_set():
            if newly_patched <= self._patched_modules:
                raise NotTransferable(
                    f"{min(newly_patched)} is patched, and a new process cannot import it ahead."
                )
            self._patched_modules |= newly_patched
            self._loaded = None
            raise _MorePatches
        if isinstance(outcome.error, NotTransferable):
            raise outcome.error
        return outcome

    def _follow(
        self,
        worker: WorkerProcess,
        pickler: JobPickler,
        request: Request,
        job: Job[Any],
        newly_patched: set[str],
    ) -> Outcome:
        """Pass messages both ways until the job ends, or has to be ended. It fills `newly_patched`."""
        run, limit_s = request.run, request.time_limit_s
        # The user's limit is for compiles and steps, not for imports and downloads.
        if isinstance(job, ImportJob | LoadJob):
            limit_s = max(limit_s, _LOADING_LIMIT_S)
        last_heard, cancelled_at, step_s = time.monotonic(), None, 0.0
        while True:
            now = time.monotonic()
            if cancelled_at is None and (
                run.mailbox.cancelled.is_set() or (newly_patched and job is run.job)
            ):
                cancelled_at = now
                worker.send("cancel")
            # A job in the middle of a slow step is left to finish it, and so keeps its worker.
            if self.closing.is_set() or (cancelled_at and now - cancelled_at > CANCEL_GRACE_S + 2 * step_s):
                return Outcome(error=Cancelled("The trial was cancelled."), ends_worker=True)
            while job is run.job and not newly_patched and not run.mailbox.plans.empty():
                plan = run.mailbox.plans.get()
                try:
                    worker.send("plan", pickler.dumps(plan, plan))
                except NotTransferable as error:
                    run.emit(Notice(f"{error} The earlier plan stays."))
            try:
                message = worker.messages.get(timeout=_POLL_S)
            except queue.Empty:
                # A forked child may hold the pipe open.
                if not worker.is_alive and now - last_heard > CANCEL_GRACE_S:
                    return Outcome(error=worker.death(), ends_worker=True)
                if now - last_heard > limit_s:
                    return Outcome(error=_hung(limit_s), ends_worker=True)
                continue
            if message is None:
                return Outcome(error=worker.death(), ends_worker=True)
            event = pickler.loads(message)
            if isinstance(event, Outcome):
                worker.pass_on_torch_logs()
                return event
            if isinstance(event, Imported):
                worker.code |= (code := pickle.loads(event.pickled_catalogue))
                if not isinstance(job, ImportJob):
                    newly_patched.update(patch.holder[0] for patch in find_patches(code))
            elif not (isinstance(event, Heartbeat) or newly_patched):
                step_s = max(event.eager_ms, event.plan_ms) / 1000 if _is_steady(event) else 0.0
                run.emit(event)
            last_heard = time.monotonic()


def release_cached_memory() -> None:
    """What this process has cached on a GPU is not free for the worker."""
    for device in (torch.cuda, torch.xpu):
        if device.is_initialized():
            device.empty_cache()


def _is_steady(event: Event) -> bool:
    return isinstance(event, Sample) and not event.recompiled


def _hung(limit_s: float) -> TrialError:
    return TrialError(
        f"One compile or step took longer than the time limit of {limit_s:g} s, so the worker was ended. "
        "If it needs that long, raise time_limit_s. The next trial starts a new worker."
    )
