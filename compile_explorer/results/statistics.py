"""The speed-up of paired timings, how sure it is, and when to stop taking pairs.

Each pair runs in random order, so if nothing differs, its log ratio is as likely positive as negative,
whatever the machine does meanwhile. Wilcoxon's signed-rank interval needs no more than that.

A trial looks at its pairs only at the counts in `LOOKS`, and once more when its time is up. Each look errs with
a chance of at most `ERROR_OF_A_LOOK`, so all 15 together with at most 4.5%, whichever ends the trial.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist

import numpy

from compile_explorer.results.events import Sample
from compile_explorer.results.result import Verdict

LOOKS = (10, 14, 20, 28, 40, 56, 80, 112, 160, 224, 320, 640, 1280, 2000)
ERROR_OF_A_LOOK = 0.003
FEWEST_PAIRS = LOOKS[0]
"""Fewer cannot give so sure an interval."""
TELLING_PAIRS = 80
"""With fewer, "no clear difference" says more about the time allowed than about the plan."""
PATIENCE = 6
"""A slow model may go on for this many times its sampling time, to get that many."""
SMALLEST_DIFFERENCE = 0.01
TIGHT = 1.02
"""An interval whose ends are within this factor leaves nothing to learn."""
SHARP = 1.06
"""Until its ends are within this factor, `ce.diff` could miss a slowdown of 10% between two results."""
_EXACT_UP_TO = 56


@dataclass(frozen=True)
class Speedup:
    estimate: float
    low: float
    high: float

    @property
    def verdict(self) -> Verdict:
        if self.low > 1 and self.estimate > 1 + SMALLEST_DIFFERENCE:
            return "faster"
        if self.high < 1 and self.estimate < 1 - SMALLEST_DIFFERENCE:
            return "slower"
        return "no clear difference"


@dataclass
class StoppingRule:
    """For one trial. Ask `is_over` after each pair that compiled nothing."""

    sampling_s: float
    for_ranking: bool = False
    """A clear verdict is not enough, since the speed-up will be held against another plan's."""
    patience: float = PATIENCE
    is_extended: bool = False
    """The time is up without a verdict, and it goes on."""

    @property
    def limit_s(self) -> float:
        return self.patience * self.sampling_s

    def is_over(self, steady: Sequence[Sample], elapsed_s: float) -> bool:
        pairs = len(steady)
        if pairs < FEWEST_PAIRS:
            return False
        if pairs >= LOOKS[-1] or elapsed_s >= self.limit_s:
            return True
        is_late = elapsed_s >= self.sampling_s
        if is_late and pairs >= TELLING_PAIRS:
            return True
        # A busy spell can last a second and shift every pair in it, so a third of the time is always used.
        if pairs not in LOOKS or elapsed_s < self.sampling_s / 3:
            return False
        speedup = paired_speedup(steady)
        width = speedup.high / speedup.low
        is_enough = is_late or (width <= SHARP and not self.for_ranking)
        is_over = (is_enough and speedup.verdict != "no clear difference") or width <= TIGHT
        self.is_extended = is_late and not is_over
        return is_over


def paired_speedup(samples: Sequence[Sample]) -> Speedup:
    """The Hodges-Lehmann estimate over `FEWEST_PAIRS` or more samples, with its 99.7% interval."""
    logs = numpy.log([sample.eager_ms / sample.plan_ms for sample in samples if not sample.recompiled])
    means = numpy.sort(numpy.add.outer(logs, logs)[numpy.tri(len(logs), dtype=bool)] / 2)
    outside = _means_outside(len(logs))
    return Speedup(*(math.exp(log) for log in (numpy.median(means), means[outside], means[-1 - outside])))


def percentile(values: Sequence[float], percent: int) -> float:
    return float(numpy.percentile(values, percent))


def break_even_steps(compile_s: float, eager_ms: float, speedup: Speedup) -> int | None:
    if speedup.verdict != "faster":
        return None
    return math.ceil(1000 * compile_s / (eager_ms * (1 - 1 / speedup.estimate)))


@cache
def _means_outside(n: int) -> int:
    """The largest sum of ranks that chance stays at or below in half of `ERROR_OF_A_LOOK`."""
    if n > _EXACT_UP_TO:  # This far out, the normal curve errs on the safe side.
        spread = NormalDist(n * (n + 1) / 4, math.sqrt(n * (n + 1) * (2 * n + 1) / 24))
        return math.floor(spread.inv_cdf(ERROR_OF_A_LOOK / 2) - 0.5)
    chances = numpy.ones(1)
    for rank in range(1, n + 1):
        chances = (numpy.pad(chances, (0, rank)) + numpy.pad(chances, (rank, 0))) / 2
    return int(numpy.searchsorted(chances.cumsum(), ERROR_OF_A_LOOK / 2, side="right")) - 1
