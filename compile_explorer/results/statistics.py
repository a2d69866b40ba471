"""The speed-up of paired timings, and how sure it is.

Each pair runs in random order, so if nothing differs, its log ratio is as likely positive as negative,
whatever the machine does meanwhile. Wilcoxon's signed-rank interval needs no more than that.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy

from compile_explorer.results.events import Sample
from compile_explorer.results.result import Verdict

FEWEST_PAIRS = 10
"""Fewer cannot give a 99% interval."""
SMALLEST_DIFFERENCE = 0.01
_Z_99 = 2.576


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


def paired_speedup(samples: Sequence[Sample]) -> Speedup:
    """The Hodges-Lehmann estimate over `FEWEST_PAIRS` or more samples, with its 99% interval."""
    logs = numpy.log([sample.eager_ms / sample.plan_ms for sample in samples if not sample.recompiled])
    n = len(logs)
    means = numpy.sort(numpy.add.outer(logs, logs)[numpy.tri(n, dtype=bool)] / 2)
    outside = math.floor(n * (n + 1) / 4 - _Z_99 * math.sqrt(n * (n + 1) * (2 * n + 1) / 24) - 0.5)
    return Speedup(*(math.exp(log) for log in (numpy.median(means), means[outside], means[-1 - outside])))


def percentile(values: Sequence[float], percent: int) -> float:
    return float(numpy.percentile(values, percent))


def break_even_steps(compile_s: float, eager_ms: float, speedup: Speedup) -> int | None:
    if speedup.verdict != "faster":
        return None
    return math.ceil(1000 * compile_s / (eager_ms * (1 - 1 / speedup.estimate)))
