"""Writing what an explorer holds into files."""

from collections.abc import Callable
from functools import partial
from os.path import expanduser, lexists
from pathlib import Path

from compile_explorer.errors import FileError, TrialError
from compile_explorer.file_kinds import Kind, save
from compile_explorer.files import FilePath
from compile_explorer.results import wording
from compile_explorer.results.comparison import Comparison
from compile_explorer.trials.nsys import nsys_command
from compile_explorer.ui.editing.store import Store, action
from compile_explorer.ui.model.state import Offer
from compile_explorer.ui.plots import summary


class Exporter:
    def __init__(self, store: Store) -> None:
        self.store = store

    @action
    def after_asking(self, write: Callable[..., object], path: str) -> None:
        """Save, but where `path` exists, only once the user has agreed."""
        if not path:
            raise FileError("The box is empty. Type a name to save under.")
        if lexists(expanduser(path)):  # noqa: PTH111  Path.expanduser raises on a name such as "~plan".
            text = f"{path} exists already. Write over it?"
            self.store.update(
                offer=Offer(text, "Overwrite", partial(write, path, overwrite=True), no="Keep it")
            )
        else:
            write(path)

    @action
    def save_plan(self, path: FilePath, *, overwrite: bool = False) -> None:
        self.store.state.plan.save(path, overwrite=overwrite)
        self.store.update(notices=(f"Saved the plan as {path}.",))

    @action
    def save_report(self, path: FilePath, *, overwrite: bool = False) -> None:
        if not (results := summary.compared(self.store.state)):
            raise TrialError("There is no trial to report on yet. Run one first.")
        report = Comparison(results)
        writers = {".html": report.save_html, ".csv": report.save_csv, ".json": report.save}
        if (write := writers.get(Path(str(path)).suffix.lower())) is None:
            raise FileError(
                f"Cannot tell a format from the name {str(path)!r}. End it in .html, .csv or .json."
            )
        write(path, overwrite=overwrite)
        self.store.update(notices=(f"Saved a report of {wording.count(len(results), 'trial')} as {path}.",))

    @action
    def save_trace(self, path: FilePath, *, overwrite: bool = False) -> None:
        if self.store.state.profile is None:
            raise TrialError("There is no trace yet. Profile first.")
        self.store.state.profile.save_trace(path, overwrite=overwrite)
        self.store.update(notices=(f"Saved the trace as {path}. It opens in Perfetto.",))

    @action
    def save_baseline(self, path: FilePath, *, overwrite: bool = False) -> None:
        if self.store.state.check is None:
            raise TrialError("There is no check yet. Press Check first.")
        self.store.state.check.save(path, overwrite=overwrite)
        self.store.update(notices=(f"Saved the last check as {path}.",))

    @action
    def save_compiled(self, path: FilePath, *, overwrite: bool = False) -> None:
        if self.store.state.compiled is None:
            raise TrialError(
                "There is no compiled code to save. Press Run on a plan for Inductor whose outputs match."
            )
        plan, compiled = self.store.state.compiled
        save(path, compiled.content, Kind.COMPILED, overwrite)
        which = "plan" if plan == self.store.state.plan else summary.short_plan(plan)
        saved = (
            f"Saved what the last trial compiled as {path}. Use it with ce.apply(model, {which}, "
            f"compiled={str(path)!r}). It holds code that runs, so keep it where only you can write."
        )
        self.store.update(notices=(saved, *compiled.caveats))

    @action
    def nsys_command(self, folder: FilePath, *, overwrite: bool = False) -> str:
        command = nsys_command(self.store.workload, self.store.state.plan, folder, overwrite=overwrite)
        self.store.update(nsys=(self.store.state.plan, command))
        return command
