"""`ce.monitor`: the tree and a plan to edit, on the user's own loop. Widgets are made when it is first shown."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, Self

from compile_explorer.errors import ModelError
from compile_explorer.files import FilePath
from compile_explorer.monitoring.digest import digest
from compile_explorer.monitoring.step import Step
from compile_explorer.plans.plan import Plan
from compile_explorer.present.document import Document, Section
from compile_explorer.present.shown import Shown
from compile_explorer.results.result import Result
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.structure.pipelines import Model
from compile_explorer.ui.editing import editor
from compile_explorer.ui.editing.store import P, T
from compile_explorer.ui.monitor import words
from compile_explorer.ui.monitor.monitor_store import MonitorStore
from compile_explorer.workloads.workload import Workload

if TYPE_CHECKING:
    from compile_explorer.ui.monitor.monitor_view import MonitorView


def _own_work(method: Callable[Concatenate["Monitor", P], T]) -> Callable[Concatenate["Monitor", P], T]:
    """It sees what the user has applied since the last step, and its time counts in no step."""

    @wraps(method)
    def left_out(self: "Monitor", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._recorder.own_work():
            self._recorder.refresh()
            return method(self, *args, **kwargs)

    return left_out


class Monitor(Shown):
    """Records a model's steps until `close()`. As a context manager, it closes itself."""

    def __init__(self, model: Model) -> None:
        self._store = MonitorStore(model)
        self._recorder = self._store.recorder
        self._view: MonitorView | None = None

    @property
    def steps(self) -> list[Step]:
        """The latest 10,000, oldest first. The last may still be under way."""
        with self._recorder.own_work():
            return self._recorder.steps()

    @property
    def results(self) -> list[Result]:
        """The trials that "Run a trial" has finished, oldest first."""
        return list(self._store.results)

    @property
    @_own_work
    def plan(self) -> Plan:
        """Setting it takes effect at the start of the next step. One that does not fit is refused at once."""
        return self._recorder.keeper.chosen

    @plan.setter
    @_own_work
    def plan(self, plan: Plan) -> None:
        editor.set_plan(self._store, plan)

    @property
    def widget(self) -> Any:
        """The monitor as an ipywidgets widget, to place in a layout of your own."""
        self._store.require_open()
        return self._shown().widget

    @_own_work
    def undo(self) -> None:
        editor.undo(self._store)

    @_own_work
    def redo(self) -> None:
        editor.redo(self._store)

    @_own_work
    def status(self) -> dict[str, RegionStatus]:
        """What each region of the running plan has done, and each module that you compiled yourself."""
        self._recorder.keeper.try_remedies()
        return self._recorder.statuses()

    @_own_work
    def workload(self) -> Workload:
        """The recent calls, for `ce.measure` or `ce.explore`."""
        return self._store.workload()

    @_own_work
    def save_report(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write a page with the plots, compiles, regions and trials; as .csv, a row for each plan and kind."""
        self._store.save_report(path, overwrite=overwrite)

    def close(self) -> None:
        """Leave the model as it was, with the plan that you had applied. The records stay readable."""
        self._recorder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @_own_work
    def __repr__(self) -> str:
        return super().__repr__()

    @_own_work
    def document(self) -> Document:
        found = digest(self._recorder)
        statuses = [*found.regions, *self._store.functions()]
        lines: Document = [*words.region_lines(statuses), *self._recorder.problems]
        lines += [words.NO_STEPS] * (not found.step_count)
        if (keeper := self._recorder.keeper).chosen != keeper.plan and not self._recorder.is_closed:
            lines.append(f"Waiting for a step: {keeper.chosen!r}")
        return [Section(f"Monitor of {found.name}: {words.headline(found)}", lines)]

    @_own_work
    def _ipython_display_(self) -> None:
        from IPython.core.getipython import get_ipython

        if getattr(get_ipython(), "kernel", None) is None:
            print(self)
        else:
            self._shown().display()

    def _shown(self) -> "MonitorView":
        from compile_explorer.ui.monitor.monitor_view import MonitorView

        self._view = self._view or MonitorView(self._store)
        return self._view


def monitor(model: Model) -> Monitor:
    """Follow a model in your own loop, with a plan or without. It changes no result."""
    if isinstance(model, str | Workload):
        raise ModelError("A monitor follows your own loop, so pass the model object that the loop calls.")
    return Monitor(model)
