"""`ce.monitor`: the tree and a plan to edit, on the user's own loop. Widgets are made when it is first shown."""

from typing import TYPE_CHECKING, Any, Self

from compile_explorer.errors import ModelError
from compile_explorer.files import FilePath
from compile_explorer.monitoring.digest import digest
from compile_explorer.monitoring.timeline import Step
from compile_explorer.plans.plan import Plan
from compile_explorer.present.document import Document, Section
from compile_explorer.present.shown import Shown
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.structure.pipelines import Model
from compile_explorer.ui.editing import editor
from compile_explorer.ui.monitor import words
from compile_explorer.ui.monitor.monitor_store import MonitorStore
from compile_explorer.workloads.workload import Workload

if TYPE_CHECKING:
    from compile_explorer.ui.monitor.monitor_view import MonitorView


class Monitor(Shown):
    """Records a model's steps until `close()`. As a context manager, it closes itself."""

    def __init__(self, model: Model) -> None:
        self._store = MonitorStore(model)
        self._recorder = self._store.recorder
        self._view: MonitorView | None = None

    @property
    def steps(self) -> list[Step]:
        """The latest 10,000, oldest first. The last may still be under way."""
        return self._recorder.steps()

    @property
    def plan(self) -> Plan:
        """Setting it takes effect at the start of the next step. One that does not fit is refused at once."""
        self._recorder.refresh()
        return self._recorder.keeper.chosen

    @plan.setter
    def plan(self, plan: Plan) -> None:
        self._recorder.refresh()
        editor.set_plan(self._store, plan)

    @property
    def widget(self) -> Any:
        """The monitor as an ipywidgets widget, to place in a layout of your own."""
        self._store.require_open()
        return self._shown().widget

    def undo(self) -> None:
        self._recorder.refresh()
        editor.undo(self._store)

    def redo(self) -> None:
        self._recorder.refresh()
        editor.redo(self._store)

    def status(self) -> dict[str, RegionStatus]:
        """What each region of the running plan has done, and each module that you compiled yourself."""
        self._recorder.refresh()
        return self._recorder.statuses()

    def workload(self) -> Workload:
        """The recent calls, for `ce.measure` or `ce.explore`."""
        return self._store.workload()

    def save_report(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write a page with the plot, the compiles and the regions. Of several ranks, it shows the slowest."""
        self._recorder.refresh()
        self._store.save_report(path, overwrite=overwrite)

    def close(self) -> None:
        """Leave the model as it was, with the plan that you had applied. The records stay readable."""
        self._recorder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def document(self) -> Document:
        found = digest(self._recorder)
        statuses = [*found.regions, *self._store.functions()]
        lines: Document = [*words.region_lines(statuses), *self._recorder.problems]
        lines += [words.NO_STEPS] * (not found.step_count)
        if (keeper := self._recorder.keeper).chosen != keeper.plan and not self._recorder.is_closed:
            lines.append(f"Waiting for a step: {keeper.chosen!r}")
        return [Section(f"Monitor of {found.name}: {words.headline(found)}", lines)]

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
