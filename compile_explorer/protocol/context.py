"""What a job is, and what it is given to work with."""

import pickle
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

from compile_explorer.errors import Cancelled, ExplorerError
from compile_explorer.plans.plan import Plan
from compile_explorer.protocol.device_lock import device_lock, lock_name
from compile_explorer.protocol.imported_code import catalogue, relevant_modules
from compile_explorer.results.events import CardMemory, Event, Notice, Progress
from compile_explorer.workloads.cards import card_names, used_and_total_bytes
from compile_explorer.workloads.subject import Subject

T_co = TypeVar("T_co", covariant=True)
WAITING = "Waiting for another trial on this device"


class Job(Protocol[T_co]):
    """Any picklable object with these two members. It runs in the worker, and its result is pickled back."""

    @property
    def plans(self) -> tuple[Plan, ...]:
        """The plans to check, and whose backends to send along, before the worker is asked."""

    def run(self, context: "Context") -> T_co: ...


@dataclass(frozen=True)
class PlanJob:
    """The base of a job that runs one plan."""

    plan: Plan

    @property
    def plans(self) -> tuple[Plan, ...]:
        return (self.plan,)


@dataclass(frozen=True)
class Mailbox:
    """What the caller tells a running job."""

    cancelled: threading.Event = field(default_factory=threading.Event)
    plans: "queue.SimpleQueue[Plan]" = field(default_factory=queue.SimpleQueue)


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    error: ExplorerError | None = None
    ends_worker: bool = False
    """The worker is gone, or is not fit for another job."""


@dataclass(frozen=True)
class Heartbeat(Event):
    """Shows that a job is not hung. Callers never see it."""


@dataclass(frozen=True)
class Imported(Event):
    """Code that the worker has imported, for the caller to compare with its own. Callers never see it."""

    pickled_catalogue: bytes


@dataclass
class WorkerState:
    """What a process keeps from one job to the next."""

    in_process: bool
    subject: Subject | None = None
    toolchain_s: dict[str, float] = field(default_factory=dict)
    """For each toolchain that has been started, how long that took."""
    trials: int = 0
    """How many have run on this subject."""
    first_size: int = 0
    """The bytes that the process held after the first of them."""
    loaded: tuple[Path, bytes] | None = None
    """In a worker: the subject's file, and its fingerprint before any trial."""
    is_touched: bool = False
    """A trial has run since that fingerprint was last seen."""
    is_unfit: bool = False
    """A job has left the process unfit for timing."""
    has_profiled_cuda: ClassVar[bool] = False
    """The profiler stays attached to the user's process, whichever session started it."""
    module_names: frozenset[str] = frozenset()
    """In a worker: the modules that the workload names."""
    reported: set[str] = field(default_factory=set)
    """The modules whose code the caller has been told of."""


@dataclass
class Context:
    worker: WorkerState
    mailbox: Mailbox
    emit: Callable[[Event], None]
    notes: list[str] = field(default_factory=list)
    """The notices so far."""
    _holds_device: bool = False
    _stage: str = ""
    _next_heartbeat: float = 0.0
    _card_memory: CardMemory | None = None

    @property
    def subject(self) -> Subject:
        """The loaded workload."""
        assert self.worker.subject is not None, "a session loads the workload before any job"
        return self.worker.subject

    def progress(self, stage: str) -> None:
        self.check_cancelled()
        self._stage = stage
        self.emit(Progress(stage, is_waiting=stage == WAITING))

    def notice(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.emit(Notice(text))

    def check_cancelled(self) -> None:
        """Call this between steps: a job that stops by itself keeps its worker."""
        if self.mailbox.cancelled.is_set():
            raise Cancelled("The trial was cancelled.")
        if time.monotonic() > self._next_heartbeat:
            self._next_heartbeat = time.monotonic() + 0.25
            self.emit(Heartbeat())
            self._report_cards()

    def report_imports(self) -> None:
        """A step may import more, and the caller starts the job again if it has patched any of that."""
        worker = self.worker
        if worker.module_names and (
            new := [name for name in relevant_modules(worker.module_names) if name not in worker.reported]
        ):
            worker.reported.update(new)
            self.emit(Imported(pickle.dumps(catalogue(new))))

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keeps this user's other trials, in any process, off the device. It may be nested."""
        if self._holds_device:
            yield
            return

        stage = self._stage

        def while_waiting() -> None:
            self.check_cancelled()
            if self._stage != WAITING:
                self.progress(WAITING)

        with ExitStack() as locks:
            # One order, so that no two trials deadlock.
            for device in sorted(self.subject.devices, key=lock_name):
                locks.enter_context(device_lock(device, while_waiting))
            if stage and self._stage != stage:
                self.progress(stage)
            self._holds_device = True
            try:
                yield
            finally:
                self._holds_device = False

    def _report_cards(self) -> None:
        if (subject := self.worker.subject) and subject.device.type == "cuda":
            found = CardMemory(card_names(subject.devices), *used_and_total_bytes(subject.devices))
            if found != self._card_memory:
                self._card_memory = found
                self.emit(found)
