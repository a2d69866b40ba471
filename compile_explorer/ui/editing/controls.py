"""All that a widget, or a method of `Explorer`, can read and do."""

from compile_explorer.plans.plan import Plan
from compile_explorer.ui.editing.editor import Editor
from compile_explorer.ui.editing.exporter import Exporter
from compile_explorer.ui.editing.history import History
from compile_explorer.ui.editing.importer import Importer
from compile_explorer.ui.editing.job_control import JobControl
from compile_explorer.ui.editing.navigator import Navigator
from compile_explorer.ui.editing.store import Store
from compile_explorer.workloads.workload import Workload


class Controls:
    """Read `store.state`, and change it through one of the other parts."""

    def __init__(self, workload: Workload, plan: Plan | None, in_process: bool) -> None:
        self.store = store = Store(workload)
        self.editor = Editor(store)
        self.navigator = Navigator(store)
        self.jobs = JobControl(store, self.editor, in_process)
        self.history = History(store, self.editor)
        self.importer = Importer(store, self.editor)
        self.exporter = Exporter(store)
        if plan is not None:
            self.editor.adopt(plan)
        elif not isinstance(workload.model, str):
            self.editor.start_from_model()
