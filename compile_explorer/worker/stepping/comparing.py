"""The one comparison with eager, of a whole step or of one call: is a difference rounding, or a fault?"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from compile_explorer.errors import ExplorerError
from compile_explorer.protocol.failures import ran_out_of_memory, summary
from compile_explorer.results.diagnoses.blame_report import error_in_words
from compile_explorer.torch_private.measuring.precision import (
    HALF,
    Draws,
    InWiderType,
    Precision,
    RoundedDifferently,
)
from compile_explorer.worker.stepping.distances import (
    INFINITE,
    Part,
    Size,
    is_all_nan,
    is_same,
    is_shaped_like,
    parts_of,
)
from compile_explorer.workloads.pipeline_calls import PIXELS

Seen = dict[str, Tensor]
"""All that a step or a call computes and writes, by name."""
RunEager = Callable[[Precision | None], Seen]
OUTPUT, GRADIENT = "output", "gradient of "

RTOL, FLOAT64_RTOL = 1e-4, 1e-9
"""A difference below this share of a tensor's norm passes with no further run.

Inductor's long sums in float32 have many times eager's error, so a comparison with a wider type would fail them.
"""
ELEMENT_MARGIN = 10
"""One element may be off by this many times that, relative to the largest."""
OWN_ERROR_MARGIN = 2
"""The plan may be this many times as far from the wider run as eager is."""
_TRUSTED = 4
"""A wider run that is further from eager than this many rounded runs has computed something else."""
_GAINS, _STRONG_GAINS = (2.0,) * 4, (8.0,) * 4
_FULL_PRECISION_GAIN = 4
"""Kernels for float32 differ in how exact they are, and none of that matters to a model."""
_SPREAD_MARGIN, _JUMP = 2, 2
_REPEATABLE = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 1e-4, torch.float64: 1e-9}
"""By how much two eager runs may differ, as they do with atomic adds. The coarsest type comes first."""
_MOSTLY_ROUNDING = 0.5
"""Where rounding moves a tensor by this share of its norm, passing says nothing."""
_NOISE_MARGIN = 16


class Incomparable(Exception):
    """Eager itself gives nothing to compare with."""


@dataclass(eq=False)
class Difference:
    """Of one part of a tensor."""

    name: str
    part: Part
    apart: Size
    own: Size | None = None
    """Eager's distance from the wider run."""
    from_wide: Size = INFINITE
    moved: list[Size] = field(default_factory=list)
    """Eager's distance from each run that was rounded differently."""
    along: float = 0.0
    moved_along: list[float] = field(default_factory=list)
    """The parts of `apart` and of `moved` that a wrong scale would explain."""
    mismatch: str = ""
    """What differs, if it is more than the values."""

    @property
    def error(self) -> float:
        """Relative to eager's tensor: by norm, or more if a few wrong elements would hide in that."""
        return self.relative(self.apart)

    def relative(self, apart: Size) -> float:
        whole = self.part.size
        if not (whole.norm and apart.norm):
            return math.inf if apart.norm else 0.0
        if self.name.startswith(GRADIENT):  # A ReLU that rounds to the other side of zero moves a few far.
            return apart.norm / whole.norm
        return max(apart.norm / whole.norm, apart.largest / whole.largest / ELEMENT_MARGIN)

    @property
    def is_mostly_rounding(self) -> bool:
        """As is a gradient that is zero but for rounding, like that of a key's bias."""
        return bool(self.moved) and min(m.norm for m in self.moved) > _MOSTLY_ROUNDING * self.part.size.norm

    @property
    def is_rounding(self) -> bool:
        if self.mismatch or math.isinf(self.apart.norm):
            return False
        if self._is_noise and self.apart.norm <= _NOISE_MARGIN * self.part.size.norm:
            return True
        measures = range(1 if self.name.startswith(GRADIENT) else 2)
        return all(map(self._is_rounding, measures)) and not self._is_scaled

    @property
    def _is_noise(self) -> bool:
        """Both yardsticks say that this gradient is really zero. How loud its noise is depends on the order of sums."""
        is_far_from_wide = self.own is not None and self.own.norm > _MOSTLY_ROUNDING * self.part.size.norm
        return self.name.startswith(GRADIENT) and self.is_mostly_rounding and is_far_from_wide

    @property
    def _is_scaled(self) -> bool:
        """A flipped ReLU or tie moves a tensor far, but hardly scales it, so it cannot explain a wrong scale."""
        if self.is_mostly_rounding or not self._epsilon:
            return False
        least_moved = min(moved.norm for moved in self.moved) if len(self.moved) > 1 else 0.0
        own = OWN_ERROR_MARGIN * self.own.norm if self.own else least_moved
        rounded = max(self._epsilon, RTOL) * self.part.size.norm
        return self.along > max(own, rounded, _explained_by(self.moved_along))

    @property
    def _epsilon(self) -> float:
        tensor = self.part.tensor
        return torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0.0

    @property
    def _last_digit(self) -> float:
        """Of the largest element."""
        largest = self.part.size.largest
        return largest and self._epsilon * 2.0 ** math.floor(math.log2(largest))

    def _is_rounding(self, measure: int) -> bool:
        moves = [moved[measure] for moved in self.moved]
        if self.apart[measure] <= max(self._last_digit, _explained_by(moves)):
            return True
        # What is written in place is not rounded differently, but it is rounded.
        plausible = _TRUSTED * max(*moves[: len(_GAINS)], self._epsilon * self.part.size[measure] / 2)
        own = min(self.own[measure], plausible) if self.own else 0.0
        return self.from_wide[measure] <= OWN_ERROR_MARGIN * own


