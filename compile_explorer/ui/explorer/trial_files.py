"""Saving what an explorer's jobs have given."""

from pathlib import Path

from compile_explorer.errors import FileError, TrialError
from compile_explorer.file_kinds import Kind, require_writable, save
from compile_explorer.files import FilePath
from compile_explorer.present import wording
from compile_explorer.results.comparison import Comparison
from compile_explorer.results.events import Compiled
from compile_explorer.trials import nsys
from compile_explorer.ui.editing.store import Store, action
from compile_explorer.ui.explorer import jobs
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


def save_compiled(store: ExplorerStore, path: FilePath, *, overwrite: bool = False) -> None:
    """Write the code of the trial that is shown, for `ce.apply(..., compiled=path)`.

    Unless that trial was the last `run`, it is compiled again first, and this blocks until then.
    """
    if start_saving_compiled(store, path, overwrite=overwrite):
        jobs.wait(store)


@action
def start_saving_compiled(store: ExplorerStore, path: FilePath, *, overwrite: bool = False) -> bool:
    """Gives whether it had to start a job."""
    state, shown = store.state, store.state.shown_result
    if shown is None or not any(s.graphs and s.backend == "inductor" for s in shown.regions.values()):
        raise TrialError(
            "There is no compiled code to save. Press Run on a plan for Inductor, or go back to one."
        )
    number = next(at for at, result in enumerate(state.results) if result is shown)
    if shown.matches_eager is False:
        raise TrialError(f"The code of trial {number} is not saved, since its outputs differ from eager's.")
    require_writable(path, Kind.COMPILED, overwrite)

    def write(compiled: Compiled) -> None:
        save(path, compiled.content, Kind.COMPILED, overwrite)
        store.say(
            f"Saved what trial {number} compiled as {path}. It holds code that runs, so keep it where only you "
            f"can write. Use it with:\nce.apply(model, {shown.plan!r}, compiled={str(path)!r})",
            *compiled.caveats,
        )

    if state.compiled and state.compiled[0] == shown.plan:
        write(state.compiled[1])
        return False
    jobs.compile_again(store, shown, write)
    return True


@action
def save_reproducer(store: Store, folder: FilePath = "repro", *, overwrite: bool = False) -> None:
    """Write a script that shows the fault which the last `blame` found, and its inputs."""
    if store.state.blame is None:
        raise TrialError("There is no fault to reproduce yet. Find the wrong layer first.")
    script = store.state.blame.save_reproducer(folder, overwrite=overwrite)
    store.say(f"Saved {script}, with the layer's weights and inputs. It exits 1 while the fault is there.")


@action
def nsys_command(store: ExplorerStore, folder: FilePath = "nsys-run", *, overwrite: bool = False) -> str:
    """Write the workload and plan into `folder`, and give the line that runs them under Nsight Systems."""
    command = nsys.nsys_command(store.workload, store.state.plan, folder, overwrite=overwrite)
    store.update(nsys=(store.state.plan, command))
    return command
