"""`ce.diff`: what changed between two trials of one workload."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from compile_explorer.errors import CheckFailed, TrialError
from compile_explorer.files import FilePath
from compile_explorer.present.document import Document, Fact, Facts, Section
from compile_explorer.present.shown import Shown, as_text
from compile_explorer.present.wording import duration, duration_ms, memory
from compile_explorer.results import speed_change
from compile_explorer.results.conditions import why_incomparable
from compile_explorer.results.diagnoses.baseline import Layout, baseline_of, saved_break
from compile_explorer.results.diagnoses.check_report import LOSS
from compile_explorer.results.diagnoses.regressions import Changes
from compile_explorer.results.findings import Problem, grouped, regions_in_words
from compile_explorer.results.result import OUTPUTS, Result
from compile_explorer.results.result_file import why_impossible
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.workloads.environment import differences

Speed = Literal["faster", "slower", "same", "unclear"]

SLOWDOWN_TO_FIND = 1.1
COMPILE_FACTOR, COMPILE_MARGIN_S = 3.0, 5.0
"""A compile is timed once, so only one that exceeds both counts as longer."""

_SHARPER = (
    "For a sharper answer, measure both again with a larger sampling_s (--sampling-s), on one quiet machine."
)


@dataclass(frozen=True, kw_only=True, repr=False)
class Difference(Shown):
    """Two results side by side. It is true unless it has `regressed`."""

    old: Result
    new: Result

    @property
    def fastest_steps(self) -> speed_change.Change:
        return speed_change.in_fastest_steps(self.old, self.new)

    @property
    def typical_steps(self) -> speed_change.Change:
        return speed_change.in_typical_steps(self.old, self.new)

    @property
    def speed(self) -> Speed:
        """`"same"` rules out a slowdown of 10% in every step, and `"unclear"` does not."""
        changes = self.fastest_steps, self.typical_steps
        if self._why_untimed():
            return "unclear"
        if any(change.high < 1 for change in changes):
            return "slower"
        if any(change.low > 1 for change in changes):
            return "faster"
        return "same" if any(change.low > 1 / SLOWDOWN_TO_FIND for change in changes) else "unclear"

    @property
    def regressed(self) -> bool:
        return bool(self._regressions())

    @property
    def regressions(self) -> list[str]:
        """One line for each."""
        return list(map(str, self._regressions()))

    @property
    def environment(self) -> dict[str, tuple[Any, Any]]:
        """What differs, each with its old and its new value."""
        return differences(self.old.environment, self.new.environment)

    def require(self) -> None:
        """Raise `CheckFailed`, with the printed form and every regression, if it has `regressed`."""
        __tracebackhide__ = True
        if self.regressed:
            raise CheckFailed(as_text([*self.document(), "Regressions:", *self.regressions]))

    def __bool__(self) -> bool:
        return not self.regressed

    def document(self) -> Document:
        return [Section(f"Difference for {self.new.workload}", [Facts(list(self._rows()))])]

    @property
    def _both(self) -> tuple[Result, Result]:
        return self.old, self.new

    def _regressions(self) -> list[Problem]:
        # Another plan that is clearly faster may compile less, and take longer over it.
        is_a_trade = self.old.plan != self.new.plan and self.speed == "faster"
        costs = [] if is_a_trade else [*self._longer_compile(), *_worse_regions(*self._both)]
        return [*self._worse_outputs(), *self._lower_speedup(), *costs]

    def _worse_outputs(self) -> Iterator[Problem]:
        old, new = (result.matches_eager for result in self._both)
        if new is False and old is not False:
            yield Problem(None, "outputs", "They differ from eager. ce.blame finds the region.")
        elif new is None and old:
            yield Problem(
                None, "outputs", "They matched eager, and are no longer compared. See the result's notes."
            )

    def _lower_speedup(self) -> Iterator[Problem]:
        if self.speed == "slower" and self.old.matches_eager is not False:
            detail = f"The speed-up changed by {self._telling_change()}."
            yield Problem(None, "slower", f"{detail} ce.profile shows each module's time.")

    def _longer_compile(self) -> Iterator[Problem]:
        old, new = self._both
        expected_s = old.compile_s * max(1.0, new.eager_step_ms / old.eager_step_ms)
        if expected_s and new.compile_s > max(COMPILE_FACTOR * expected_s, expected_s + COMPILE_MARGIN_S):
            yield Problem(
                None, "compile time", f"It rose from {duration(old.compile_s)} to {duration(new.compile_s)}."
            )

    def _why_untimed(self) -> str:
        """Such as NVTX ranges, which slow the steps down."""
        distorted = (r for r in self._both if any(status.ran_compiled for status in _statuses(r).values()))
        return next((result.reason for result in distorted if result.verdict is None), "")

    def _verdict(self) -> str:
        if self.regressed:
            return f"regressed: {', '.join(dict.fromkeys(found.kind for found in self._regressions()))}"
        if self.new.matches_eager is False:
            return "no regression, but the outputs still differ from eager"
        return "no regression found, but the speed is unclear" if self.speed == "unclear" else "no regression"

    def _speed_in_words(self) -> str:
        if why := self._why_untimed():
            return f"unclear. {why}"
        change = self._telling_change()
        if self.speed == "unclear":
            return f"unclear: {change}, so a slowdown of 10% could hide in the noise. {_SHARPER}"
        return f"{'no real change' if self.speed == 'same' else self.speed}: {change}"

    def _telling_change(self) -> str:
        """The one that decides `speed`."""
        changes = {"the fastest": self.fastest_steps, "typical": self.typical_steps}
        name, (ratio, low, high) = min(
            changes.items(), key=lambda item: item[1].high if self.speed == "slower" else -item[1].low
        )
        return f"{ratio - 1:+.1%} ({low - 1:+.1%} to {high - 1:+.1%}) in {name} steps"

    def _rows(self) -> Iterator[Fact]:
        old, new = self._both
        yield "verdict", self._verdict()
        yield "speed-up", f"{old.speedup:.2f}× → {new.speedup:.2f}×, {self._speed_in_words()}"
        eager = f"eager: {duration_ms(old.eager_step_ms)} → {duration_ms(new.eager_step_ms)}"
        yield "step", f"{duration_ms(old.step_ms)} → {duration_ms(new.step_ms)} ({eager})"
        yield "compile", f"{duration(old.compile_s)} → {duration(new.compile_s)}"
        if old.peak_memory_bytes and new.peak_memory_bytes:
            yield "memory", _change(memory(old.peak_memory_bytes), memory(new.peak_memory_bytes))
        yield "outputs", _change(OUTPUTS[old.matches_eager], OUTPUTS[new.matches_eager])
        yield (
            "regions",
            _change(*(regions_in_words([s for _, s in sorted(_statuses(r).items())]) for r in self._both)),
        )
        if old.plan != new.plan:
            yield "plan", _change(repr(old.plan), repr(new.plan))
        yield from grouped(_changed_states(old, new), ".old and .new")
        own = [*self._worse_outputs(), *self._lower_speedup(), *self._longer_compile()]
        yield from grouped([*own, *_worse_regions(old, new)], ".regressions")
        yield from grouped(_mended_breaks(old, new), ".old")
        for name, (before, now) in self.environment.items():
            yield "environment", f"{name}: {before} → {now}"
        if any(r.model is None or r.environment.settings is None for r in self._both):
            yield "note", "An earlier release's result records no model and no settings, so these may differ."


def diff(old: Result | FilePath, new: Result | FilePath) -> Difference:
    """Set two results of one workload side by side. Each is a `Result`, or the file that its `save` wrote."""
    results = {"old": _as_result(old), "new": _as_result(new)}
    if problem := why_incomparable(results):
        raise TrialError(f"{problem} Measure both on one workload.")
    for name, result in results.items():
        if problem := why_impossible(result):
            raise TrialError(f"In the {name} result, {problem}. Measure again.")
    return Difference(**results)


def _as_result(given: object) -> Result:
    if isinstance(given, str | os.PathLike):
        return Result.load(given)
    if not isinstance(given, Result):
        raise TrialError(f"Expected what ce.measure returns, or its file, but got a {type(given).__name__}.")
    return given


def _statuses(result: Result) -> dict[str, RegionStatus]:
    return result.regions | ({LOSS: result.loss} if result.loss else {})


def _worse_regions(old: Result, new: Result) -> list[Problem]:
    modules = frozenset({*old.regions, *new.regions})
    before, now = (
        baseline_of(r.workload, _statuses(r), Layout(modules, ("",) * r.plan.is_linked)) for r in (old, new)
    )
    if old.model is None:  # An earlier release recorded no skipped functions.
        before = before.model_copy(update={"version": 1})
    return Changes(before, now, _statuses(new), modules).problems()


def _changed_states(old: Result, new: Result) -> Iterator[Problem]:
    before, now = (
        {path: s.state.replace("reused", "compiled").replace("_", " ") for path, s in _statuses(r).items()}
        for r in (old, new)
    )
    for path in before | now:
        if before.get(path) != now.get(path):
            yield Problem(path, "state", _change(before.get(path, "no region"), now.get(path, "no region")))


def _mended_breaks(old: Result, new: Result) -> Iterator[Problem]:
    present = {saved_break(found) for status in _statuses(new).values() for found in status.breaks}
    for path, status in _statuses(old).items():
        yield from (
            Problem(path, "break gone", str(b)) for b in status.breaks if saved_break(b) not in present
        )


def _change(old: str, new: str) -> str:
    return new if old == new else f"{old} → {new}"
