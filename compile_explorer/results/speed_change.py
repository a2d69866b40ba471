"""Whether the speed-up has changed between two trials.

Pairs cancel the machine's pace within a trial, but not what load does to the speed-up itself: a busy neighbour costs
compiled steps a larger share than eager ones. Noise only ever adds time, so each trial's fastest steps are the most
alike, and find a small change. Its typical steps find one that spares the fastest, such as a stall in every other step.
`python -m benchmarks.differences` tries the constants.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy

from compile_explorer.results.result import Result
from compile_explorer.results.statistics import ERROR_OF_A_LOOK

BETWEEN_TRIALS = 0.015
"""The standard deviation of a trial's log speed-up that another process and another compile add."""
PACE_SHARE, MOST_FROM_PACE = 0.4, 0.1
"""How much of a difference in eager's pace counts as error, and the largest error that it can give."""
_FASTEST = 3
_GAP_SHARE = 0.25
"""Of the gap between the fastest step and the fifth fastest. Where that is wide, few steps ran undisturbed."""
_STARVED = 1.5
"""Where eager's median is further above its fastest steps, it waited for a core, and so may those have."""
_OWN_WIDTH = 2 * NormalDist().inv_cdf(1 - ERROR_OF_A_LOOK / 2)
_REACH = NormalDist().inv_cdf(0.975)


class Change(NamedTuple):
    """The new speed-up over the old one, with its 95% interval."""

    ratio: float
    low: float
    high: float


class _Estimate(NamedTuple):
    """All three are logarithms."""

    speedup: float
    error: float
    eager_ms: float


def in_fastest_steps(old: Result, new: Result) -> Change:
    return _change(_fastest(old), _fastest(new))


def in_typical_steps(old: Result, new: Result) -> Change:
    return _change(_typical(old), _typical(new))


def _change(old: _Estimate, new: _Estimate) -> Change:
    pace = min(PACE_SHARE * abs(new.eager_ms - old.eager_ms), MOST_FROM_PACE)
    reach = _REACH * math.hypot(old.error, new.error, BETWEEN_TRIALS, BETWEEN_TRIALS, pace)
    return Change(*(math.exp(new.speedup - old.speedup + shift) for shift in (0, -reach, reach)))


def _fastest(result: Result) -> _Estimate:
    times = _sorted_log_times(result)
    eager, planned = times[:_FASTEST].mean(axis=0)
    starved = max(0.0, numpy.median(times[:, 0]) - eager - math.log(_STARVED))
    return _Estimate(eager - planned, _GAP_SHARE * math.hypot(*(times[:5][-1] - times[0])) + starved, eager)


def _typical(result: Result) -> _Estimate:
    low, high = result.speedup_interval
    eager = _sorted_log_times(result)[:, 0]
    disturbance = PACE_SHARE * float(numpy.median(eager) - eager[0])
    error = math.hypot(math.log(high / low) / _OWN_WIDTH, disturbance)
    return _Estimate(math.log(result.speedup), error, math.log(result.eager_step_ms))


def _sorted_log_times(result: Result) -> numpy.ndarray:
    """Eager's in the first column, and the plan's in the second."""
    steady = [(sample.eager_ms, sample.plan_ms) for sample in result.samples if not sample.recompiled]
    return numpy.sort(numpy.log(steady or [(result.eager_step_ms, result.step_ms)]), axis=0)
