"""One job as the explorer knows it: everything that its events have said so far."""

import time
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import inf
from statistics import median
from typing import Literal

from compile_explorer.plans.plan import Plan
from compile_explorer.plans.regions import Region, resolve
from compile_explorer.results.diagnoses.blame_report import Blame
from compile_explorer.results.diagnoses.check_report import Check
from compile_explorer.results.events import (
    CardMemory,
    Compiled,
    Event,
    Notice,
    PlanChange,
    Progress,
    RegionUpdate,
    Sample,
)
from compile_explorer.results.module_times import Profile
from compile_explorer.results.result import Result
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.sessions.pool import Advance
from compile_explorer.structure.tree import ModuleTree

Kind = Literal["trial", "live", "tune", "profile", "check", "blame", "monitor"]
KEPT_SAMPLES = 3000


@dataclass(frozen=True, eq=False)
class Activity:
    kind: Kind
    plan: Plan
    """The plan that is really running, which in live mode trails the one being edited."""
    regions: Mapping[str, Region]
    started: float = field(default_factory=time.monotonic)
    running: bool = True
    stopping: bool = False
    stage: str = "Getting the worker ready"
    notices: tuple[str, ...] = ()
    statuses: Mapping[str, RegionStatus] = field(default_factory=dict)
    compiling: tuple[str, float] | None = None
    """The region that is compiling, and since when."""
    samples: tuple[Sample, ...] = ()
    changes: tuple[PlanChange, ...] = ()
    earlier_steps_ms: tuple[float | None, ...] = ()
    """The median step under each earlier plan of a live job, whose samples may have been dropped."""
    log: tuple[str, ...] = ()
    """A line for each trial that tuning has finished."""
    expected_trials: int = 0
    result: Result | None = None
    profile: Profile | None = None
    diagnosis: Check | Blame | None = None
    compiled: Compiled | None = None
    conclusion: str = ""
    """Why tuning chose its plan."""
    error: Exception | None = None
    card_memory: CardMemory | None = None

    @property
    def has_plots(self) -> bool:
        has_figures = self.running or self.result or self.samples or self.statuses
        return self.kind in ("trial", "live") and bool(has_figures)

    @property
    def is_stepping(self) -> bool:
        return bool(self.samples) and not self.compiling

    @property
    def current_samples(self) -> tuple[Sample, ...]:
        """Those taken under `plan`."""
        first = self.changes[-1].index if self.changes else 0
        return self.samples[bisect_left(self.samples, first, key=lambda sample: sample.index) :]

    @property
    def steps_ms(self) -> tuple[float | None, ...]:
        """The median step under each plan of a live job."""
        if not self.changes:
            return ()
        times = [sample.plan_ms for sample in self.current_samples]
        return (*self.earlier_steps_ms, median(times) if times else None)

    @property
    def quickest_pair_s(self) -> float:
        """The shortest time for an eager step plus a step under the plan, among the latest samples."""
        return min((sample.eager_ms + sample.plan_ms for sample in self.samples[-10:]), default=inf) / 1000

    def status(self, path: str) -> RegionStatus:
        return self.statuses.get(path) or RegionStatus(path)

    def state(self, path: str) -> str:
        """A region's state, or one that only a job has: "compiling", "never_called" or "stopped"."""
        if self.compiling and self.compiling[0] == path:
            return "compiling"
        status = self.status(path)
        if status.state != "pending" or status.reason:
            return status.state
        has_stopped_early = isinstance(self.diagnosis, Check) and self.diagnosis.needs_values
        is_diagnosed = self.diagnosis is not None and not has_stopped_early
        if self.samples or self.result or self.profile or is_diagnosed:
            return "never_called"
        return "pending" if self.running or self.kind == "monitor" else "stopped"

    def compile_s(self, path: str) -> float:
        """What a region has spent on compiling, the compile under way included."""
        running = time.monotonic() - self.compiling[1] if self.compiling and self.compiling[0] == path else 0
        return self.status(path).compile_s + running

    def after(self, event: Event, tree: ModuleTree) -> "Activity":
        match event:
            case Progress(stage):
                return replace(self, stage=stage)
            case Compiled():
                return replace(self, compiled=event)
            case CardMemory():
                return replace(self, card_memory=event)
            case Advance(total=total, text=text):
                return replace(self, log=(*self.log, text), expected_trials=total)
            case Notice(text) if text not in self.notices:
                return replace(self, notices=(*self.notices, text))
            case RegionUpdate(status, compiling):
                since = (status.path, time.monotonic()) if compiling else None
                return replace(self, statuses={**self.statuses, status.path: status}, compiling=since)
            case Sample(recompiled=False):
                return replace(self, samples=(*self.samples[1 - KEPT_SAMPLES :], event), compiling=None)
            case PlanChange(plan=plan, regions=statuses):
                changes = (*self.changes, event)
                regions = resolve(tree, plan)
                return replace(
                    self,
                    plan=plan,
                    regions=regions,
                    statuses=statuses,
                    changes=changes,
                    earlier_steps_ms=self.steps_ms,
                    compiling=None,
                )
        return self

    def ended(self, stage: str) -> "Activity":
        return replace(self, running=False, stage=stage, compiling=None)

    @classmethod
    def of_result(cls, result: Result, tree: ModuleTree) -> "Activity":
        return cls(
            "trial",
            result.plan,
            resolve(tree, result.plan),
            running=False,
            stage="",
            notices=result.notes,
            statuses=result.regions,
            samples=tuple(sample for sample in result.samples if not sample.recompiled),
            result=result,
        )
