"""Which of several results finishes a job first, and at how many steps that changes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median

from compile_explorer.errors import TrialError
from compile_explorer.results.result import Result, eager_pace_ms

MOST_STEPS = 10**15


@dataclass(frozen=True)
class Line:
    """A job's total time against its number of steps."""

    start_s: float
    step_s: float

    def total_s(self, steps: float) -> float:
        return self.start_s + steps * self.step_s


@dataclass(frozen=True)
class Crossing:
    steps: int
    leader: str
    overtaken: str | None
    """None is eager."""


def eager_line(results: Mapping[str, Result]) -> Line:
    return Line(0.0, median(map(eager_pace_ms, results.values())) / 1000)


def lines(results: Mapping[str, Result]) -> dict[str, Line]:
    """A machine's pace drifts between trials, so each is scaled until their eager steps agree."""
    eager_s = eager_line(results).step_s if results else 0.0
    return {
        name: Line(result.compile_s * eager_s * 1000 / eager_pace_ms(result), eager_s / result.speedup)
        for name, result in results.items()
    }


def is_sound(result: Result) -> bool:
    """Something ran compiled, its timing counts, and it was seen to give eager's result."""
    return result.matches_eager is True and result.verdict is not None and result.compile_s > 0


def can_win(result: Result) -> bool:
    return is_sound(result) and result.verdict == "faster" and result.speedup > 1


def faster_but_not_compared(results: Mapping[str, Result]) -> list[str]:
    return [name for name, r in results.items() if r.matches_eager is None and r.verdict == "faster"]


def fits(size: int | None, max_memory: int | None) -> bool:
    return max_memory is None or (size is not None and size <= max_memory)


def best(
    results: Mapping[str, Result], steps: int, max_memory: int | None = None, eager_fits: bool = True
) -> str | None:
    """The name with the least total time; None for eager. If eager does not fit, a slower plan may win."""
    totals: dict[str | None, float] = {}
    if results and eager_fits:
        totals[None] = eager_line(results).total_s(steps)
    for name, line in lines(results).items():
        result = results[name]
        if (can_win if eager_fits else is_sound)(result) and fits(result.peak_memory_bytes, max_memory):
            totals[name] = line.total_s(steps)
    return min(totals, key=totals.__getitem__, default=None)


def crossings(results: Mapping[str, Result]) -> list[Crossing]:
    """Where each plan overtakes eager, and where one plan takes the lead from another."""
    rivals = {name: line for name, line in lines(results).items() if can_win(results[name])}
    found = []
    for name, line in rivals.items():
        own = results[name].break_even_steps
        found.append(Crossing(own or math.ceil(_meeting(line, eager_line(results))), name, None))
        for other, slower in rivals.items():
            if line.step_s < slower.step_s and line.start_s > slower.start_s:
                steps = _meeting(line, slower)
                if (best(results, math.ceil(steps) - 1), best(results, math.floor(steps) + 1)) == (
                    other,
                    name,
                ):
                    found.append(Crossing(math.ceil(steps), name, other))
    return sorted(found, key=lambda crossing: crossing.steps)


def require_steps(steps: object) -> int:
    """`1e6` is as good as `1_000_000`."""
    if (
        isinstance(steps, bool)
        or not isinstance(steps, int | float)
        or not 1 <= steps <= MOST_STEPS
        or steps % 1
    ):
        raise TrialError(f"steps is the length of the job, a whole number from 1 to 1e15, not {steps!r:.40}.")
    return int(steps)


def _meeting(faster: Line, slower: Line) -> float:
    return (faster.start_s - slower.start_s) / (slower.step_s - faster.step_s)
