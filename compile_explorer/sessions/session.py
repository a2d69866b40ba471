"""Runs jobs on one workload, one after another, in the background."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from compile_explorer.errors import ExplorerError, TrialError, WorkloadError
from compile_explorer.plans.plan import Plan
from compile_explorer.plans.regions import resolve
from compile_explorer.protocol.context import Job, Outcome
from compile_explorer.protocol.failures import explained
from compile_explorer.protocol.limits import require_seconds
from compile_explorer.protocol.torch_settings import Contexts, TorchSettings
from compile_explorer.results.events import Event, Progress
from compile_explorer.runtime.backends import check_settings
from compile_explorer.sessions.dispatch import Dispatcher, WriteJob
from compile_explorer.sessions.run import Request, Run
from compile_explorer.structure.tree import ModuleTree
from compile_explorer.torch_private.compilers import make_tracing_safe_for_threads
from compile_explorer.torch_private.measuring.trials import active_modes, allow_cuda_graphs_in_this_thread
from compile_explorer.worker.execution import UnloadJob, WarmUpJob
from compile_explorer.workloads.subject import device_of
from compile_explorer.workloads.workload import Workload

T = TypeVar("T")
TIME_LIMIT_S = 1800.0


class Session(AbstractContextManager["Session"]):
    """Returns at once, and starts the worker in the background. A worker that is lost is replaced.

    Args:
        workload: It is sent again whenever its model has changed. `session.workload` may be assigned.
        in_process: Run jobs on a thread of this process, where they can only be cancelled between steps.
        warm: Start the default backend's toolchain ahead of the first job.
        time_limit_s: How long one compile or one step may take before the worker counts as hung.
        in_background: The user's own code goes on meanwhile, as in a notebook.
    """

    def __init__(
        self,
        workload: Workload,
        in_process: bool = False,
        *,
        warm: bool = True,
        time_limit_s: float = TIME_LIMIT_S,
        in_background: bool = False,
    ) -> None:
        self.workload = require_workload(workload)
        self.time_limit_s = require_seconds("time_limit_s", time_limit_s)
        self._opener, self._contexts = threading.current_thread(), Contexts.current()
        self._warm = warm and not in_process
        self._dispatcher = Dispatcher(in_process, in_background)
        self._requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._unfinished: list[Run[Any]] = []
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="compile-explorer-session", daemon=True)
        if self._warm:
            self._warm_up(TorchSettings.current())
        make_tracing_safe_for_threads()
        self._thread.start()

    def start(self, job: Job[T], on_event: Callable[[Event], object] | None = None) -> Run[T]:
        """Queue `job` and return at once. A plan that cannot apply is refused here.

        `on_event` is called from a background thread. What it raises cancels the job, and `wait()` raises it.
        """
        workload = require_workload(self.workload)
        if (modes := active_modes()) and not isinstance(job, UnloadJob):
            raise TrialError(
                f"{modes[0]} is active in this thread only, so a trial would run without it. Enter it inside the "
                "step that you pass as step=, or leave it before you measure."
            )
        check = plan_checker(workload)
        for plan in job.plans:
            check(plan)
        if torch.cuda.is_initialized():
            allow_cuda_graphs_in_this_thread()  # Or a trial in this process might take them for its thread.
        if threading.current_thread() is self._opener:  # A search starts its jobs from a thread of its own.
            self._contexts = Contexts.current()
        run: Run[T] = Run(job, on_event, check)
        if not self._queue(run, TorchSettings.current()):
            raise TrialError("This session is closed. Open a new one.")
        return run

    @property
    def worker_pid(self) -> int | None:
        return self._dispatcher.worker_pid

    def close(self) -> None:
        """Cancel all jobs, end the worker and remove its files."""
        with self._lock:
            self._dispatcher.closing.set()
            unfinished = list(self._unfinished)
        for run in unfinished:
            run.cancel()
        self._requests.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _queue(self, run: Run[Any], settings: TorchSettings) -> bool:
        with self._lock:
            if self._dispatcher.closing.is_set():
                return False
            self._unfinished.append(run)
            workload = self._contexts.around(self.workload)
            self._requests.put(Request(run, workload, settings, self.time_limit_s))
            return True

    def _warm_up(self, settings: TorchSettings) -> None:
        """Nobody waits for this run. What fails in it fails again in the next job, and is raised there."""

        def tell_waiting_runs(event: Event) -> None:
            for run in self._unfinished[1:] if isinstance(event, Progress) else ():
                run.emit(event)

        self._queue(Run(WarmUpJob(), tell_waiting_runs, lambda plan: None), settings)

    def _serve(self) -> None:
        try:
            while request := self._requests.get():
                self._handle(request)
        finally:
            self._dispatcher.close()

    def _handle(self, request: Request) -> None:
        run, outcome = request.run, None
        if run.claim():
            try:
                outcome = self._dispatcher.execute(request)
            except ExplorerError as error:
                outcome = Outcome(error=error)
            except Exception as error:  # noqa: BLE001  The caller would wait for ever.
                self._dispatcher.close()
                outcome = Outcome(error=explained(error))
        with self._lock:
            self._unfinished.remove(run)
            is_idle = not self._unfinished
        if outcome is not None:
            if outcome.ends_worker and is_idle and self._warm and not isinstance(run.job, WarmUpJob):
                self._warm_up(request.settings)
            run.finish(outcome)


@contextmanager
def session_for_a_call(workload: Workload, in_process: bool, time_limit_s: float) -> Iterator[Session]:
    """For a call that blocks. If that ends well, its worker is left for the next, where that is safe."""
    with Session(workload, in_process, warm=False, time_limit_s=time_limit_s) as session:
        yield session
        session.start(UnloadJob()).wait()


def write_with_patches(workload: Workload, path: Path) -> None:
    """For `read_workload` in a process that is not our worker, such as Ray's or Nsight's."""
    with session_for_a_call(workload, False, TIME_LIMIT_S) as session:
        session.start(cast(Job[None], WriteJob(path))).wait()


def plan_checker(workload: Workload) -> Callable[[Plan], None]:
    """Raises what applying a plan would: a wrong selector, backend, mode or option. It reads the model once."""
    tree, device = cache(lambda: ModuleTree(workload.skeleton)), cache(lambda: device_of(workload))

    def check(plan: Plan) -> None:
        regions = resolve(tree(), plan)
        for settings in {region.settings for region in regions.values()} | {plan.function_settings}:
            if settings is not None:
                check_settings(settings, device())

    return check


def require_workload(workload: object) -> Workload:
    if not isinstance(workload, Workload):
        raise WorkloadError(
            f"Expected a ce.Workload, but got a {type(workload).__name__}. Pass ce.Workload(model, inputs)."
        )
    return workload
