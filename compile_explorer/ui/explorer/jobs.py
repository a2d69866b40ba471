"""Starting an explorer's jobs in the background, and turning their events into state."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from compile_explorer.errors import Cancelled, ModelError, PlanError, StillRunning, TrialError
from compile_explorer.files import FilePath
from compile_explorer.plans.plan import Plan
from compile_explorer.protocol.context import Job
from compile_explorer.protocol.limits import require_seconds
from compile_explorer.results.diagnoses.baseline import load_baseline
from compile_explorer.results.diagnoses.blame_report import Blame
from compile_explorer.results.diagnoses.check_report import Check
from compile_explorer.results.events import Compiled, Event, Finished, Notice
from compile_explorer.results.module_times import Profile
from compile_explorer.results.result import Result
from compile_explorer.results.tuning import Tuning
from compile_explorer.sessions.run import Run
from compile_explorer.sessions.session import Session
from compile_explorer.structure.tree import ModuleTree
from compile_explorer.trials.tune import TUNE_BUDGET_S, TUNE_STEPS, start_tune
from compile_explorer.ui.editing import editor
from compile_explorer.ui.editing.store import action
from compile_explorer.ui.explorer.explorer_store import POLL_S, ExplorerStore
from compile_explorer.ui.model.activity import Activity, Kind
from compile_explorer.ui.model.state import Offer, State
from compile_explorer.worker.jobs.blame_job import BlameJob
from compile_explorer.worker.jobs.check_job import CheckJob
from compile_explorer.worker.jobs.live_job import LiveJob
from compile_explorer.worker.jobs.measure_job import SAMPLING_S, MeasureJob
from compile_explorer.worker.jobs.profile_job import ProfileJob
from compile_explorer.workloads.weightless import for_tracing

_SETTLED_STEPS = 10
_Finish = Callable[[ExplorerStore, Any, Activity], None]


@action
def run(
    store: ExplorerStore,
    *,
    sampling_s: float = SAMPLING_S,
    warm_compile: bool = True,
    rtol: float | None = None,
) -> None:
    """Start measuring the plan against eager. The keywords are those of `ce.measure`."""
    job = MeasureJob(store.state.plan, sampling_s, warm_compile, rtol=rtol, sends_compiled=True)
    _start(store, "trial", job)
    store.update(rtol=rtol)


@action
def check(store: ExplorerStore, baseline: FilePath | None = None) -> None:
    """Start `ce.check` on the plan. It also works for a model that cannot run here."""
    _start(store, "check", CheckJob(store.state.plan, None if baseline is None else load_baseline(baseline)))


@action
def blame(store: ExplorerStore, rtol: float | None = None) -> None:
    """Start `ce.blame` on the plan. The tree then shows each region's own error."""
    _start(store, "blame", BlameJob(store.state.plan, rtol))


@action
def live(store: ExplorerStore) -> None:
    """Step on until `cancel()`, and follow each change of the plan."""
    _start(store, "live", LiveJob(store.state.plan))


@action
def profile(store: ExplorerStore) -> None:
    """Start timing each module, eager and under the plan. The tree then shows heat bars and ceilings."""
    _start(store, "profile", ProfileJob(store.state.plan))


@action
def tune(
    store: ExplorerStore, /, steps: int = TUNE_STEPS, budget_s: float = TUNE_BUDGET_S, **keywords: Any
) -> None:
    """Start `ce.tune`. Its trials join `results`, and the best plan of a whole search becomes `plan`."""
    known = {f"trial {index}": result for index, result in enumerate(store.state.results)}
    search = partial(start_tune, own_plan=store.state.plan, earlier=known)
    on_event = partial(_on_event, store, finish=partial(_show_tuning, store.state.plan))
    started = search(_session_for(store, "tune"), on_event, steps, budget_s, **keywords)
    _show_running(store, started, Activity("tune", Plan(), {}))
    store.update(job_steps=steps)


@action
def cancel(store: ExplorerStore) -> None:
    """Stop the job, even in the middle of a compile."""
    if store.run and (activity := store.state.activity) and activity.running:
        store.update(activity=replace(activity, stopping=True))
        store.run.cancel()


def start_from_page(store: ExplorerStore, start: Callable[[ExplorerStore], None]) -> None:
    """The job would go without a setting that still stands in the form, so it waits for that to be mended."""
    if refusals := store.state.shown_refusals:
        store.update(tab="module")
        raise PlanError(f"Nothing was started, since a setting was refused. {refusals[0].why}")
    start(store)


def compile_again(store: ExplorerStore, shown: Result, use: Callable[[Compiled], None]) -> None:
    """Build the code of an earlier trial, which stays on screen, and give it to `use`."""
    before = Activity.of_result(shown, store.outline.tree)

    def finish(store: ExplorerStore, again: Result, activity: Activity) -> None:
        if again.matches_eager is False:
            raise TrialError("Nothing was saved, since this time the plan's outputs differed from eager's.")
        if activity.compiled is None:
            raise TrialError(" ".join(["Nothing was saved: Inductor built no code.", *activity.notices]))
        store.outcome = shown
        store.update(activity=before, compiled=(shown.plan, activity.compiled))
        use(activity.compiled)

    def on_event(event: Event) -> None:
        if isinstance(event, Compiled | Notice | Finished):
            _on_event(store, event, finish)

    job = MeasureJob(shown.plan, 0, False, rtol=store.state.rtol, sends_compiled=True, splits_step=False)
    store.run, store.outcome = _session_for(store, "trial").start(job, on_event), None
    stage = "Compiling the trial again, to save it"
    store.update(activity=replace(before, running=True, stage=stage))


