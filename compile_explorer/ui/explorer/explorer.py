"""A model's tree, a plan to edit, and trials of it. Widgets are made when it is first shown."""

from typing import Any, Self

from IPython.core.getipython import get_ipython

from compile_explorer.errors import TrialError
from compile_explorer.files import FilePath
from compile_explorer.plans.plan import Plan
from compile_explorer.results.result import Result
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.structure.selector_syntax import Selector
from compile_explorer.trials.tune import TUNE_BUDGET_S, TUNE_STEPS
from compile_explorer.ui.editing.controls import Controls
from compile_explorer.ui.editing.store import Urgency
from compile_explorer.ui.plots.text_tree import text_tree
from compile_explorer.ui.widgets.picture import display_still
from compile_explorer.ui.widgets.view import View
from compile_explorer.worker.jobs.measure_job import SAMPLING_S
from compile_explorer.workloads.workload import Workload


class Explorer:
    """Whatever a click does, a method does. Jobs run in the background; `wait()` blocks until they end."""

    def __init__(self, workload: Workload, plan: Plan | None, in_process: bool) -> None:
        self._controls = Controls(workload, plan, in_process)
        self._store = self._controls.store
        self._store.on_redraw = self._draw
        self._view: View | None = None

    @property
    def workload(self) -> Workload:
        return self._store.workload

    @workload.setter
    def workload(self, workload: Workload) -> None:
        self._store.workload = workload

    @property
    def plan(self) -> Plan:
        """The plan in the tree. One that does not fit the model is refused, and the old one stays."""
        return self._store.state.plan

    @plan.setter
    def plan(self, plan: Plan) -> None:
        self._controls.editor.set_plan(plan)

    @property
    def selector(self) -> str:
        """The text of the selector box. Its matches are highlighted."""
        return self._store.state.selection.text

    @selector.setter
    def selector(self, text: str) -> None:
        self._controls.navigator.set_selector(text)

    @property
    def matches(self) -> list[str]:
        """The paths that `selector` matches."""
        matched = self._store.state.selection.nodes
        return [path for path, node in self._store.outline.tree.nodes.items() if node in matched]

    @property
    def results(self) -> list[Result]:
        """Every finished trial, oldest first."""
        return list(self._store.state.results)

    @property
    def running(self) -> bool:
        return self._store.state.busy

    @property
    def widget(self) -> Any:
        """The explorer as an ipywidgets widget, to place in a layout of your own."""
        if self._controls.jobs.closed:
            raise TrialError("This explorer is closed. Open another with ce.explore.")
        return self._shown().widget

    def status(self) -> dict[str, RegionStatus]:
        """What each region of the running job, or else of the last one, has done."""
        activity = self._store.state.activity
        return {path: activity.status(path) for path in activity.regions} if activity else {}

    def compile(self, /, selector: Selector | None = None, **settings: Any) -> None:
        """Switch modules on; by default the selector's matches. Settings that are left out stay as they are."""
        self._controls.editor.compile(selector, **settings)

    def eager(self, selector: Selector | None = None) -> None:
        """Switch modules off; by default the selector's matches."""
        self._controls.editor.eager(selector)

    def preset(self, name: str) -> None:
        """Start again from "eager", "regional", "regional+rest", "linked" or "full"."""
        self._controls.editor.preset(name)

    def undo(self) -> None:
        self._controls.editor.undo()

    def redo(self) -> None:
        self._controls.editor.redo()

    def load_plan(self, path: FilePath) -> None:
        self._controls.importer.load_plan(path)

    def load_recipe(self, config: Any, system: str | None = None) -> None:
        """Start from another system's configuration, as `ce.recipes.load` reads it.

        Left out, `system` is detected. A configuration without a compile section is refused.
        """
        self._controls.importer.load_recipe(config, system)

    def inspect(self, selector: Selector) -> None:
        """Open the detail pane and the settings of one module, or of one repeat group."""
        self._controls.navigator.inspect(selector)

    def expand(self, selector: Selector = "**") -> None:
        """Unfold these modules' rows, and those above them."""
        self._controls.navigator.expand(selector)

    def collapse(self, selector: Selector = "**") -> None:
        self._controls.navigator.collapse(selector)

    def search(self, text: str) -> None:
        """Show only the rows whose name, path or class holds `text`; "" shows all."""
        self._controls.navigator.search(text)

    def show(self, tab: str) -> None:
        """Open the tab "results", "module", "shapes", "history", "export" or "import"."""
        self._controls.navigator.show(tab)

    def run(
        self, *, sampling_s: float = SAMPLING_S, warm_compile: bool = True, rtol: float | None = None
    ) -> None:
        """Start measuring the plan against eager. The keywords are those of `ce.measure`."""
        self._controls.jobs.run(sampling_s=sampling_s, warm_compile=warm_compile, rtol=rtol)

    def check(self, baseline: FilePath | None = None) -> None:
        """Start `ce.check` on the plan. It also works for a model that cannot run here."""
        self._controls.jobs.check(baseline)

    def blame(self, rtol: float | None = None) -> None:
        """Start `ce.blame` on the plan. The tree then shows each region's own error."""
        self._controls.jobs.blame(rtol)

    def live(self) -> None:
        """Step on until `cancel()`, and follow each change of the plan."""
        self._controls.jobs.live()

    def profile(self) -> None:
        """Start timing each module, eager and under the plan. The tree then shows heat bars."""
        self._controls.jobs.profile()

    def tune(self, /, steps: int = TUNE_STEPS, budget_s: float = TUNE_BUDGET_S, **keywords: Any) -> None:
        """Start `ce.tune`. Its trials join `results`, and its best plan, if confirmed, becomes `plan`."""
        self._controls.jobs.tune(steps, budget_s, **keywords)

    def cancel(self) -> None:
        """Stop the job, even in the middle of a compile."""
        self._controls.jobs.cancel()

    def wait(self, timeout: float | None = None) -> Any:
        """Block until the job ends, and give its result; None if it was cancelled.

        In live mode it blocks until the present plan has been timed. It raises the error of a job or a click.
        """
        return self._controls.jobs.wait(timeout)

    def restore(self, index: int) -> None:
        """Go back to the plan of `results[index]`, and show what it measured."""
        self._controls.history.restore(index)

    def compare(self, *indices: int) -> None:
        """Pick the `results` for the break-even plot and the report; with none, all of them."""
        self._controls.history.compare(*indices)

    def save_plan(self, path: FilePath, *, overwrite: bool = False) -> None:
        self._controls.exporter.save_plan(path, overwrite=overwrite)

    def save_report(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write the compared trials as a page (.html), a table (.csv) or data (.json)."""
        self._controls.exporter.save_report(path, overwrite=overwrite)

    def save_compiled(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write what the last `run` compiled, for `ce.apply(..., compiled=path)`."""
        self._controls.exporter.save_compiled(path, overwrite=overwrite)

    def save_trace(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write the last profile's trace, which opens in Perfetto."""
        self._controls.exporter.save_trace(path, overwrite=overwrite)

    def nsys_command(self, folder: FilePath = "nsys-run", *, overwrite: bool = False) -> str:
        """Write the workload and plan into `folder`, and give the line that runs them under Nsight Systems."""
        return self._controls.exporter.nsys_command(folder, overwrite=overwrite)

    def close(self) -> None:
        """End the worker and its threads, and remove the widgets. The plan and results stay readable."""
        self._controls.jobs.close()
        view, self._view = self._view, None
        if view:
            view.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return text_tree(self._store.outline, self._store.state)

    def _ipython_display_(self) -> None:
        if getattr(get_ipython(), "kernel", None) is None:
            print(self)
        elif self._controls.jobs.closed:
            display_still(self._store)
        else:
            self._shown().display()
            # The worker warms up while the user looks around. Any sooner, it would slow the opening.
            self._controls.jobs.warm_up()

    def _shown(self) -> View:
        self._view = self._view or View(self._controls)
        return self._view

    def _draw(self, urgency: Urgency) -> None:
        if view := self._view:
            self._controls.jobs.linger_for_sample()
            view.draw(urgency)