@dataclass(frozen=True)
class Finding:
    error: float
    """The largest relative difference, but for those of tensors that are nothing but rounding."""
    largest_difference: float
    wrong: list[str]
    """The names of what rounding does not explain, gradients last."""
    first_error: float = 0.0
    detail: str = ""
    """These two are of the first in `wrong`."""


class Comparer:
    """For one pair of runs. Eager runs again only where they differ by more than `rtol`."""

    def __init__(
        self, expected: Seen, actual: Seen, dtypes: Iterable[torch.dtype | None], rtol: float | None
    ) -> None:
        """`dtypes` are those that the model computes in."""
        self._expected, self._actual = expected, actual
        used = {*dtypes, *(tensor.dtype for tensor in expected.values())}
        self._dtype = next((dtype for dtype in _REPEATABLE if dtype in used), torch.float32)
        self._rtol = rtol if rtol is not None else FLOAT64_RTOL if self._dtype == torch.float64 else RTOL
        self._differences = [
            difference
            for name in expected | actual
            for difference in _differences(name, expected.get(name), actual.get(name))
        ]
        self._suspects = [d for d in self._differences if d.mismatch or d.error > self._allowed(d)]
        self._why_not_wide = ""

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    def finding(self, run_eager: RunEager) -> Finding:
        """Raises `Incomparable` where a match would mean nothing."""
        wrong = self._suspects and self._beyond_rounding(run_eager)
        wrong = sorted(wrong, key=lambda difference: difference.name.startswith(GRADIENT))
        if not wrong:
            self._require_evidence()
        return Finding(
            max((d.error for d in self._differences if d in wrong or not d.is_mostly_rounding), default=0.0),
            max(map(self._largest, self._differences), default=0.0),
            list(dict.fromkeys(difference.name for difference in wrong)),
            *((wrong[0].error, self._detail(wrong[0])) if wrong else ()),
        )

    def _require_repeatable(self, run_eager: RunEager) -> None:
        """Randomness that no seed controls would pass for rounding."""
        again = run_eager(None)
        for suspect in self._suspects:
            name, first = suspect.name, self._expected.get(suspect.name)
            if name.startswith(GRADIENT) or is_same(first, again.get(name)):
                continue
            if suspect.relative(suspect.part.distance(first, again.get(name))) > _REPEATABLE[self._dtype]:
                raise Incomparable(f"Two eager runs from the same inputs and seeds differ too, in {name}.")

    def _allowed(self, difference: Difference) -> float:
        tensor = difference.part.tensor
        return self._rtol if tensor.is_floating_point() or tensor.is_complex() else 0.0

    def _beyond_rounding(self, run_eager: RunEager) -> list[Difference]:
        self._require_repeatable(run_eager)
        for suspect in self._suspects:
            suspect.along = suspect.part.along(self._actual.get(suspect.name))
        suspects, scale = self._suspects, 1 if self._dtype in HALF else _FULL_PRECISION_GAIN
        for seed, gain in enumerate(_GAINS + _STRONG_GAINS):
            rounding = RoundedDifferently(gain * scale, seed)
            suspects = self._unexplained(suspects, _rounded_differently(run_eager, rounding))
            if suspects and not seed:
                self._measure_own_error(suspects, run_eager, rounding.draws)
                suspects = [suspect for suspect in suspects if not suspect.is_rounding]
            if not suspects:
                break
        return suspects

    def _unexplained(self, suspects: list[Difference], rounded: Seen) -> list[Difference]:
        left = []
        for suspect in suspects:
            eagers, other = self._expected.get(suspect.name), rounded.get(suspect.name)
            moved = suspect.part.distance(eagers, other)
            suspect.moved_along.append(suspect.part.along(other))
            suspect.moved.append(moved if math.isfinite(moved.norm) else Size(0.0, 0.0))
            # The last digit also decides whether an expert gets any token, or how many boxes are kept.
            is_as_rounded = suspect.mismatch and not _mismatch(other, self._actual.get(suspect.name))
            if not (is_as_rounded or suspect.is_rounding):
                left.append(suspect)
        return left

    def _measure_own_error(self, suspects: list[Difference], run_eager: RunEager, draws: Draws) -> None:
        if self._dtype == torch.float64:
            self._why_not_wide = "no type is wider"
            return
        try:
            wide = run_eager(InWiderType(self._wide_dtype, draws))
        except Exception as error:
            if isinstance(error, ExplorerError):
                raise
            self._why_not_wide = "it does not fit in memory" if ran_out_of_memory(error) else summary(error)
            return
        for suspect in suspects:
            part, name = suspect.part, suspect.name
            if math.isfinite((own := part.distance(wide.get(name), self._expected.get(name))).norm):
                suspect.own, suspect.from_wide = own, part.distance(wide.get(name), self._actual.get(name))

    @property
    def _wide_dtype(self) -> torch.dtype:
        return torch.float32 if self._dtype in HALF else torch.float64

    def _require_evidence(self) -> None:
        outputs = {name: t for name, t in self._expected.items() if name.startswith(OUTPUT) and t.numel()}
        if outputs and all(map(is_all_nan, outputs.values())):
            raise Incomparable("Eager's outputs are all NaN. Use inputs for which the model gives numbers.")
        rounding_only = {d.name for d in self._suspects if d.is_mostly_rounding and not d.part.is_huge}
        if outputs and rounding_only >= outputs.keys():
            raise Incomparable(
                "Rounding alone changes eager's outputs by more than half their size. Compare in a wider type."
            )

    def _largest(self, difference: Difference) -> float:
        part, name = difference.part, difference.name
        if not part.is_huge or not difference.apart.norm:
            return difference.apart.largest
        return Part(part.tensor).distance(part.tensor, self._actual[name]).largest

    def _detail(self, difference: Difference) -> str:
        if difference.mismatch:
            return difference.mismatch
        if math.isinf(difference.apart.norm):
            return "it has a NaN or an infinity where eager has not, or the other way round"
        off = f"it is off by {error_in_words(difference.error)} of its size"
        wide = str(self._wide_dtype).removeprefix("torch.")
        if difference.own:
            return f"{off}, and eager is off by {error_in_words(difference.relative(difference.own))} from {wide}"
        why = self._why_not_wide or "it gives something else"
        return f"{off}, more than rounding moves it. A {wide} run was not possible ({why})"


