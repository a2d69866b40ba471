"""Saving what an explorer's jobs have given."""

from pathlib import Path

from compile_explorer.errors import FileError, TrialError
from compile_explorer.file_kinds import Kind, save
from compile_explorer.files import FilePath
from compile_explorer.present import wording
from compile_explorer.results.comparison import Comparison
from compile_explorer.trials import nsys
from compile_explorer.ui.editing.store import Store, action
from compile_explorer.ui.explorer.explorer_store import ExplorerStore
from compile_explorer.ui.plots import summary


@action
def save_report(store: Store, path: FilePath, *, overwrite: bool = False) -> None:
    """Write the compared trials as a page (.html), a table (.csv) or data (.json)."""
    if not (results := summary.compared(store.state)):
        raise TrialError("There is no trial to report on yet. Run one first.")
    report = Comparison(results)
    writers = {".html": report.save_html, ".csv": report.save_csv, ".json": report.save}
    if (write := writers.get(Path(str(path)).suffix.lower())) is None:
        raise FileError(f"Cannot tell a format from the name {str(path)!r}. End it in .html, .csv or .json.")
    write(path, overwrite=overwrite)
    store.say(f"Saved a report of {wording.count(len(results), 'trial')} as {path}.")


@action
def save_trace(store: Store, path: FilePath, *, overwrite: bool = False) -> None:
    """Write the last profile's trace, which opens in Perfetto."""
    if store.state.profile is None:
        raise TrialError("There is no trace yet. Profile first.")
    store.state.profile.save_trace(path, overwrite=overwrite)
    store.say(f"Saved the trace as {path}. It opens in Perfetto.")


@action
def save_baseline(store: Store, path: FilePath, *, overwrite: bool = False) -> None:
    if store.state.check is None:
        raise TrialError("There is no check yet. Press Check first.")
    store.state.check.save(path, overwrite=overwrite)
    store.say(f"Saved the last check as {path}.")


@action
def save_compiled(store: Store, path: FilePath, *, overwrite: bool = False) -> None:
    """Write what the last `run` compiled, for `ce.apply(..., compiled=path)`."""
    if store.state.compiled is None:
        raise TrialError(
            "There is no compiled code to save. Press Run on a plan for Inductor whose outputs match."
        )
    plan, compiled = store.state.compiled
    save(path, compiled.content, Kind.COMPILED, overwrite)
    which = "plan" if plan == store.state.plan else summary.short_plan(plan)
    saved = (
        f"Saved what the last trial compiled as {path}. Use it with ce.apply(model, {which}, "
        f"compiled={str(path)!r}). It holds code that runs, so keep it where only you can write."
    )
    store.say(saved, *compiled.caveats)


@action
def nsys_command(store: ExplorerStore, folder: FilePath = "nsys-run", *, overwrite: bool = False) -> str:
    """Write the workload and plan into `folder`, and give the line that runs them under Nsight Systems."""
    command = nsys.nsys_command(store.workload, store.state.plan, folder, overwrite=overwrite)
    store.update(nsys=(store.state.plan, command))
    return command
