"""Running an explorer's jobs in the background, and turning their events into state."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from compile_explorer.errors import Cancelled, ModelError, StillRunning, TrialError
from compile_explorer.files import FilePath
from compile_explorer.plans.plan import Plan
from compile_explorer.protocol.limits import require_seconds
from compile_explorer.results.diagnoses.baseline import load_baseline
from compile_explorer.results.diagnoses.blame_report import Blame
from compile_explorer.results.diagnoses.check_report import Check
from compile_explorer.results.events import Event, Finished
from compile_explorer.results.module_times import Profile
from compile_explorer.results.result import Result
from compile_explorer.results.tuning import Tuning
from compile_explorer.sessions.run import Run
from compile_explorer.sessions.session import Session
from compile_explorer.sessions.spare_worker import end_spare
from compile_explorer.structure.tree import ModuleTree
from compile_explorer.trials.tune import start_tune
from compile_explorer.ui.editing.editor import Editor
from compile_explorer.ui.editing.store import Store, action
from compile_explorer.ui.model.activity import Activity, Kind
from compile_explorer.worker.jobs.blame_job import BlameJob
from compile_explorer.worker.jobs.check_job import CheckJob
from compile_explorer.worker.jobs.live_job import LiveJob
from compile_explorer.worker.jobs.measure_job import SAMPLING_S, MeasureJob
from compile_explorer.worker.jobs.profile_job import ProfileJob
from compile_explorer.workloads.weightless import for_tracing, is_too_large

_SETTLED_STEPS = 10
_GLANCE_S = 0.02
_LONGEST_LINGER_S = 0.25


class JobControl:
    def __init__(self, store: Store, editor: Editor, in_process: bool) -> None:
        self.store, self._editor, self._in_process = store, editor, in_process
        self.session: Session | None = None
        self.closed = False
        self._run: Run[Any] | None = None
        self._ends_with_page: Run[Any] | None = None
        """A live run that a button started, as against a cell: without the page, nobody could stop it."""
        self._outcome: Any = None
        self._linger_until = 0.0
        self._rtol: float | None = None
        """That of the last trial."""
        editor.before_change = self._follow_plan

    @action
    def run(
        self, *, sampling_s: float = SAMPLING_S, warm_compile: bool = True, rtol: float | None = None
    ) -> None:
        job = MeasureJob(self.store.state.plan, sampling_s, warm_compile, rtol=rtol, sends_compiled=True)
        self._start("trial", lambda session: session.start(job, self._on_event))
        self._rtol = rtol

    @action
    def check(self, baseline: FilePath | None = None) -> None:
        job = CheckJob(self.store.state.plan, None if baseline is None else load_baseline(baseline))
        self._start("check", lambda session: session.start(job, self._on_event))

    @action
    def blame(self, rtol: float | None = None) -> None:
        job = BlameJob(self.store.state.plan, rtol)
        self._start("blame", lambda session: session.start(job, self._on_event))

    def blame_like_the_trial(self) -> None:
        self.blame(self._rtol)

    @action
    def live(self, ends_with_page: bool = False) -> None:
        self._start("live", lambda session: session.start(LiveJob(self.store.state.plan), self._on_event))
        self._ends_with_page = self._run if ends_with_page else None

    @action
    def profile(self) -> None:
        self._start(
            "profile", lambda session: session.start(ProfileJob(self.store.state.plan), self._on_event)
        )

    @action
    def tune(self, /, steps: int, budget_s: float, **keywords: Any) -> None:
        state = self.store.state
        known = {f"trial {index}": result for index, result in enumerate(state.results)}
        search = partial(start_tune, own_plan=state.plan, earlier=known)
        self._start("tune", lambda session: search(session, self._on_event, steps, budget_s, **keywords))
        self.store.update(job_steps=steps)

    @action
    def cancel(self) -> None:
        if self._run and (activity := self.store.state.activity) and activity.running:
            self.store.update(activity=replace(activity, stopping=True))
            self._run.cancel()

    def wait(self, timeout: float | None = None) -> Any:
        limit_s = float("inf") if timeout is None else require_seconds("timeout", timeout)
        deadline = time.monotonic() + limit_s
        while not self._is_settled():
            if time.monotonic() >= deadline:
                raise StillRunning(f"The job is still running after {timeout} s. Wait again, or cancel it.")
            self.store.redraw("if due")
            time.sleep(_GLANCE_S)
        self.store.redraw("everything")
        error, self.store.unraised = self.store.unraised, None
        if error:
            raise error
        return self._outcome

    def warm_up(self) -> None:
        if not (self.store.why_not_runnable or self.closed or is_too_large(self.store.workload)):
            self._started_session()

    def page_removed(self) -> None:
        """Running a cell again would otherwise leave one more worker behind each time."""
        self._end_worker(unless_running=self._run is not self._ends_with_page)
        self.store.redraw()

    def close(self) -> None:
        if self.session is None and not (self.closed or self._in_process):
            end_spare()  # One may have been started for this explorer, and never taken.
        self.closed = True
        self._end_worker()

    def linger_for_sample(self) -> None:
        """Put off drawing a live switch until its first sample, whose steps the browser's work would slow."""
        while self.store.state.awaits_sample and time.monotonic() < self._linger_until:
            time.sleep(_GLANCE_S / 4)

    def _follow_plan(self, plan: Plan) -> None:
        if self._run and self.store.state.is_live and plan != self.store.state.plan and not self._run.done:
            self._run.switch(plan)
            if (activity := self.store.state.activity) and activity.quickest_pair_s < _LONGEST_LINGER_S / 2:
                self._linger_until = time.monotonic() + _LONGEST_LINGER_S
        self.store.forgive()

    def _start(self, kind: Kind, start: Callable[[Session], Run[Any]]) -> None:
        if self.closed:
            raise TrialError("This explorer is closed. Open another with ce.explore.")
        if self.store.state.busy:
            raise TrialError("A job is still running. Wait for it, or cancel it first.")
        if self.store.why_not_runnable and kind != "check":
            raise ModelError(self.store.why_not_runnable)
        if ModuleTree(self.store.workload.skeleton).root.variant != self.store.outline.tree.root.variant:
            raise ModelError(
                "The model's modules have changed since this tree was drawn. Call ce.explore again."
            )
        workload = for_tracing(self.store.workload) if kind == "check" else self.store.workload
        session = self._started_session(may_warm=kind != "check")
        session.workload = workload
        # The lock is held, so no event is handled before the run and its activity are in place.
        self._run, self._outcome = start(session), None
        self.store.forgive()
        activity = (
            Activity(kind, Plan(), {})
            if kind == "tune"
            else Activity(kind, self.store.state.plan, self.store.state.regions)
        )
        self.store.update(activity=activity, tab="results")

    def _started_session(self, may_warm: bool = True) -> Session:
        with self.store.lock:
            if self.session is None:
                # Warming Inductor takes many seconds, which a plan for other backends need not wait for.
                backends = [region.settings.backend for region in self.store.state.regions.values()]
                warm = may_warm and (not backends or "auto" in backends or "inductor" in backends)
                self.session = Session(self.store.workload, self._in_process, warm=warm, in_background=True)
            return self.session

    def _end_worker(self, unless_running: bool = False) -> None:
        """The next job starts another."""
        with self.store.lock:
            if unless_running and self.store.state.busy:
                return
            session, self.session, run = self.session, None, self._run
        if run and not run.done:
            run.cancel()
        if session:
            session.close()
        while self._run is run and self.store.state.busy:  # Tuning winds up on a thread of its own.
            time.sleep(_GLANCE_S)

    def _on_event(self, event: Event) -> None:
        """Runs on the session's thread, so it touches no widget."""
        with self.store.lock:
            activity, run = self.store.state.activity, self._run
            assert activity is not None
            assert run is not None
            if not isinstance(event, Finished):
                self.store.update(activity=activity.after(event, self.store.outline.tree))
                return
            try:
                self._outcome = run.wait()
                self._take(self._outcome, activity)
            except Cancelled:
                self.store.update(
                    activity=activity.ended("Stopped" if activity.kind == "live" else "Cancelled")
                )
            except Exception as error:  # noqa: BLE001  It is shown, and wait() raises it.
                self.store.unraised = error
                self.store.update(activity=replace(activity.ended("Failed"), error=error))

    def _take(self, outcome: Result | Profile | Tuning | Check | Blame, activity: Activity) -> None:
        tree, results = self.store.outline.tree, self.store.state.results
        if isinstance(outcome, Result):
            self.store.update(activity=Activity.of_result(outcome, tree), results=(*results, outcome))
            is_fit = outcome.matches_eager is not False
            self.store.update(
                compiled=(outcome.plan, activity.compiled) if activity.compiled and is_fit else None
            )
        elif isinstance(outcome, Check | Blame):
            ended = replace(activity.ended(""), statuses=outcome.regions, notices=(), diagnosis=outcome)
            self.store.update(activity=ended, **{activity.kind: outcome})
        elif isinstance(outcome, Profile):
            notices = tuple(dict.fromkeys([*activity.notices, *outcome.notes]))
            ended = replace(activity.ended(""), statuses=outcome.regions, notices=notices, profile=outcome)
            self.store.update(activity=ended, profile=outcome)
        else:
            was_cancelled = outcome.stopped == "cancelled"
            new = [found for found in outcome.results.values() if not any(found is old for old in results)]
            self.store.update(results=(*results, *new))
            if outcome.confirmed and not was_cancelled:
                self._editor.edit(outcome.plan)
            best = Activity.of_result(outcome.result, tree) if outcome.result else activity.ended("")
            notices = tuple(dict.fromkeys([*activity.notices, *best.notices]))
            stage = "Cancelled" if was_cancelled else ""
            self.store.update(activity=replace(best, stage=stage, notices=notices, conclusion=outcome.reason))

    def _is_settled(self) -> bool:
        state = self.store.state
        if state.activity is None or not state.busy:
            return True
        is_current = state.is_live and state.activity.plan == state.plan and not state.activity.stopping
        return is_current and len(state.activity.current_samples) >= _SETTLED_STEPS