def _explained_by(moves: list[float]) -> float:
    """The distance that rounding explains, given how far each run that was rounded differently has moved."""
    mild, strong = moves[: len(_GAINS)], moves[len(_GAINS) :]
    # The distance of few elements is a matter of luck, which shows in how much it varies.
    allowed = min(mild) + _SPREAD_MARGIN * (max(mild) - min(mild))
    # Near a ReLU's zero or a router's tie, the last digit decides much: there the distance jumps.
    in_proportion = min(mild) * _STRONG_GAINS[0] / _GAINS[0]
    if strong and max(strong) > _JUMP * min(in_proportion, *strong):
        return max(allowed, _JUMP * max(strong))
    return allowed


def _differences(name: str, eagers: Tensor | None, ours: Tensor | None) -> list[Difference]:
    if is_same(eagers, ours):
        return []
    if eagers is None or ours is None or _mismatch(eagers, ours):
        part = Part(torch.empty(0) if eagers is None else eagers)
        return [Difference(name, part, INFINITE, mismatch=_mismatch(eagers, ours))]
    # The least difference can tip a pixel to the next level.
    parts = parts_of(eagers, slack=1.0 if name.endswith(PIXELS) else 0.0)
    return [Difference(name, part, part.distance(eagers, ours)) for part in parts]


def _mismatch(eagers: Tensor | None, ours: Tensor | None) -> str:
    if eagers is None or ours is None:
        return "" if eagers is ours else "it is missing" if ours is None else "eager has none"
    if ours.dtype != eagers.dtype:
        return f"its dtype is {ours.dtype}, and eager's is {eagers.dtype}"
    if not is_shaped_like(ours, eagers):
        return f"its shape is {list(ours.shape)}, and eager's is {list(eagers.shape)}"
    return ""


def _rounded_differently(run_eager: RunEager, rounding: RoundedDifferently) -> Seen:
    try:
        return run_eager(rounding)
    except Exception as error:
        if isinstance(error, ExplorerError | Incomparable) or ran_out_of_memory(error):
            raise
        raise Incomparable(
            f"The plan differs from eager, and eager fails when it is rounded differently: {summary(error)}"
        ) from error
