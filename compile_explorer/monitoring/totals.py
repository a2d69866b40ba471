"""A summary of every step of a run, whose size does not grow with their number.

Nothing in it changes once it is made, so any thread may read it while the loop runs.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

from compile_explorer.monitoring.step import Kind, Step
from compile_explorer.present.figure import is_sampled

KEPT_PLANS, MOST_POINTS = 1000, 500
EARLIER_PLANS = 0
"""The number under which the plans before the latest `KEPT_PLANS` count together."""


@dataclass(frozen=True)
class Pace:
    """Of the ordinary steps of one kind, under one plan."""

    plan: int
    kind: Kind
    steps: int
    ms: float
    p95_ms: float
    call_ms: float
    host_ms: float | None
    """None unless a card timed them."""
    waits_before_call: int
    waits_in_call: int


@dataclass(frozen=True)
class _Times:
    """How many steps took each time, to three digits."""

    plan: int
    kind: Kind
    ms: Counter[str] = field(default_factory=Counter)
    call_ms: Counter[str] = field(default_factory=Counter)
    host_ms: Counter[str] = field(default_factory=Counter)
    waits: Counter[str] = field(default_factory=Counter)

    def plus(self, steps: Sequence[Step]) -> "_Times":
        on_card = [step for step in steps if step.is_on_card]
        return _Times(
            self.plan,
            self.kind,
            _counted(self.ms, [f"{step.ms:.3g}" for step in steps]),
            _counted(self.call_ms, [f"{step.call_ms:.3g}" for step in steps]),
            _counted(self.host_ms, [f"{step.host_ms:.3g}" for step in on_card]),
            _counted(self.waits, [step.card_waited for step in on_card]),
        )

    def joined(self, other: "_Times") -> "_Times":
        times = (self.ms + other.ms, self.call_ms + other.call_ms, self.host_ms + other.host_ms)
        return _Times(self.plan, self.kind, *times, self.waits + other.waits)

    @cached_property
    def pace(self) -> Pace:
        ms, p95_ms = _median_and_p95(self.ms)
        call_ms, host_ms = _median_and_p95(self.call_ms)[0], self.host_ms and _median_and_p95(self.host_ms)[0]
        waits = self.waits["before_call"], self.waits["in_call"]
        return Pace(self.plan, self.kind, self.ms.total(), ms, p95_ms, call_ms, host_ms or None, *waits)


@dataclass(frozen=True)
class _Sample:
    steps: Sequence[Step] = ()
    share: float = 1.0

    def plus(self, steps: Sequence[Step]) -> "_Sample":
        # A rare kind's steps may all miss a small share, which is why each kind has its own.
        share = self.share
        kept = [*self.steps, *[step for step in steps if is_sampled(step.index, share)]]
        while len(kept) > MOST_POINTS:
            share *= 0.75
            kept = [step for step in kept if is_sampled(step.index, share)]
        return _Sample(kept, share)


@dataclass(frozen=True)
class Totals:
    pauses: int = 0
    _times: Mapping[tuple[int, Kind], _Times] = field(default_factory=dict)
    _samples: Mapping[Kind, _Sample] = field(default_factory=dict)

    @property
    def paces(self) -> tuple[Pace, ...]:
        return tuple(self._times[key].pace for key in sorted(self._times, key=lambda key: key[0]))

    @property
    def sample(self) -> list[Step]:
        """Ordinary steps, spread evenly over the run."""
        return [step for sample in self._samples.values() for step in sample.steps]

    def plus(self, steps: Sequence[Step]) -> "Totals":
        groups: dict[tuple[int, Kind], list[Step]] = defaultdict(list)
        for step in steps:
            if step.is_ordinary:
                groups[step.plan, step.kind].append(step)
        times, samples = dict(self._times), dict(self._samples)
        for (plan, kind), alike in groups.items():
            times[plan, kind] = (times.get((plan, kind)) or _Times(plan, kind)).plus(alike)
            samples[kind] = samples.get(kind, _Sample()).plus(alike)
        if steps and (last_joined := steps[-1].plan - KEPT_PLANS) > 0:
            for plan, kind in [key for key in times if EARLIER_PLANS < key[0] <= last_joined]:
                earlier = times.get((EARLIER_PLANS, kind)) or _Times(EARLIER_PLANS, kind)
                times[EARLIER_PLANS, kind] = earlier.joined(times.pop((plan, kind)))
        return Totals(self.pauses + sum([step.paused for step in steps]), times, samples)


def _counted(counts: Counter[str], more: Iterable[str]) -> Counter[str]:
    counts = counts.copy()
    counts.update(more)
    return counts


def _median_and_p95(counts: Counter[str]) -> tuple[float, float]:
    times = sorted(counts, key=float)
    ends = list(accumulate(map(counts.__getitem__, times)))
    total = ends[-1]
    low, high, p95 = (
        float(times[bisect_right(ends, rank)]) for rank in ((total - 1) // 2, total // 2, int(0.95 * total))
    )
    return (low + high) / 2, p95
