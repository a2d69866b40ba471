"""A model's tree, a plan to edit, and trials of it. Widgets are made when it is first shown."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, Self

from IPython.core.getipython import get_ipython

from compile_explorer.errors import ExplorerError
from compile_explorer.plans.plan import Plan
from compile_explorer.results.result import Result
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.ui.editing import editor, exporter, importer, navigator
from compile_explorer.ui.editing.store import P, T
from compile_explorer.ui.explorer import history, jobs, trial_files
from compile_explorer.ui.explorer.explorer_store import ExplorerStore
from compile_explorer.ui.explorer.explorer_view import ExplorerView
from compile_explorer.ui.plots.text_tree import text_tree
from compile_explorer.ui.widgets.picture import display_still
from compile_explorer.workloads.workload import Workload


def _method(action: Callable[Concatenate[ExplorerStore, P], T]) -> Callable[Concatenate["Explorer", P], T]:
    """The function that a click calls, as a method with the same parameters and docstring."""

    @wraps(action)
    def method(self: "Explorer", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return action(self._store, *args, **kwargs)

    return method


class Explorer:
    """Whatever a click does, a method does. Jobs run in the background; `wait()` blocks until they end."""

    compile = _method(editor.compile)
    eager = _method(editor.eager)
    preset = _method(editor.preset)
    undo = _method(editor.undo)
    redo = _method(editor.redo)
    load_plan = _method(importer.load_plan)
    load_recipe = _method(importer.load_recipe)

    inspect = _method(navigator.inspect)
    expand = _method(navigator.expand)
    collapse = _method(navigator.collapse)
    search = _method(navigator.search)
    show = _method(navigator.show)

    run = _method(jobs.run)
    check = _method(jobs.check)
    blame = _method(jobs.blame)
    live = _method(jobs.live)
    profile = _method(jobs.profile)
    tune = _method(jobs.tune)
    cancel = _method(jobs.cancel)
    wait = _method(jobs.wait)
    restore = _method(history.restore)
    compare = _method(history.compare)

    save_plan = _method(exporter.save_plan)
    save_report = _method(trial_files.save_report)
    save_compiled = _method(trial_files.save_compiled)
    save_trace = _method(trial_files.save_trace)
    save_reproducer = _method(trial_files.save_reproducer)
    nsys_command = _method(trial_files.nsys_command)

    def __init__(self, workload: Workload, plan: Plan | None, in_process: bool) -> None:
        self._store = ExplorerStore(workload, in_process)
        self._view: ExplorerView | None = None
        if plan is not None:
            editor.adopt(self._store, plan)
        elif not isinstance(workload.model, str):
            _start_from_model(self._store)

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
        editor.set_plan(self._store, plan)

    @property
    def selector(self) -> str:
        """The text of the selector box. Its matches are highlighted."""
        return self._store.state.selection.text

    @selector.setter
    def selector(self, text: str) -> None:
        navigator.set_selector(self._store, text)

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
        self._store.require_open()
        return self._shown().widget

    def status(self) -> dict[str, RegionStatus]:
        """What each region of the running job, or else of the last one, has done."""
        activity = self._store.state.activity
        return {path: activity.status(path) for path in activity.regions} if activity else {}

    def close(self) -> None:
        """End the worker and its threads, and remove the widgets. The plan and results stay readable."""
        self._store.close()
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
        elif self._store.is_closed:
            display_still(self._store)
        else:
            self._shown().display()
            # The worker warms up while the user looks around. Any sooner, it would slow the opening.
            self._store.warm_up()

    def _shown(self) -> ExplorerView:
        self._view = self._view or ExplorerView(self._store)
        return self._view


def _start_from_model(store: ExplorerStore) -> None:
    """Adopt what is compiled in the model already. An explorer still opens where that cannot be a plan."""
    try:
        if (plan := Plan.from_model(store.workload.model)) != Plan():
            editor.adopt(store, plan)
            store.say(
                "The plan starts as what is compiled in your model. Changing it here leaves the model as it is."
            )
    except ExplorerError as error:
        store.say(f"The plan starts as eager, not as what is compiled in your model. {error}")
