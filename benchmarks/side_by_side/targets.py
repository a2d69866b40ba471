"""What the plans are to reach, as ratios between two contenders."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from benchmarks.side_by_side.contenders import ACCELERATE, CONTENDERS, LINKED, OURS, REST, WHOLE

Figures = dict[str, Any]
Results = dict[str, dict[str, Figures]]

TARGET_CASE = "llama-24"
_RIVALS = {ACCELERATE: "accelerate", WHOLE: "whole-model", REST: "`regional+rest`"}
# For a contender and its rival: how many times sooner the first call ends, and how many times faster a step is.
_EVERYWHERE = {(OURS, ACCELERATE): ([1], [1])}
_BY_CASE = {
    TARGET_CASE: {
        (OURS, ACCELERATE): ([2], [1.5]),
        (OURS, WHOLE): ([7], [0.85]),
        (LINKED, WHOLE): ([3], [0.92, 1]),
        (LINKED, REST): ([], [1]),
    },
    "1b-forward-graphs": {(LINKED, ACCELERATE): ([1], []), (LINKED, WHOLE): ([], [0.92, 1])},
    "llama-80": {(LINKED, WHOLE): ([5], [0.92, 1]), (LINKED, REST): ([], [1])},
}


@dataclass(frozen=True)
class Target:
    case: str
    contender: str
    what: str
    ratio: str
    wanted: str
    outcome: Literal["met", "missed", "too close to tell"]

    def __str__(self) -> str:
        title = CONTENDERS[self.contender][0]
        return (
            f"{self.case}, {title}, {self.what}: {self.ratio} for a target of {self.wanted}, {self.outcome}"
        )


def targets(results: Results) -> Iterator[Target]:
    # A contender that failed has no ratio; its own row gives the error.
    ran = {
        case: {name: f for name, f in found.items() if "error" not in f} for case, found in results.items()
    }
    for case, found in ran.items():
        for (name, rival), (sooner, faster) in (_EVERYWHERE | _BY_CASE.get(case, {})).items():
            if {name, rival} <= found.keys():
                ours, other, against = found[name], found[rival], f"against {_RIVALS[rival]}"
                ratio = other["first_call_s"] / ours["first_call_s"]
                yield from (_at_least(case, name, f"first call {against}", ratio, each) for each in sooner)
                yield from (
                    _faster(case, name, f"step speed {against}", ours, other, each) for each in faster
                )
        if warm_s := found.get(OURS, {}).get("warm_first_call_s"):
            yield _at_least(
                case, OURS, "warm disk cache against cold", found[OURS]["first_call_s"] / warm_s, 4
            )
    if all(OURS in ran.get(case, ()) for case in ("llama-8", "llama-80")):
        growth = ran["llama-80"][OURS]["first_call_s"] / ran["llama-8"][OURS]["first_call_s"]
        outcome = "met" if growth <= 1.2 else "missed"
        yield Target(
            "llama-80", OURS, "first call over that at 8 layers", f"{growth:.2f}×", "at most 1.2×", outcome
        )


def step_ratio(ours: Figures, other: Figures) -> tuple[float, float, float]:
    """With its interval."""
    low, high = ours["interval"][0] / other["interval"][1], ours["interval"][1] / other["interval"][0]
    return ours["speedup"] / other["speedup"], low, high


def _at_least(case: str, contender: str, what: str, ratio: float, wanted: float) -> Target:
    return Target(
        case, contender, what, f"{ratio:.2f}×", f"{wanted:g}×", "met" if ratio >= wanted else "missed"
    )


def _faster(case: str, contender: str, what: str, ours: Figures, other: Figures, wanted: float) -> Target:
    ratio, low, high = step_ratio(ours, other)
    outcome = "met" if low >= wanted else "too close to tell" if high >= wanted else "missed"
    return Target(case, contender, what, f"{ratio:.2f}× ({low:.2f} to {high:.2f})", f"{wanted:g}×", outcome)
