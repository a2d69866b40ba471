"""What `ce.compare` found. matplotlib is imported only when something is drawn."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from compile_explorer.errors import TrialError
from compile_explorer.file_kinds import Kind, save
from compile_explorer.files import FilePath
from compile_explorer.present.document import Document
from compile_explorer.present.shown import Shown
from compile_explorer.results import comparison_file, comparison_report, ranking
from compile_explorer.results.break_even import break_even_figure
from compile_explorer.results.conditions import why_incomparable
from compile_explorer.results.result import Result
from compile_explorer.results.result_file import why_impossible

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Comparison(Shown, Mapping[str, Result]):
    """Results of one model and workload, by name. In a notebook it shows as a table and a plot."""

    def __init__(self, results: Mapping[str, Result], failures: Mapping[str, str] | None = None) -> None:
        if not isinstance(results, Mapping) or not all(
            isinstance(name, str) and isinstance(result, Result) for name, result in results.items()
        ):
            raise TrialError(f'Expected results by name, as in {{"full": result}}, but got {results!r:.80}.')
        if problem := why_incomparable(results):
            raise TrialError(f"{problem} Measure every plan on one workload, as ce.compare does.")
        for name, result in results.items():
            if problem := why_impossible(result):
                raise TrialError(f"In the result {name!r}, {problem}. Leave it out, or measure again.")
        self._results = dict(results)
        self.failures = dict(failures or {})
        """Why the other plans have no result."""

    def __getitem__(self, name: str) -> Result:
        if name in self.failures:
            raise KeyError(f"{name} has no result. {self.failures[name]}")
        return self._results[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def best(self, steps: int) -> str | None:
        """The plan that finishes a job of `steps` steps first, compiling included; None if that is eager."""
        if problem := why_incomparable(self):
            raise TrialError(f"{problem} Make a ce.Comparison of those that belong together.")
        return ranking.best(self, ranking.require_steps(steps))

    def plot(self, steps: int | None = None) -> "Figure":
        """Total time against number of steps, with the crossings marked. `steps` marks a job's length."""
        from compile_explorer.present.drawing import drawn

        if not self:
            raise TrialError(
                "No trial finished, so there is nothing to plot. See this comparison's failures."
            )
        return drawn(break_even_figure(self, None if steps is None else ranking.require_steps(steps)))

    def save(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write it as versioned JSON."""
        comparison_file.save_comparison(self, self.failures, path, overwrite)

    @classmethod
    def load(cls, path: FilePath) -> "Comparison":
        """Read what `save` wrote. Nothing in the file is imported or run. One that mixes models opens, and says so."""
        saved = comparison_file.SavedComparison.load(path)
        comparison = cls({}, saved.failures)
        comparison._results = {name: each.result() for name, each in saved.results.items()}
        return comparison

    def save_csv(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write one row for each plan."""
        comparison_file.save_csv(self, self.failures, path, overwrite)

    def save_html(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write a report that needs no other file and no network."""
        from compile_explorer.present.markup import page

        workload = next((result.workload for result in self.values()), "")
        html = page(workload, "Is it worth compiling?", comparison_report.report(self, self.failures))
        save(path, html, Kind.COMPARISON_REPORT, overwrite)

    def document(self) -> Document:
        return comparison_report.overview(self, self.failures)

    def _repr_html_(self) -> str:
        from compile_explorer.present.markup import as_html

        # The classes keep a notebook from typesetting a name such as $a$.
        return f'<div class="tex2jax_ignore mathjax_ignore">{as_html(self.document())}</div>'
