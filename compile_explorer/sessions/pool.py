"""Spreads jobs over devices, one at a time on each, from a thread that the caller can cancel."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

from compile_explorer.errors import Cancelled, ExplorerError, ModelError, WorkloadError
from compile_explorer.protocol.context import Job, Outcome
from compile_explorer.protocol.failures import explained
from compile_explorer.results.events import Event, Notice, Progress
from compile_explorer.sessions.run import Run
from compile_explorer.torch_private.measuring.trials import changed_compiler_configs, compiler_configs

T = TypeVar("T")
Listener = Callable[[Event], object]
_POLL_S = 0.02


@dataclass(frozen=True)
class Advance(Event):
    """One of several trials has ended. `total` is an estimate, and may change."""

    done: int
    total: int
    text: str


class DeviceSession(Protocol):
    """One device with the workload on it: a `Session`, here or behind Ray."""

    def start(self, job: Job[T], on_event: Listener | None = None) -> Run[T]: ...


class Pool:
    def __init__(self, sessions: Sequence[DeviceSession], run: Run[Any]) -> None:
        self.sessions, self.emit, self.cancelled = sessions, run.emit, run.mailbox.cancelled

    def run(
        self, jobs: Iterable[tuple[str, Job[T]] | None], should_stop: Callable[[], bool] = lambda: False
    ) -> Iterator[tuple[str, T | ExplorerError]]:
        """Each job's result or error, as it ends. An error that every job would meet is raised.

        A job is taken from `jobs` only once a session is free, so earlier results can decide what comes next.
        None means that there is none until another job has ended.
        """
        waiting = iter(jobs)
        running: dict[DeviceSession, tuple[str, Run[T]]] = {}
        try:
            while True:
                is_stopping = self.cancelled.is_set() or should_stop()
                for session in self.sessions:
                    if session not in running and not is_stopping and (entry := next(waiting, None)):
                        name, job = entry
                        running[session] = name, session.start(job, partial(self._pass_on, name))
                if not running:
                    return
                time.sleep(_POLL_S)
                for session, (name, run) in list(running.items()):
                    if run.done:
                        del running[session]
                        outcome = _outcome(run)
                        if isinstance(outcome, Cancelled) and not is_stopping:
                            self.cancelled.set()  # Its session was closed.
                        yield name, outcome
                    elif is_stopping:
                        run.cancel()
        finally:
            for _, run in running.values():
                run.cancel()

    def _pass_on(self, name: str, event: Event) -> None:
        if isinstance(event, Progress):
            self.emit(Progress(f"{name}: {event.stage}", event.is_waiting))
        elif isinstance(event, Notice):
            self.emit(event)


def start_on(
    sessions: Sequence[DeviceSession], work: Callable[[Pool], T], on_event: Listener | None
) -> Run[T]:
    """Runs `work` on a thread. Cancelling stops its jobs, and `wait()` then gives what `work` returns."""
    run: Run[T] = Run(work, on_event, lambda plan: None)
    run.claim()
    configs = changed_compiler_configs()  # They belong to the caller's thread.

    def serve() -> None:
        try:
            with compiler_configs(configs):
                outcome = Outcome(work(Pool(sessions, run)))
        except Exception as error:  # noqa: BLE001  wait() raises it.
            outcome = Outcome(error=error if isinstance(error, ExplorerError) else explained(error))
        run.finish(outcome)

    threading.Thread(target=serve, name="compile-explorer-pool", daemon=True).start()
    return run


def _outcome(run: Run[T]) -> T | ExplorerError:
    try:
        return run.wait()
    except (ModelError, WorkloadError):
        raise
    except ExplorerError as error:
        return error