def wait(store: ExplorerStore, timeout: float | None = None) -> Any:
    """Block until the job ends, and give its result; None if it was cancelled.

    In live mode it blocks until the present plan has been timed. It raises the error of a job or a click.
    """
    limit_s = float("inf") if timeout is None else require_seconds("timeout", timeout)
    deadline = time.monotonic() + limit_s
    while not _is_settled(store.state):
        if time.monotonic() >= deadline:
            raise StillRunning(f"The job is still running after {timeout} s. Wait again, or cancel it.")
        store.redraw("if due")
        time.sleep(POLL_S)
    store.redraw("everything")
    error, store.unraised = store.unraised, None
    if error:
        raise error
    return store.outcome


def _start(store: ExplorerStore, kind: Kind, job: Job[Any]) -> None:
    started = _session_for(store, kind).start(job, partial(_on_event, store))
    _show_running(store, started, Activity(kind, store.state.plan, store.state.regions))


def _session_for(store: ExplorerStore, kind: Kind) -> Session:
    """The open session. Raises if a job of this kind cannot start now."""
    store.require_open()
    if store.state.busy:
        raise TrialError("A job is still running. Wait for it, or cancel it first.")
    if store.is_model_in_use():
        raise TrialError("Nothing was started, since your loop is using the model. Try again when it ends.")
    if store.state.why_not_runnable and kind != "check":
        raise ModelError(store.state.why_not_runnable)
    if ModuleTree(store.workload.skeleton).root.variant != store.outline.tree.root.variant:
        raise ModelError("The model's modules have changed since this tree was drawn. Call ce.explore again.")
    workload = for_tracing(store.workload) if kind == "check" else store.workload
    session = store.open_session(may_warm=kind != "check")
    session.workload = workload
    return session


def _show_running(store: ExplorerStore, started: Run[Any], activity: Activity) -> None:
    """The calling `@action` holds `store.lock`, so `_on_event` cannot run before this has."""
    store.run, store.outcome = started, None
    store.drop_user_error()
    store.update(activity=activity, tab="results")


def _on_event(store: ExplorerStore, event: Event, finish: _Finish | None = None) -> None:
    """Runs on the session's thread, so it touches no widget. The page's next poll draws the new state."""
    with store.lock:
        activity = store.state.activity
        assert activity is not None
        assert store.run is not None
        if not isinstance(event, Finished):
            store.update(activity=activity.after(event, store.outline.tree))
            return
        try:
            store.outcome = store.run.wait()
            (finish or _show_outcome)(store, store.outcome, activity)
        except Cancelled:
            store.update(activity=activity.ended("Stopped" if activity.kind == "live" else "Cancelled"))
        except Exception as error:  # noqa: BLE001  It is shown, and wait() raises it.
            store.unraised = error
            store.update(activity=replace(activity.ended("Failed"), error=error))


def _show_outcome(
    store: ExplorerStore, outcome: Result | Profile | Check | Blame, activity: Activity
) -> None:
    tree, results = store.outline.tree, store.state.results
    if isinstance(outcome, Result):
        may_be_saved = outcome.matches_eager is not False
        compiled = (outcome.plan, activity.compiled) if activity.compiled and may_be_saved else None
        store.update(
            activity=Activity.of_result(outcome, tree), results=(*results, outcome), compiled=compiled
        )
    elif isinstance(outcome, Check | Blame):
        ended = replace(activity.ended(""), statuses=outcome.regions, notices=(), diagnosis=outcome)
        store.update(activity=ended, check=outcome if isinstance(outcome, Check) else store.state.check)
    else:
        notices = tuple(dict.fromkeys([*activity.notices, *outcome.notes]))
        ended = replace(activity.ended(""), statuses=outcome.regions, notices=notices, profile=outcome)
        store.update(activity=ended, profile=outcome)


def _show_tuning(began_with: Plan, store: ExplorerStore, tuning: Tuning, activity: Activity) -> None:
    results, plan = store.state.results, store.state.plan
    new = [found for found in tuning.results.values() if not any(found is old for old in results)]
    store.update(results=(*results, *new))
    if tuning.confirmed and tuning.stopped == "finished" and plan == began_with:
        editor.edit(store, tuning.plan)
    elif tuning.confirmed and tuning.plan != plan:
        why = (
            "you changed it during the search" if tuning.stopped == "finished" else "the search was cut short"
        )
        take = partial(editor.set_plan, store, tuning.plan)
        text = f"Your plan stays, since {why}. The best that it found is {tuning.name}."
        store.update(offer=Offer(text, "Take that plan", take))
    best = Activity.of_result(tuning.result, store.outline.tree) if tuning.result else activity.ended("")
    notices = tuple(dict.fromkeys([*activity.notices, *best.notices]))
    stage = "Cancelled" if tuning.stopped == "cancelled" else ""
    store.update(activity=replace(best, stage=stage, notices=notices, conclusion=tuning.reason))


def _is_settled(state: State) -> bool:
    if state.activity is None or not state.busy:
        return True
    is_current = state.is_live and state.activity.plan == state.plan and not state.activity.stopping
    return is_current and len(state.activity.current_samples) >= _SETTLED_STEPS
