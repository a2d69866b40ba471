"""The caller's handle on one job, and the request that carries it."""

import threading
import time
from collections.abc import Callable
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

from compile_explorer.errors import Cancelled, StillRunning, TrialError
from compile_explorer.plans.plan import Plan
from compile_explorer.protocol.context import Mailbox, Outcome
from compile_explorer.protocol.torch_settings import TorchSettings
from compile_explorer.results.events import Event, Finished
from compile_explorer.workloads.workload import Workload

T = TypeVar("T")


class Run(Generic[T]):
    """Made by `Session.start`. `done`, `wait`, `cancel` and `switch` may be used from any thread."""

    def __init__(
        self, job: Any, on_event: Callable[[Event], object] | None, check: Callable[[Plan], None]
    ) -> None:
        self.job = job
        self.mailbox = Mailbox()
        self._on_event, self._check = on_event, check
        self._outcome: Outcome | None = None
        self._listener_error: Exception | None = None
        self._claim = threading.Lock()
        self._finisher: threading.Thread | None = None
        self._released = threading.Event()

    @property
    def done(self) -> bool:
        return self._outcome is not None

    def wait(self, timeout: float | None = None) -> T:
        """The job's result. It raises the job's error, `Cancelled`, or `StillRunning` after `timeout` s."""
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        # Short waits, because a long one cannot be interrupted on Windows.
        while threading.current_thread() is not self._finisher and not self._released.wait(0.02):
            if time.monotonic() >= deadline:
                raise StillRunning(f"The trial is still running after {timeout} s. Wait again, or cancel it.")
        outcome = cast(Outcome, self._outcome)
        if error := self._listener_error or outcome.error:
            raise error
        return cast(T, outcome.value)

    def cancel(self) -> None:
        """Ask the job to stop, and return at once. A job that does not stop is ended with its worker."""
        self.mailbox.cancelled.set()
        if self.claim():
            self.finish(Outcome(error=Cancelled("The trial was cancelled before it began.")))

    def switch(self, plan: Plan) -> None:
        """Have a live job go on under `plan`. A plan that is refused leaves the job as it is."""
        if self.done or not getattr(self.job, "takes_plans", False):
            raise TrialError("Only a live job that is still running can switch plans. Start a new one.")
        self._check(plan)
        self.mailbox.plans.put(plan)

    def claim(self) -> bool:
        """True for the first caller only, who then has to call `finish`."""
        return self._claim.acquire(blocking=False)

    def emit(self, event: Event) -> None:
        if self._on_event is None:
            return
        try:
            self._on_event(event)
        except Exception as error:  # noqa: BLE001  wait() raises it.
            self._listener_error = self._listener_error or error
            self.mailbox.cancelled.set()

    def finish(self, outcome: Outcome) -> None:
        self._outcome, self._finisher = outcome, threading.current_thread()
        self.emit(Finished())
        self._on_event = None
        self._released.set()


@dataclass(frozen=True)
class Request:
    run: Run[Any]
    workload: Workload
    settings: TorchSettings
    time_limit_s: float
    variables: Context = field(default_factory=copy_context)
    """The values of the caller's `ContextVar`s."""
