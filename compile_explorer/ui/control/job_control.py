"""The part of an explorer that runs jobs in the background, and keeps what they report."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from compile_explorer.errors import Cancelled, ExplorerError, ModelError, StillRunning, TrialError
from compile_explorer.plans.plan import Plan
from compile_explorer.protocol.limits import require_seconds
from compile_explorer.results.events import Event, Finished
from compile_explorer.results.module_times import Profile
from compile_explorer.results.result import Result
from compile_explorer.results.tuning import Tuning
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.sessions.run import Run
from compile_explorer.sessions.session import Session
from compile_explorer.structure.tree import ModuleTree
from compile_explorer.trials.tune import TUNE_BUDGET_S, TUNE_STEPS, start_tune
from compile_explorer.ui.control.editor import Editor, action
from compile_explorer.ui.model.activity import Activity, Kind
from compile_explorer.worker.jobs.live_job import LiveJob
from compile_explorer.worker.jobs.measure_job import SAMPLING_S, MeasureJob
from compile_explorer.worker.jobs.profile_job import ProfileJob
from compile_explorer.workloads.workload import Workload

_SETTLED_STEPS = 10
_GLANCE_S = 0.02
_LONGEST_LINGER_S = 0.25


class Runner(Editor):
    def __init__(self, workload: Workload, plan: Plan | None, in_process: bool) -> None:
        super().__init__(workload)
        self._in_process = in_process
        self._run: Run[Any] | None = None
        self._unraised: Exception | None = None
        self._outcome: Any = None
        self._closed = False
        self._linger_until = 0.0
        if plan is not None:
            self._adopt(plan)
        self._session: Session | None = None

    @property
    def results(self) -> list[Result]:
        """Every finished trial, oldest first."""
        return list(self._state.results)

    @property
    def running(self) -> bool:
        return self._state.busy

    def status(self) -> dict[str, RegionStatus]:
        """What each region of the running job, or else of the last one, has done."""
        activity = self._state.activity
        return {path: activity.status(path) for path in activity.regions} if activity else {}

    @action
    def run(self, *, sampling_s: float = SAMPLING_S, warm_compile: bool = True) -> None:
        """Start measuring the plan against eager. The keywords are those of `ce.measure`."""
        job = MeasureJob(self.plan, sampling_s, warm_compile)
        self._start("trial", lambda session: session.start(job, self._on_event))

    @action
    def live(self) -> None:
        """Step on until `cancel()`, and follow each change of the plan."""
        self._start("live", lambda session: session.start(LiveJob(self.plan), self._on_event))

    @action
    def profile(self) -> None:
        """Start timing each module, eager and under the plan. The tree then shows heat bars."""
        self._start("profile", lambda session: session.start(ProfileJob(self.plan), self._on_event))

    @action
    def tune(self, /, steps: int = TUNE_STEPS, budget_s: float = TUNE_BUDGET_S, **keywords: Any) -> None:
        """Start `ce.tune`. Its trials join `results`, and its best plan becomes `plan`."""
        self._start("tune", lambda session: start_tune(session, self._on_event, steps, budget_s, **keywords))
        self._update(job_steps=steps)

    @action
    def cancel(self) -> None:
        """Stop the job, even in the middle of a compile."""
        if self._run and (activity := self._state.activity) and activity.running:
            self._update(activity=replace(activity, stopping=True))
            self._run.cancel()

    def wait(self, timeout: float | None = None) -> Any:
        """Block until the job ends, and give its result; None if it was cancelled.

        In live mode it blocks until the present plan has been timed. It raises the error of a job or a click.
        """
        limit_s = float("inf") if timeout is None else require_seconds("timeout", timeout)
        deadline = time.monotonic() + limit_s
        while not self._is_settled():
            if time.monotonic() >= deadline:
                raise StillRunning(f"The job is still running after {timeout} s. Wait again, or cancel it.")
            self._redraw("if due")
            time.sleep(_GLANCE_S)
        self._redraw("everything")
        error, self._unraised = self._unraised, None
        if error:
            raise error
        return self._outcome

    def _linger_for_sample(self) -> None:
        """Put off drawing a live switch until its first sample, whose steps the browser's work would slow."""
        while self._state.awaits_sample and time.monotonic() < self._linger_until:
            time.sleep(_GLANCE_S / 4)

    def _failed(self, error: Exception) -> None:
        """Keep an error that had no caller to reach, for the widget to show and `wait()` to raise."""
        self._unraised = error
        self._update(error=error)

    def _forgive(self) -> None:
        """The user has moved on from a mistake. A fault in our own code is still raised."""
        if isinstance(self._unraised, ExplorerError):
            self._unraised = None

    def _plan_changes(self, plan: Plan) -> None:
        if self._run and self._state.is_live and plan != self.plan and not self._run.done:
            self._run.switch(plan)
            if (activity := self._state.activity) and activity.quickest_pair_s < _LONGEST_LINGER_S / 2:
                self._linger_until = time.monotonic() + _LONGEST_LINGER_S
        self._forgive()

    def _start(self, kind: Kind, start: Callable[[Session], Run[Any]]) -> None:
        if self._closed:
            raise TrialError("This explorer is closed. Open another with ce.explore.")
        if self.running:
            raise TrialError("A job is still running. Wait for it, or cancel it first.")
        if self._why_not_runnable:
            raise ModelError(self._why_not_runnable)
        if ModuleTree(self.workload.skeleton).root.variant != self._outline.tree.root.variant:
            raise ModelError(
                "The model's modules have changed since this tree was drawn. Call ce.explore again."
            )
        session = self._started_session()
        # The lock is held, so no event is handled before the run and its activity are in place.
        self._run, self._outcome = start(session), None
        self._forgive()
        activity = (
            Activity(kind, Plan(), {}) if kind == "tune" else Activity(kind, self.plan, self._state.regions)
        )
        self._update(activity=activity, notices=(), tab="results")

    def _started_session(self) -> Session:
        with self._lock:
            if self._session is None:
                # Warming Inductor takes many seconds, which a plan for other backends need not wait for.
                backends = [region.settings.backend for region in self._state.regions.values()]
                warm = not backends or "auto" in backends or "inductor" in backends
                self._session = Session(self.workload, self._in_process, warm=warm)
            return self._session

    def _end_worker(self, unless_running: bool = False) -> None:
        """The next job starts another."""
        with self._lock:
            if unless_running and self.running:
                return
            session, self._session, run = self._session, None, self._run
        if run and not run.done:
            run.cancel()
        if session:
            session.close()
        while self._run is run and self.running:  # Tuning winds up on a thread of its own.
            time.sleep(_GLANCE_S)

    def _on_event(self, event: Event) -> None:
        """Runs on the session's thread, so it touches no widget."""
        with self._lock:
            activity, run = self._state.activity, self._run
            assert activity is not None
            assert run is not None
            if not isinstance(event, Finished):
                self._update(activity=activity.after(event, self._outline.tree))
                return
            try:
                self._outcome = run.wait()
                self._take(self._outcome, activity)
            except Cancelled:
                self._update(activity=activity.ended("Stopped" if activity.kind == "live" else "Cancelled"))
            except Exception as error:  # noqa: BLE001  It is shown, and wait() raises it.
                self._unraised = error
                self._update(activity=replace(activity.ended("Failed"), error=error))

    def _take(self, outcome: Result | Profile | Tuning, activity: Activity) -> None:
        tree, results = self._outline.tree, self._state.results
        if isinstance(outcome, Result):
            self._update(activity=Activity.of_result(outcome, tree), results=(*results, outcome))
        elif isinstance(outcome, Profile):
            notices = tuple(dict.fromkeys([*activity.notices, *outcome.notes]))
            ended = replace(activity.ended(""), statuses=outcome.regions, notices=notices, profile=outcome)
            self._update(activity=ended, profile=outcome)
        else:
            was_cancelled = outcome.stopped == "cancelled"
            self._update(results=(*results, *outcome.results.values()))
            if not was_cancelled:
                self._edit(outcome.plan)
            best = Activity.of_result(outcome.result, tree) if outcome.result else activity.ended("")
            notices = tuple(dict.fromkeys([*activity.notices, *best.notices]))
            stage = "Cancelled" if was_cancelled else ""
            self._update(activity=replace(best, stage=stage, notices=notices, conclusion=outcome.reason))

    def _is_settled(self) -> bool:
        state = self._state
        if state.activity is None or not state.busy:
            return True
        is_current = state.is_live and state.activity.plan == state.plan and not state.activity.stopping
        return is_current and len(state.activity.current_samples) >= _SETTLED_STEPS
