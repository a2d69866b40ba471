"""What one process has recorded of one model, as plain data for plots, reports and other ranks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from compile_explorer.monitoring.recorder import Recorder
from compile_explorer.monitoring.timeline import Compile, Kind, Step
from compile_explorer.runtime.status import RegionStatus

MOST_POINTS = 400


@dataclass(frozen=True)
class Pace:
    """Of the ordinary steps of one kind, under one plan."""

    plan: int
    kind: Kind
    steps: int
    ms: float
    p95_ms: float
    call_ms: float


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
    paces: tuple[Pace, ...]
    points: tuple[tuple[int, float, Kind, int], ...]
    """A sample of the ordinary steps: index, milliseconds, kind and plan."""
    span: tuple[int, int]
    """The first and the last step that are kept."""
    compiles: tuple[Compile, ...]
    plans: tuple[PlanUsed, ...]
    regions: tuple[RegionStatus, ...]
    linked: tuple[str, ...] = ()
    """The paths of the models that the running plan links."""
    rank: int = 0
    ranks: int = 1
    is_final: bool = False
    host_points: tuple[tuple[int, float], ...] = ()
    """For those of `points` that a card timed: index, and the host's milliseconds."""

    @property
    def compiles_by_step(self) -> dict[int, list[Compile]]:
        by_step = defaultdict(list)
        for found in self.compiles:
            by_step[found.step].append(found)
        return by_step

    @property
    def main_pace(self) -> Pace | None:
        """Under the latest plan that has any; of training, if that has any."""
        return max(self.paces, key=lambda pace: (pace.plan, pace.kind != "eval", pace.steps), default=None)


def digest(recorder: Recorder, latest: int | None = None) -> Digest:
    """Its figures are of the `latest` steps that have ended, by default of all that are kept."""
    steps = recorder.ended_steps(latest)
    ordinary = [step for step in steps if step.is_ordinary]
    timeline, shown = recorder.timeline, _sample(ordinary)
    changes = tuple(recorder.keeper.changes)
    is_linked = any(each.plan.is_linked for each in changes[-1:])
    return Digest(
        name=recorder.name,
        step_count=timeline.count,
        pauses=sum(step.paused for step in steps),
        compile_s=timeline.compile_s,
        paces=_paces(ordinary),
        points=tuple((s.index, s.ms, s.kind, s.plan) for s in shown),
        host_points=tuple((step.index, step.host_ms) for step in shown if step.is_on_card),
        span=(steps[0].index if steps else 0, max(timeline.count - 1, 0)),
        compiles=tuple(timeline.compiles),
        plans=tuple(PlanUsed(each.number, each.step, repr(each.plan)) for each in changes),
        regions=tuple(recorder.statuses().values()),
        linked=tuple(model.path for model in recorder.tree.components) if is_linked else (),
    )


def _paces(steps: Sequence[Step]) -> tuple[Pace, ...]:
    groups: dict[tuple[int, Kind], list[Step]] = defaultdict(list)
    for step in steps:
        groups[step.plan, step.kind].append(step)
    paces = []
    for (plan, kind), alike in groups.items():
        times = sorted(step.ms for step in alike)
        inside = median(step.call_ms for step in alike)
        paces.append(Pace(plan, kind, len(times), median(times), times[int(0.95 * len(times))], inside))
    return tuple(paces)


def _sample(steps: Sequence[Step]) -> list[Step]:
    """Of each kind apart, or a regular stride could miss one."""
    kinds: dict[Kind, list[Step]] = defaultdict(list)
    for step in steps:
        kinds[step.kind].append(step)
    return [step for alike in kinds.values() for step in alike[:: 1 + len(alike) // MOST_POINTS]]
