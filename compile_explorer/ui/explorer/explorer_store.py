"""What an explorer owns: its workload, its plan, and the session whose worker runs its jobs."""

import time
from collections.abc import Callable
from typing import Any

from compile_explorer.errors import ModelError, TrialError
from compile_explorer.plans.plan import Plan
from compile_explorer.runtime.backends import default_device
from compile_explorer.sessions.run import Run
from compile_explorer.sessions.session import Session
from compile_explorer.sessions.spare_worker import end_spare
from compile_explorer.structure.tree import ModuleTree
from compile_explorer.ui.editing.store import Store
from compile_explorer.ui.model import marks
from compile_explorer.workloads.subject import device_of
from compile_explorer.workloads.weightless import is_too_large
from compile_explorer.workloads.workload import Workload

POLL_S = 0.02


class ExplorerStore(Store):
    """An explorer's plan is only kept in the state. It is never applied to the user's own model."""

    def __init__(self, workload: Workload, in_process: bool) -> None:
        try:
            device, why_not_runnable = device_of(workload), ""
        except ModelError as error:  # A model without weights can still be planned for.
            device, why_not_runnable = default_device(), str(error)
        super().__init__(workload.name, ModuleTree(workload.skeleton), device)
        self.update(why_not_runnable=why_not_runnable)
        self.workload, self._in_process = workload, in_process
        self.session: Session | None = None
        self.is_closed = False
        self.is_model_in_use: Callable[[], bool] = lambda: False
        """A monitor's explorer gets its clicks in the middle of the user's loop."""
        self.run: Run[Any] | None = None
        self.outcome: Any = None
        """The last job, and what it gave."""
        self.ends_with_page: Run[Any] | None = None
        """The run that the Live button started. It ends when the widget is removed, as its Stop button is gone."""

    def put_plan(self, plan: Plan, **history: tuple[Plan, ...]) -> None:
        if self.run and self.state.is_live and plan != self.state.plan and not self.run.done:
            self.run.switch(plan)
        self.update(**marks.plan_fields(self.outline, plan), **history)

    def require_open(self) -> None:
        if self.is_closed:
            raise TrialError("This explorer is closed. Open another with ce.explore.")

    def open_session(self, may_warm: bool = True) -> Session:
        with self.lock:
            if self.session is None:
                # Warming Inductor takes many seconds, which a plan for other backends need not wait for.
                backends = [region.settings.backend for region in self.state.regions.values()]
                warm = may_warm and (not backends or "auto" in backends or "inductor" in backends)
                self.session = Session(self.workload, self._in_process, warm=warm, in_background=True)
            return self.session

    def warm_up(self) -> None:
        is_free = not (self.is_closed or self.is_model_in_use())
        if is_free and not (self.state.why_not_runnable or is_too_large(self.workload)):
            self.open_session()

    def end_worker(self, unless_running: bool = False) -> None:
        """Cancel the job and end the worker. The next job starts a new worker."""
        with self.lock:
            if unless_running and self.state.busy:
                return
            session, self.session, run = self.session, None, self.run
        if run and not run.done:
            run.cancel()
        if session:
            session.close()
        while self.run is run and self.state.busy:  # Tuning winds up on a thread of its own.
            time.sleep(POLL_S)

    def close(self) -> None:
        if self.session is None and not (self.is_closed or self._in_process):
            end_spare()  # A worker may have been started ahead for this explorer, and never taken.
        self.is_closed = True
        self.end_worker()
