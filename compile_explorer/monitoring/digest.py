"""What one process has recorded of one model, as plain data for plots, reports and other ranks."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from compile_explorer.monitoring.memory import Reading
from compile_explorer.monitoring.recorder import Recorder
from compile_explorer.monitoring.step import Compile, Kind, Step
from compile_explorer.monitoring.timeline import Timeline
from compile_explorer.monitoring.totals import MOST_POINTS, Pace, Totals
from compile_explorer.present.figure import Span, is_sampled
from compile_explorer.runtime.status import RegionStatus

_NEWEST = 20
"""So many steps are all plotted, so that a new plan shows at once in a run of any length."""


class StepPoint(NamedTuple):
    step: int
    ms: float
    kind: Kind
    plan: int
    host_ms: float | None
    """None unless a card timed it."""
    has_card_waited: bool


@dataclass(frozen=True)
class PlanUsed:
    number: int
    step: int
    code: str


@dataclass(frozen=True)
class Digest:
    name: str
    step_count: int
    pauses: int
    compile_s: float
    steps_with_compiles: int
    paces: tuple[Pace, ...]
    points: tuple[StepPoint, ...]
    """A sample of the ordinary steps, in order."""
    memory: tuple[Reading, ...]
    compiles: tuple[Compile, ...]
    plans: tuple[PlanUsed, ...]
    regions: tuple[RegionStatus, ...]
    linked: tuple[str, ...] = ()
    """The paths of the models that the running plan links."""
    rank: int = 0
    ranks: int = 1
    is_final: bool = False

    @cached_property
    def marks(self) -> dict[int, list[Compile]]:
        """The compiles of each step that has any, by a number that holds for the whole run."""
        by_step = defaultdict(list)
        for found in self.compiles:
            by_step[found.step].append(found)
        return dict(enumerate(by_step.values(), max(1, self.steps_with_compiles - len(by_step) + 1)))

    @property
    def main_pace(self) -> Pace | None:
        """Under the latest plan that has any; of training, if that has any."""
        return max(self.paces, key=lambda pace: (pace.plan, pace.kind != "eval", pace.steps), default=None)


def digest(recorder: Recorder, zoom: Span | None = None) -> Digest:
    """Its figures are of the whole run. With `zoom`, its points are of those steps."""
    timeline, changes = recorder.timeline, tuple(recorder.keeper.changes)
    totals = timeline.totals()
    return Digest(
        name=recorder.name,
        step_count=timeline.count,
        pauses=totals.pauses,
        compile_s=timeline.compile_s,
        steps_with_compiles=timeline.steps_with_compiles,
        paces=totals.paces,
        points=tuple(
            StepPoint(s.index, s.ms, s.kind, s.plan, s.host_ms if s.is_on_card else None, bool(s.card_waited))
            for s in _plotted(timeline, totals, zoom)
        ),
        memory=tuple(timeline.memory.readings),
        compiles=tuple(timeline.compiles),
        plans=tuple(PlanUsed(each.number, each.step, each.code) for each in changes),
        regions=tuple(recorder.statuses().values()),
        linked=tuple(model.path for model in recorder.tree.components) if changes[-1].plan.is_linked else (),
    )


def _plotted(timeline: Timeline, totals: Totals, zoom: Span | None) -> list[Step]:
    sample = totals.sample
    if zoom is None:
        detail = list(islice(reversed(timeline.ended), _NEWEST))
    else:
        sample = [step for step in sample if zoom[0] <= step.index <= zoom[1]]
        detail = [step for step in timeline.ended.copy() if zoom[0] <= step.index <= zoom[1]]
        share = MOST_POINTS / max(len(detail), 1)
        detail = [step for step in detail if is_sampled(step.index, share)]
    by_index = {step.index: step for step in (*sample, *(step for step in detail if step.is_ordinary))}
    return [by_index[index] for index in sorted(by_index)]
