"""`--save` and `--baseline` of `compile-explorer run`."""

from pathlib import Path

from compile_explorer.cli.answers import Exit, replaces
from compile_explorer.errors import FileError
from compile_explorer.monitoring.run_baseline import FinishedRun
from compile_explorer.present.document import Document, Section
from compile_explorer.present.wording import count
from compile_explorer.results.diagnoses.baseline import load_baseline, save_baseline
from compile_explorer.results.findings import as_sentences, grouped

_INCOMPLETE = "The run is incomplete, so it is neither compared nor saved."
_NO_STEP = (
    "No step of a model was seen, so there is nothing to save or to compare. Run at least one, in this "
    "process: under torchrun, not mp.spawn."
)


class RunGate:
    def __init__(self, save: Path | None, baseline: Path | None, overwrite: bool) -> None:
        self._before = None if baseline is None else load_baseline(baseline, "run")
        self._save = save and save.absolute()  # The script may change its folder.
        self._replaces_baseline, self._overwrite = replaces(save, baseline), overwrite

    def judge(self, run: FinishedRun | None, is_first_rank: bool) -> tuple[Document, Exit]:
        """What to print, and the exit code. `run` is None if the script or the monitor has failed."""
        if run is None:
            return [_INCOMPLETE] if is_first_rank else [], Exit.OK
        if not run.baseline.steps:
            return [_NO_STEP], Exit.UNFIT
        lines, code = self._compare(run, is_first_rank)
        if self._save is None or not is_first_rank:
            return lines, code
        if code and self._replaces_baseline:
            return [*lines, "The baseline stays as it was. To accept this run, leave out --baseline."], code
        try:
            save_baseline(run.baseline, self._save, self._overwrite)
        except FileError as error:
            return [*lines, f"error: {error}"], code or Exit.BAD_INPUT
        caveat = "" if run.baseline.graphs else " Nothing ran compiled, so it guards nothing yet."
        return [*lines, f"The baseline is in {self._save}.{caveat}"], code

    def _compare(self, run: FinishedRun, is_first_rank: bool) -> tuple[Document, Exit]:
        if self._before is None:
            return [], Exit.OK
        problems, notes = run.against(self._before, is_first_rank)
        rows = [*grouped(problems, "the file that --save writes"), *(("note", note) for note in notes)]
        details: Document = [*as_sentences(rows)]
        if problems:
            return [
                Section(f"Worse than the baseline: {count(len(problems), 'problem')}", details)
            ], Exit.UNFIT
        return [Section("Nothing is worse than in the baseline.", details)] if is_first_rank else [], Exit.OK
