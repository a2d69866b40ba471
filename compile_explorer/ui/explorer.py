"""`ce.explore`: a model's tree, a plan to edit, and trials of it. Widgets are made when it is first shown."""

import time
from base64 import b64encode
from dataclasses import replace
from typing import Any, Self

from IPython.display import display
from torch import nn

from compile_explorer.errors import Cancelled, ExplorerError, StillRunning, TrialError, WorkloadError
from compile_explorer.files import FilePath
from compile_explorer.plans.plan import Plan
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.trials.context import Job
from compile_explorer.trials.demo import demo_workload
from compile_explorer.trials.events import Event, Finished
from compile_explorer.trials.live import LiveJob
from compile_explorer.trials.measure import SAMPLING_S, MeasureJob
from compile_explorer.trials.result import Result
from compile_explorer.trials.run import Run
from compile_explorer.trials.session import Session, require_seconds
from compile_explorer.trials.workload import Workload
from compile_explorer.ui import still, wording
from compile_explorer.ui.activity import Activity, Kind
from compile_explorer.ui.editor import Editor, action
from compile_explorer.ui.view import View

_SETTLED_STEPS = 10


def explore(
    model: nn.Module | Workload | str | None = None,
    inputs: Any = None,
    *,
    plan: Plan | None = None,
    in_process: bool = False,
    **workload: Any,
) -> "Explorer":
    """Open an explorer. The model is never changed.

    Args:
        model: A module, a `ce.Workload`, or the name of a Hugging Face model. Left out, a small Llama
            that needs no download.
        inputs: As for `ce.Workload`, which also takes the other keywords: `kind`, `dtype`, `device` and so on.
        plan: The plan to start from; by default, eager.
        in_process: Measure in this process, not in a worker.
    """
    if isinstance(model, Workload):
        if inputs is not None or workload:
            raise WorkloadError("A Workload has its inputs and settings already. Give them to ce.Workload.")
        return Explorer(model, plan, in_process)
    return Explorer(
        Workload(demo_workload().model if model is None else model, inputs, **workload), plan, in_process
    )


