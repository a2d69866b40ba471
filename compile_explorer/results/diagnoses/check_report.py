"""What tracing a plan found."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from compile_explorer.errors import CheckFailed, FileError
from compile_explorer.files import FilePath
from compile_explorer.plans.plan import Plan
from compile_explorer.present.document import Document, Fact, Facts, Section
from compile_explorer.present.shown import Shown, as_text
from compile_explorer.present.wording import count
from compile_explorer.results.diagnoses.baseline import Baseline, Layout, baseline_of, save_baseline
from compile_explorer.results.diagnoses.rehearsal import NoCudaGraph, Rehearsal
from compile_explorer.results.findings import Problem, grouped, remedy_in_words, states_in_words
from compile_explorer.runtime.ledger import extent
from compile_explorer.runtime.status import GraphBreak, RegionStatus

LOSS = "@loss"

_NOTHING = Problem(None, "no region", "The plan compiles nothing of this workload, so nothing was checked.")


@dataclass(frozen=True, kw_only=True, repr=False)
class Check(Shown):
    """True if it is `ok`."""

    plan: Plan
    workload: str
    """The model, the kind of step and the inputs' shapes, in words."""
    regions: dict[str, RegionStatus]
    loss: RegionStatus | None = None
    on_fake_tensors: bool = False
    needs_values: GraphBreak | None = None
    """The line at which a step on fake tensors had to stop."""
    untraced_quantisation: str = ""
    """The config's method of quantisation, if plain layers were traced in place of its layers."""
    rehearsal: Rehearsal | None = None
    """What a check with `device="cuda"` found about that card."""
    regressions: tuple[Problem, ...] | None = None
    """What is worse than in the baseline; None without one."""
    notes: tuple[str, ...] = ()
    _layout: Layout = field(default_factory=Layout)

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def problems(self) -> list[str]:
        """One line for each, which starts with its region. With a baseline, only what has got worse."""
        return list(map(str, self._problems()))

    @property
    def graphs(self) -> int:
        """How many different graphs ran, and so how many a backend would have to compile."""
        return len({number for status in self._statuses().values() for number in status.graphs})

    def save(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write a baseline for later checks, as versioned JSON."""
        if self.needs_values:
            raise FileError(
                f"A check that stopped early makes no baseline, so {path} is not written. {self.problems[0]}"
            )
        save_baseline(self._baseline(), path, overwrite)

    def require(self) -> None:
        """Raise `CheckFailed`, with the report and every problem, unless it is `ok`."""
        __tracebackhide__ = True
        if not self.ok:
            raise CheckFailed(as_text([*self.document(), "Problems:", *self.problems]))

    def __bool__(self) -> bool:
        return self.ok

    def document(self) -> Document:
        title = f"{'Rehearsal' if self.rehearsal else 'Check'} of {self.workload}"
        return [Section(title, [Facts(rows_of(self))])]

    def _no_cuda_graph(self) -> tuple[NoCudaGraph, ...]:
        return self.rehearsal.no_cuda_graph if self.rehearsal else ()

    def _statuses(self) -> dict[str, RegionStatus]:
        return self.regions | ({LOSS: self.loss} if self.loss else {})

    def _baseline(self) -> Baseline:
        return baseline_of(
            self.workload,
            self._statuses(),
            self._layout,
            self.rehearsal,
            untraced_quantisation=self.untraced_quantisation,
        )

    def _problems(self) -> list[Problem]:
        if self.regressions is not None and not self.needs_values:
            return list(self.regressions)
        found = quantisation_problems(self) + (self.rehearsal.takeovers() if self.rehearsal else [])
        if line := self.needs_values:
            remedy = "Check the model with its weights; for one given by name, layers=2 builds random ones."
            found.insert(
                0, Problem(None, "needs values", f"{line.file}:{line.line}: `{line.source}`. {remedy}")
            )
        for path, status in self._statuses().items():
            if not (self.needs_values and status.state == "pending"):
                found += problems_of(path, status)
        found += (each.as_problem() for each in self._no_cuda_graph())
        return found if self._statuses() else [_NOTHING]


def quantisation_problems(check: Check) -> list[Problem]:
    detail = (
        f"Its config asks for {check.untraced_quantisation} layers, which only loading the weights builds, so plain "
        "layers were traced in their place. Load the model and check that. To guard the rest without weights, "
        "save this check as a baseline."
    )
    return [Problem(None, "quantised", detail)] if check.untraced_quantisation else []


def link_problems(path: str, status: RegionStatus) -> list[Problem]:
    return [Problem(path, "not linked", status.not_linked)] if status.not_linked else []


def problems_of(path: str, status: RegionStatus) -> Iterator[Problem]:
    yield from link_problems(path, status)
    for found in status.breaks:
        yield break_problem(path, found)
    yield from state_problems(path, status)


def state_problems(path: str, status: RegionStatus) -> Iterator[Problem]:
    if status.state == "fell_back":
        yield Problem(path, "fell back", status.reason)
    elif status.state == "pending":
        yield Problem(path, "never called", status.reason or "The step does not call it.")
    elif status.state == "no_graph":
        yield Problem(
            path, "no graph", "Its break leaves all of it eager." if status.breaks else status.reason
        )
    elif status.state == "partial" and not status.breaks:
        yield Problem(path, "ran eager", status.reason)


def break_problem(path: str, found: GraphBreak) -> Problem:
    source = f"`{found.source}`: " if found.source else ""
    return Problem(path, "graph break", f"{found.file}:{found.line}: {source}{found.cause}")


def verdict_of(check: Check) -> str:
    if check.needs_values:
        return "incomplete: the step needs real values"
    if check.ok and check.untraced_quantisation:
        return "nothing is worse than in the baseline, on plain layers in place of the quantised ones"
    if check.ok and check.rehearsal and check.rehearsal.compiled_by_generate:
        return "nothing is worse than in the baseline, but generate compiles the model unless disable_compile=True"
    if check.ok:
        return "ok" if check.regressions is None else "ok: nothing is worse than in the baseline"
    if check._problems() == quantisation_problems(check):
        return "incomplete: the quantised layers were not traced"
    number = count(len(check.problems), "problem")
    return number if check.regressions is None else f"worse than the baseline: {number}"


def _remedies(check: Check) -> Iterator[Problem]:
    """For the breaks that are problems: with a baseline, only the new ones."""
    problems, statuses = set(check._problems()), check._statuses()
    for path, status in statuses.items():
        for found in (found for found in status.breaks if break_problem(path, found) in problems):
            yield Problem(path, "remedy", remedy_in_words(found))
            yield from (Problem(path, "hint", f"Dynamo: {hint}") for hint in found.remedy.hints[:1])
    broken = {problem.path for problem in problems if problem.kind == "graph break"}
    for path, status in statuses.items():
        if path in broken and status.state == "partial":
            yield Problem(path, "ran eager", extent(status.breaks))
    unrecorded = (each for each in check._no_cuda_graph() if each.remedy and each.as_problem() in problems)
    yield from dict.fromkeys(
        Problem(each.path, "remedy", f"For {each.cause}: {each.remedy}") for each in unrecorded
    )


def rows_of(check: Check) -> list[Fact]:
    statuses = check._statuses()
    recompiles = [
        Problem(path, "recompile", found.cause) for path, s in statuses.items() for found in s.recompiles
    ]
    notes = dict.fromkeys([*check.notes, *(note for status in statuses.values() for note in status.notes)])
    among_problems = {status.not_linked for status in statuses.values() if check.regressions is None}
    states = states_in_words(statuses.values(), "not reached" if check.needs_values else "never called")
    traced_on = f"{'fake' if check.on_fake_tensors else 'real'} tensors, without generating code"
    passing = check.rehearsal.passing if check.rehearsal else ()
    return [
        ("verdict", verdict_of(check)),
        *(check.rehearsal.rows() if check.rehearsal else [("traced on", traced_on)]),
        ("regions", states or "none"),
        ("graphs", f"{check.graphs:,}"),
        *grouped(check._problems(), ".problems"),
        *grouped(_remedies(check), ".regions"),
        *grouped([found for found in recompiles if found not in (check.regressions or ())], ".regions"),
        *grouped([Problem(each.path, "at first", str(each)) for each in passing], ".rehearsal"),
        *(("note", note) for note in notes if note not in among_problems),
    ]
