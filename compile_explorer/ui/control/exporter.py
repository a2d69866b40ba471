"""Writing what an explorer holds into files."""

from pathlib import Path

from compile_explorer.errors import FileError, TrialError
from compile_explorer.files import FilePath
from compile_explorer.results import wording
from compile_explorer.results.comparison import Comparison
from compile_explorer.trials.nsys import nsys_command
from compile_explorer.ui.control.store import Store, action
from compile_explorer.ui.plots import summary


class Exporter:
    def __init__(self, store: Store) -> None:
        self.store = store

    @action
    def save_plan(self, path: FilePath) -> None:
        self.store.state.plan.save(path)
        self.store.update(notices=(f"Saved the plan as {path}.",))

    @action
    def save_report(self, path: FilePath) -> None:
        if not (results := summary.compared(self.store.state)):
            raise TrialError("There is no trial to report on yet. Run one first.")
        report = Comparison(results)
        writers = {".html": report.save_html, ".csv": report.save_csv, ".json": report.save}
        if (write := writers.get(Path(str(path)).suffix.lower())) is None:
            raise FileError(
                f"Cannot tell a format from the name {str(path)!r}. End it in .html, .csv or .json."
            )
        write(path)
        self.store.update(notices=(f"Saved a report of {wording.count(len(results), 'trial')} as {path}.",))

    @action
    def save_trace(self, path: FilePath) -> None:
        if self.store.state.profile is None:
            raise TrialError("There is no trace yet. Profile first.")
        self.store.state.profile.save_trace(path)
        self.store.update(notices=(f"Saved the trace as {path}. It opens in Perfetto.",))

    @action
    def nsys_command(self, folder: FilePath) -> str:
        command = nsys_command(self.store.workload, self.store.state.plan, folder)
        self.store.update(nsys=(self.store.state.plan, command))
        return command