class Explorer(Editor):
    """Whatever a click does, a method does. Jobs run in the background until `wait()`."""

    def __init__(self, workload: Workload, plan: Plan | None = None, in_process: bool = False) -> None:
        super().__init__(workload)
        self._run: Run[Any] | None = None
        self._view: View | None = None
        self._unraised: Exception | None = None
        self._outcome: Any = None
        self._closed = False
        if plan is not None:
            self._adopt(plan)
        self._session = Session(workload, in_process)

    @property
    def results(self) -> list[Result]:
        """Every finished trial, oldest first."""
        return list(self._state.results)

    @property
    def running(self) -> bool:
        return self._state.busy

    def status(self) -> dict[str, RegionStatus]:
        """What each region of the running job, or else the last one, has done."""
        activity = self._state.activity
        return {path: activity.status(path) for path in activity.regions} if activity else {}

    @action
    def run(self, *, sampling_s: float = SAMPLING_S, warm_compile: bool = True) -> None:
        """Start measuring the plan against eager. The keywords are those of `ce.measure`."""
        self._start("trial", MeasureJob(self.plan, sampling_s, warm_compile))

    @action
    def live(self) -> None:
        """Step on until `cancel()`, and follow each change of the plan."""
        self._start("live", LiveJob(self.plan))

    @action
    def cancel(self) -> None:
        """Stop the job, even in the middle of a compile."""
        if self._run and (activity := self._state.activity) and activity.running:
            self._update(activity=replace(activity, stage="Stopping"))
            self._run.cancel()

    def wait(self, timeout: float | None = None) -> Any:
        """Block until the job ends, and give its result; None if it was cancelled.

        In live mode it blocks until the present plan has been timed. It raises the error of a job or a click.
        """
        deadline = float("inf") if timeout is None else time.monotonic() + require_seconds("timeout", timeout)
        while not self._is_settled():
            if time.monotonic() >= deadline:
                raise StillRunning(f"The job is still running after {timeout} s. Wait again, or cancel it.")
            self._redraw()
            time.sleep(0.1)
        self._redraw()
        error, self._unraised = self._unraised, None
        if error:
            raise error
        return self._outcome

    @action
    def restore(self, index: int) -> None:
        """Go back to the plan of `results[index]`, and show what it measured."""
        result = self._state.results[self._position(index)]
        self._edit(result.plan)
        if not self.running:
            self._update(activity=Activity.of_result(result, self._outline.tree))

    @action
    def compare(self, *indices: int) -> None:
        """Pick the `results` that the history compares; with none, all of them."""
        self._update(compared=tuple(map(self._position, indices)), tab="history")

    @action
    def save_plan(self, path: FilePath) -> None:
        self.plan.save(path)
        self._update(error=None, notices=(f"Saved the plan as {path}.",))

    def close(self) -> None:
        """End the worker and its threads, and remove the widgets. The plan and results stay readable."""
        self._closed = True
        self._session.close()
        self._run = None
        view, self._view = self._view, None
        if view:
            view.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return still.text_tree(self._outline, self._state)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        bundle = {"text/plain": repr(self), "image/png": self._picture()}
        return bundle if self._closed else bundle | self._shown().mime_bundle()

    def _ipython_display_(self) -> None:
        if self._closed:
            display(self._repr_mimebundle_(), raw=True)
        else:
            self._shown().display(repr(self))

    def _picture(self) -> str:
        return b64encode(still.picture(self.workload.name, self._outline, self._state)).decode()

    def _shown(self) -> View:
        self._view = self._view or View(self)
        return self._view

    def _redraw(self) -> None:
        if view := self._view:
            view.draw()

    def _failed(self, error: Exception) -> None:
        """Keep an error that had no caller to reach, for the widget to show and `wait()` to raise."""
        self._unraised = error
        self._update(error=error)

    def _plan_changes(self, plan: Plan) -> None:
        if self._run and self._is_live() and plan != self.plan and not self._run.done:
            self._run.switch(plan)
        self._forgive()

    def _forgive(self) -> None:
        """The user has moved on from a mistake. A fault in our own code is still raised."""
        if isinstance(self._unraised, ExplorerError):
            self._unraised = None

    def _start(self, kind: Kind, job: Job[Any]) -> None:
        if self._closed:
            raise TrialError("This explorer is closed. Open another with ce.explore.")
        if self.running:
            raise TrialError("A job is still running. Wait for it, or cancel it first.")
        # The lock is held, so no event is handled before the run and its activity are in place.
        self._run = self._session.start(job, self._on_event)
        self._outcome = None
        self._forgive()
        activity = Activity(kind, self.plan, self._state.regions)
        self._update(activity=activity, error=None, notices=(), tab="results")

    def _on_event(self, event: Event) -> None:
        """Runs on the session's thread, so it touches no widget."""
        with self._lock:
            activity = self._state.activity
            assert activity is not None
            if isinstance(event, Finished):
                self._finish(activity)
            else:
                self._update(activity=activity.after(event, self._outline.tree))

    def _finish(self, activity: Activity) -> None:
        assert self._run is not None
        try:
            self._outcome = self._run.wait()
            self._take(self._outcome, activity)
        except Cancelled:
            self._update(activity=activity.ended("Stopped" if activity.kind == "live" else "Cancelled"))
        except Exception as error:  # noqa: BLE001  It is shown, and wait() raises it.
            self._failed(error)
            self._update(activity=activity.ended("Failed"))

    def _take(self, outcome: Any, activity: Activity) -> None:
        if isinstance(outcome, Result):
            finished = Activity.of_result(outcome, self._outline.tree)
            self._update(activity=finished, results=(*self._state.results, outcome))
        else:
            self._update(activity=activity.ended("Stopped"))

    def _is_live(self) -> bool:
        activity = self._state.activity
        return activity is not None and activity.running and activity.kind == "live"

    def _is_settled(self) -> bool:
        activity = self._state.activity
        if activity is None or not activity.running:
            return True
        is_current = (
            self._is_live()
            and activity.plan == self.plan
            and self._run is not None
            and not self._run.mailbox.cancelled.is_set()
        )
        return is_current and len(activity.current_samples) >= _SETTLED_STEPS

    def _position(self, index: int) -> int:
        trials = len(self._state.results)
        if not isinstance(index, int) or not -trials <= index < trials:
            raise TrialError(
                f"There is no results[{index!r}]: this explorer has {wording.count(trials, 'trial')}."
            )
        return index % trials
