"""What is worse than in a baseline: less is compiled, or there is a new break or recompile."""

import operator
import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import reduce

from compile_explorer.present.wording import count
from compile_explorer.results.diagnoses.baseline import (
    ROOT,
    Baseline,
    SavedBreak,
    SavedRegion,
    saved_break,
    with_parents,
)
from compile_explorer.results.diagnoses.check_report import (
    Check,
    break_problem,
    link_problems,
    quantisation_problems,
    state_problems,
)
from compile_explorer.results.diagnoses.rehearsal import Rehearsal
from compile_explorer.results.findings import Problem
from compile_explorer.runtime.status import GraphBreak, RegionStatus

_RANKS = {"compiled": 0, "partial": 1, "no_graph": 2, "fell_back": 2, "never_called": 2}
_NUMBER = re.compile(r"(?<![\w.])(?<!dimension )-?\d[\d.]*(?:e[-+]?\d+)?")


def compared(check: Check, baseline: Baseline) -> Check:
    changes = Changes(baseline, check._baseline(), check._statuses(), check._layout.modules)
    is_known = check.untraced_quantisation == baseline.untraced_quantisation
    worse = (
        *(() if is_known else quantisation_problems(check)),
        *changes.problems(),
        *changes.on_the_card(check.rehearsal),
    )
    return replace(check, regressions=worse, notes=(*check.notes, *changes.notes()))


