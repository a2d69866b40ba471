"""`ce.explore`: a model's tree, a plan to edit, and trials of it. Widgets are made when it is first shown."""

from pathlib import Path
from typing import Any, Self

from IPython.core.getipython import get_ipython
from torch import nn

from compile_explorer.errors import FileError, TrialError, WorkloadError
from compile_explorer.files import FilePath
from compile_explorer.plans.plan import Plan
from compile_explorer.results import wording
from compile_explorer.results.comparison import Comparison
from compile_explorer.trials.nsys import nsys_command
from compile_explorer.ui.control.editor import Urgency, action
from compile_explorer.ui.control.job_control import Runner
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.plots import still, summary
from compile_explorer.ui.widgets.view import View, display_still
from compile_explorer.workloads.demo import demo_workload
from compile_explorer.workloads.workload import Workload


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
    if not isinstance(model, Workload):
        model = Workload(demo_workload().model if model is None else model, inputs, **workload)
    elif inputs is not None or workload:
        raise WorkloadError("A Workload has its inputs and settings already. Give them to ce.Workload.")
    return Explorer(model, plan, in_process)


class Explorer(Runner):
    """Whatever a click does, a method does. Jobs run in the background; `wait()` blocks until they end."""

    _view: View | None = None

    @action
    def restore(self, index: int) -> None:
        """Go back to the plan of `results[index]`, and show what it measured."""
        result = self._state.results[self._position(index)]
        self._edit(result.plan)
        if not self.running:
            self._update(activity=Activity.of_result(result, self._outline.tree))

    @action
    def compare(self, *indices: int) -> None:
        """Pick the `results` for the break-even plot and the report; with none, all of them."""
        self._update(compared=tuple(sorted(set(map(self._position, indices)))), tab="history")

    @action
    def save_plan(self, path: FilePath) -> None:
        self.plan.save(path)
        self._update(notices=(f"Saved the plan as {path}.",))

    @action
    def save_report(self, path: FilePath) -> None:
        """Write the compared trials as a page (.html), a table (.csv) or data (.json)."""
        if not (results := summary.compared(self._state)):
            raise TrialError("There is no trial to report on yet. Run one first.")
        report = Comparison(results)
        writers = {".html": report.save_html, ".csv": report.save_csv, ".json": report.save}
        if (write := writers.get(Path(str(path)).suffix.lower())) is None:
            raise FileError(
                f"Cannot tell a format from the name {str(path)!r}. End it in .html, .csv or .json."
            )
        write(path)
        self._update(notices=(f"Saved a report of {wording.count(len(results), 'trial')} as {path}.",))

    @action
    def save_trace(self, path: FilePath) -> None:
        """Write the last profile's trace, which opens in Perfetto."""
        if self._state.profile is None:
            raise TrialError("There is no trace yet. Profile first.")
        self._state.profile.save_trace(path)
        self._update(notices=(f"Saved the trace as {path}. It opens in Perfetto.",))

    @action
    def nsys_command(self, folder: FilePath = "nsys-run") -> str:
        """Write the workload and plan into `folder`, and give the line that runs them under Nsight Systems."""
        command = nsys_command(self.workload, self.plan, folder)
        self._update(nsys=(self.plan, command))
        return command

    def close(self) -> None:
        """End the worker and its threads, and remove the widgets. The plan and results stay readable."""
        self._closed = True
        self._end_worker()
        view, self._view = self._view, None
        if view:
            view.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return still.text_tree(self._outline, self._state)

    def _ipython_display_(self) -> None:
        if getattr(get_ipython(), "kernel", None) is None:
            print(self)
        elif self._closed:
            display_still(self)
        else:
            self._shown().display()
            # The worker warms up while the user looks around. Any sooner, it would slow the opening.
            if not self._why_not_runnable:
                self._started_session()

    def _shown(self) -> View:
        self._view = self._view or View(self)
        return self._view

    def _redraw(self, urgency: Urgency = "now") -> None:
        if view := self._view:
            self._linger_for_sample()
            view.draw(urgency)

    def _position(self, index: int) -> int:
        trials = len(self._state.results)
        if not isinstance(index, int) or not -trials <= index < trials:
            held = wording.count(trials, "trial")
            raise TrialError(f"There is no results[{index!r}]: this explorer has {held}.")
        return index % trials
