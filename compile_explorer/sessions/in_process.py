"""Running a job on a thread of the user's own process, on a copy of the workload."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from compile_explorer.errors import WorkloadError
from compile_explorer.protocol.context import Context, Heartbeat, Outcome, WorkerState
from compile_explorer.protocol.private_copy import PrivateCopy, private_copy
from compile_explorer.protocol.torch_settings import TorchSettings
from compile_explorer.results.events import Event, Progress
from compile_explorer.sessions.run import Request
from compile_explorer.worker.execution import LoadJob, execute
from compile_explorer.workloads.randomness import generators_left_alone
from compile_explorer.workloads.workload import Workload


class InProcess:
    def __init__(self, in_background: bool) -> None:
        self._in_background = in_background
        self._worker = WorkerState(in_process=True)
        self._loaded_by_name: Workload | None = None

    def execute(self, request: Request, reason: str = "") -> Outcome:
        def emit(event: Event) -> None:
            if not isinstance(event, Heartbeat):
                request.run.emit(event)

        context = Context(self._worker, request.run.mailbox, emit)
        if reason:
            context.notice(reason)
        context.emit(Progress("Copying the model"))
        copy = request.variables.run(private_copy, request.workload)
        try:
            if self._in_background:
                _require_nothing_global(copy)
            with copy.in_force(), generators_left_alone() if self._in_background else _settings_put_back():
                outcome = self._load(copy.workload, request, context)
                if not outcome.error:
                    outcome = execute(request.run.job, context, request.settings)
        finally:
            copy.discard()
            if self._loaded_by_name is None:
                self.close()  # The next job copies the model as it is then.
        if copy.refusals.first:
            return Outcome(error=WorkloadError(copy.refusals.first))
        return Outcome(outcome.value, outcome.error)

    def close(self) -> None:
        self._worker.subject = self._loaded_by_name = None

    def _load(self, copy: Workload, request: Request, context: Context) -> Outcome:
        if self._worker.subject and self._loaded_by_name is request.workload:
            self._worker.subject = replace(self._worker.subject, workload=copy)
            return Outcome()
        self._loaded_by_name = request.workload if isinstance(request.workload.model, str) else None
        return execute(LoadJob(copy), context, request.settings)


@contextmanager
def _settings_put_back() -> Iterator[None]:
    """Only while the caller waits is every change the trial's."""
    settings, environment = TorchSettings.current(), dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment.items() - os.environ.items())
        if replace(TorchSettings.current(), compiler_configs=settings.compiler_configs) != settings:
            settings.set_globals()


def _require_nothing_global(copy: PrivateCopy) -> None:
    """A copy of a patch or of a global hook takes the original's place for every thread."""
    names = [f"The patch to {patch}" for patch in copy.patches] + ["A global hook"] * bool(copy.global_hooks)
    names += [slot.owner for slot, _ in copy.slots]
    if names:
        raise WorkloadError(
            f"{names[0]} holds objects of yours, and a trial in this process cannot use a copy of it while your "
            "notebook goes on. Measure in the worker, or with a call that blocks, such as ce.measure."
        )
