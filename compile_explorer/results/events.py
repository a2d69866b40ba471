"""What a job reports while it runs. A new kind of job may add subclasses of `Event`."""

from dataclasses import dataclass

from compile_explorer.plans.plan import Plan
from compile_explorer.runtime.status import RegionStatus

LIVE = "Live"
"""The stage of a live job that is stepping."""


@dataclass(frozen=True)
class Event:
    pass


@dataclass(frozen=True)
class Progress(Event):
    stage: str
    """What is happening now, as in "Compiling"."""
    is_waiting: bool = False
    """For another trial to leave the device."""


@dataclass(frozen=True)
class Notice(Event):
    """Something runs differently from what was asked for."""

    text: str


@dataclass(frozen=True)
class CardMemory(Event):
    """Of the cards that the model is on, with what other processes hold."""

    cards: str
    used_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class RegionUpdate(Event):
    status: RegionStatus
    compiling: bool = False


@dataclass(frozen=True)
class Sample(Event):
    """One eager step and one step under the plan, taken back to back."""

    index: int
    eager_ms: float
    plan_ms: float
    recompiled: bool = False
    """Something compiled during it, so it counts in no figure."""


@dataclass(frozen=True)
class PlanChange(Event):
    """A live job has compiled `plan`, which holds from the sample numbered `index` on."""

    plan: Plan
    index: int
    compile_s: float
    regions: dict[str, RegionStatus]


@dataclass(frozen=True)
class Compiled(Event):
    """What a trial has compiled, as `save_compiled` would write it. The trial's own cache does not outlive it."""

    content: bytes
    caveats: tuple[str, ...] = ()


@dataclass(frozen=True)
class Finished(Event):
    """The last event of every run. `Run.wait()` now gives its result or raises its error."""