class Changes:
    def __init__(
        self, before: Baseline, now: Baseline, statuses: Mapping[str, RegionStatus], modules: Container[str]
    ) -> None:
        """`now` was made of `statuses`. `modules` are the paths that there are now."""
        self._before, self._now, self._statuses, self._modules = before, now, statuses, modules
        self._old, self._new = _by_path(before.regions), _by_path(now.regions)
        self._was_linked = [_path(name) for name in before.linked]
        self._is_linked = [_path(name) for name in now.linked]
        # Alike regions share their graphs, and each may list only the breaks that it traced itself.
        self._known = _all_breaks(self._old.values())
        present = _all_breaks(self._new.values())
        sources = {found.source for found in present}
        self._vanished = [found for found in self._known.elements() if found.source not in sources]
        self._has_a_mend = bool(_causes(self._known) - _causes(present))
        self._known_recompiles = reduce(
            operator.or_, (_kinds(region.recompiles) for region in self._old.values()), Counter[str]()
        )
        self._known_skips = {name for region in self._old.values() for name in region.skipped}

    def problems(self) -> list[Problem]:
        return [*self.in_regions(), *self.losses()]

    def in_regions(self) -> Iterator[Problem]:
        """In those that there are now."""
        for path, status in self._statuses.items():
            yield from (self._in_known if path in self._old else self._in_new)(path, status)
            yield from self._lost_replays(path, status)
        alike = [s for path, s in self._statuses.items() if path in self._old and self._has_same_pieces(path)]
        graphs = len({number for status in alike for number in status.graphs})
        if graphs > self._before.graphs and not any(map(self._goes_on_recompiling, self._new)):
            yield Problem(
                None, "more graphs", f"{self._now.graphs:,} in all; the baseline has {self._before.graphs:,}."
            )

    def losses(self) -> Iterator[Problem]:
        """What ran compiled, and is in no region now."""
        for path in self._was_linked:
            inside = (region for inner, region in self._old.items() if path in with_parents(inner))
            if not self._is_covered(path) and not all(region.not_linked for region in inside):
                yield Problem(
                    path, "not linked", "It ran as one linked graph, and the plan no longer links it."
                )
        has_more_eager = self._now.eager_modules > self._before.eager_modules
        for path in self._uncovered():
            if any(path in with_parents(inner) for inner in self._new):
                yield Problem(
                    path, "left eager", "It ran compiled as a whole, and now only parts of it are compiled."
                )
            elif path in self._modules:
                yield Problem(path, "left eager", "It ran compiled, and is no longer selected for compiling.")
            elif not any(parent in self._modules for parent in with_parents(path)):
                yield Problem(path, "left eager", "It ran compiled, and now does not, or has another name.")
            elif has_more_eager if self._before.version > 1 else not self._now.graphs:
                yield Problem(
                    path, "left eager", "It has left the model, and other modules run eager in its place."
                )

    def on_the_card(self, rehearsal: Rehearsal | None) -> Iterator[Problem]:
        if rehearsal is None:
            if self._before.is_rehearsal:
                detail = 'The baseline is of a rehearsal, and this check is none. Pass device="cuda", or --device cuda.'
                yield Problem(None, "not rehearsed", detail)
            return
        if not set(rehearsal.compiled_by_generate) <= set(self._before.compiled_by_generate):
            yield from rehearsal.takeovers()
        for path, new in self._new.items():
            asked = any(old.asks_for_cuda_graphs for old in self._replaced_by(path))
            if asked and new.graphs and not new.asks_for_cuda_graphs:
                yield Problem(
                    path, "no CUDA graph", "It ran with settings that ask for them, and no longer does."
                )
        for found in rehearsal.no_cuda_graph:
            # A region that did not ask before, such as an added layer, may have what any other has.
            asking = [old for old in self._replaced_by(found.path) if old.asks_for_cuda_graphs]
            if not any(found.known_as in old.no_cuda_graph for old in asking or self._old.values()):
                yield found.as_problem()

    def notes(self) -> list[str]:
        before, now = self._before, self._now
        notes = [
            f"The baseline's {name} was {getattr(before, name)}; now it is {getattr(now, name)}."
            for name in ("workload", "torch", "transformers")
            if getattr(before, name) != getattr(now, name)
        ]
        lost = {found.path for found in self.losses()}
        if gone := [path for path in self._uncovered() if path not in lost]:
            notes.append(f"The baseline has regions that have left the model: {', '.join(gone):.200}.")
        return notes

    def _is_covered(self, path: str) -> bool:
        return any(parent in self._new or parent in self._is_linked for parent in with_parents(path))

    def _uncovered(self) -> list[str]:
        return [path for path, region in self._old.items() if region.graphs and not self._is_covered(path)]

    def _replaced_by(self, path: str) -> list[SavedRegion]:
        """The baseline's regions at, inside or around it."""
        return [old for at, old in self._old.items() if path in with_parents(at) or at in with_parents(path)]

    def _in_new(self, path: str, status: RegionStatus) -> Iterator[Problem]:
        """It may hold regions of the baseline, or be one more of a kind that the baseline knows."""
        yield from link_problems(path, status)
        new_breaks = self._new_breaks(status, self._known)
        yield from (break_problem(path, found) for found in new_breaks)
        replaced = self._replaced_by(path)
        if not (status.state == "partial" and self._known and not status.eager_calls):
            yield from state_problems(path, status)
        if any(old.graphs for old in replaced):
            yield from self._first_recompiles(path, replaced)
            yield from self._lost_code(path, replaced)

    def _in_known(self, path: str, status: RegionStatus) -> Iterator[Problem]:
        old, new = self._old[path], self._new[path]
        if not old.not_linked:
            yield from link_problems(path, status)
        if _RANKS[old.state] == 2 and _RANKS[new.state] < 2:
            return  # It ran eager before, so its breaks and its graphs could not show.
        new_breaks = self._new_breaks(status, Counter() if old.state == "compiled" else self._known)
        yield from (break_problem(path, found) for found in new_breaks)
        yield from self._lost_code(path, [old])
        if _RANKS[new.state] > _RANKS[old.state] or (old.graphs and not new.graphs):
            yield from state_problems(path, status)
        elif not new_breaks:
            yield from self._less_within(path, status)
            yield from self._more_graphs(path)

    def _new_breaks(self, status: RegionStatus, known: Counter[SavedBreak]) -> list[GraphBreak]:
        """Each known break accounts for one: on a line of the same text, or else one that has been reworded."""
        lines = Counter(found.source for found in known.elements())
        vanished = Counter((found.file, found.cause) for found in self._vanished if found in known)
        unknown = []
        for found in status.breaks:
            saved = saved_break(found)
            if lines[saved.source]:
                lines[saved.source] -= 1
            elif vanished[saved.file, saved.cause]:
                vanished[saved.file, saved.cause] -= 1
            else:
                unknown.append(found)
        # Dynamo never got to the other breaks of a function that it skipped for one which is now mended.
        return [found for found in unknown if not (+vanished and found.function in self._known_skips)]

    def _lost_code(self, path: str, replaced: list[SavedRegion]) -> Iterator[Problem]:
        had_code = any(old.graphs and not old.generates_no_code for old in replaced)
        if self._before.version > 1 and had_code and self._new[path].generates_no_code:
            yield Problem(path, "no code", "Its backend generated code. Now it has one that only traces.")

    def _lost_replays(self, path: str, status: RegionStatus) -> Iterator[Problem]:
        new, usage = self._new[path], status.cuda_graphs
        if not new.graphs or all(old.replays == "never" for old in self._replaced_by(path)):
            return
        if usage is None:
            detail = "It replayed one. Now no plan asks for one there, or it is not on a card."
            yield Problem(path, "no CUDA graph", detail)
            return
        if self._now.steps < self._before.steps and not usage.is_refused:
            return  # A shorter run may end before the first replay.
        old = self._old.get(path)
        if new.replays == "never":
            yield Problem(path, "no CUDA graph", f"It replayed one, and now never does. {usage.why_not}")
        elif old and old.replays == "whole" and new.replays == "in part":
            yield Problem(path, "no CUDA graph", f"It replayed whole, and no longer does. {usage.why_not}")
        elif old and old.replays_backward and not new.replays_backward and usage.why_not:
            yield Problem(
                path, "no CUDA graph", f"Its backward replayed one, and now never does. {usage.why_not}"
            )

    def _less_within(self, path: str, status: RegionStatus) -> Iterator[Problem]:
        old, new = self._old[path], self._new[path]
        if self._before.version == 1 or not old.graphs:
            return
        if new.has_eager_calls and not old.has_eager_calls:
            yield Problem(path, "ran eager", f"{status.eager_calls:,} of its calls did, and none did before.")
        if self._has_same_pieces(path) and (skipped := sorted(set(new.skipped) - self._known_skips)):
            detail = f"Dynamo now skips {', '.join(skipped)}, where it cannot resume after a known break."
            yield Problem(path, "left eager", detail)

    def _more_graphs(self, path: str) -> Iterator[Problem]:
        old, new = self._old[path], self._new[path]
        if not self._has_same_pieces(path):
            yield from self._first_recompiles(path, [old])
        elif new.graphs > old.graphs and not self._goes_on_recompiling(path):
            causes = "; ".join(cause for cause in new.recompiles if cause not in old.recompiles)
            detail = f"It runs {count(new.graphs, 'graph')}, and ran {old.graphs:,}"
            yield Problem(path, "more graphs", f"{detail}: {causes}." if causes else f"{detail}.")
        elif self._before.of == "run" and self._before.torch == self._now.torch:
            # A new recompile may take the place of one that was mended, or that a shorter run does not reach.
            unknown = (cause for cause in new.recompiles if _kinds([cause]) - self._known_recompiles)
            yield from (Problem(path, "recompile", cause) for cause in unknown)

    def _first_recompiles(self, path: str, replaced: list[SavedRegion]) -> Iterator[Problem]:
        """Where the code is cut into other pieces than before, the numbers of graphs tell nothing."""
        if not any(old.recompiles for old in replaced):
            yield from (Problem(path, "recompile", cause) for cause in self._new[path].recompiles)

    def _has_same_pieces(self, path: str) -> bool:
        """False after a mend, or once it is linked."""
        old, new = self._old[path], self._new[path]
        if _RANKS[new.state] < _RANKS[old.state] or (self._is_linked and not self._was_linked):
            return False
        has_less = len(new.breaks) < len(old.breaks) or set(new.skipped) < set(old.skipped)
        return old.state == "compiled" or not (self._has_a_mend or has_less)

    def _goes_on_recompiling(self, path: str) -> bool:
        """Whether it only has more steps in which to recompile for a cause that the baseline has repeatedly."""
        if self._now.steps <= self._before.steps or path not in self._old:
            return False
        old, known = self._old[path], self._known_recompiles
        added = _kinds(self._new[path].recompiles) - _kinds(old.recompiles)
        is_repeating = old.graphs > 2 and max(known.values(), default=0) > 1
        return is_repeating and all(known[kind] > 1 for kind in added)


def _path(name: str) -> str:
    return "" if name == ROOT else name


def _by_path(regions: Mapping[str, SavedRegion]) -> dict[str, SavedRegion]:
    return {_path(name): region for name, region in regions.items()}


def _all_breaks(regions: Iterable[SavedRegion]) -> Counter[SavedBreak]:
    """Each as often as any one region has it."""
    return reduce(operator.or_, (Counter(region.breaks) for region in regions), Counter())


def _causes(breaks: Counter[SavedBreak]) -> Counter[str]:
    return Counter(found.cause for found in breaks.elements())


def _kinds(causes: Iterable[str]) -> Counter[str]:
    """Causes of recompiles, without the values that they name."""
    return Counter(_NUMBER.sub("#", cause) for cause in causes)
