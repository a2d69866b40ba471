"""A script's whole run as a baseline, and held against one. A region's path starts with its model's class."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from compile_explorer.monitoring.digest import Digest
from compile_explorer.results.diagnoses.baseline import Baseline, Layout, baseline_of
from compile_explorer.results.diagnoses.check_report import Problem
from compile_explorer.results.diagnoses.regressions import Changes
from compile_explorer.runtime.status import RegionStatus


@dataclass(frozen=True)
class FinishedRun:
    baseline: Baseline
    statuses: Mapping[str, RegionStatus]
    modules: frozenset[str]

    def against(self, before: Baseline, is_first_rank: bool) -> tuple[list[Problem], list[str]]:
        """What is worse, and notes. The first rank saves the baseline, and may run more than the others do."""
        changes = Changes(before, self.baseline, self.statuses, self.modules)
        if is_first_rank:
            return changes.problems(), changes.notes()
        return [found for found in changes.in_regions() if found.kind != "never called"], []


def finished_run(
    script: str, models: Sequence[tuple[Digest, frozenset[str]]], functions: Mapping[str, RegionStatus]
) -> FinishedRun:
    """Each of `models` comes with the paths of its modules."""
    statuses: dict[str, RegionStatus] = {}
    modules: set[str] = set()
    linked: list[str] = []
    seen: Counter[str] = Counter()
    for digest, paths in models:
        seen[digest.name] += 1
        model = f"{digest.name}#{seen[digest.name]}".removesuffix("#1")
        named = {path: f"{model}.{path}" if path else model for path in paths}
        statuses |= {named[status.path]: status for status in digest.regions}
        modules.update(named.values())
        linked += [named[path] for path in digest.linked]
    statuses |= functions
    # A model that is only called inside a compiled function is never seen, so that function's calls are the steps.
    steps = sum(digest.step_count for digest, _ in models) or sum(each.calls for each in functions.values())
    layout = Layout(frozenset(modules), tuple(linked))
    return FinishedRun(baseline_of(script, statuses, layout, of="run", steps=steps), statuses, layout.modules)
