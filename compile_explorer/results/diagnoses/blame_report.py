"""Which regions compute something else than eager does from the same inputs."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from compile_explorer.files import FilePath
from compile_explorer.plans.plan import Plan
from compile_explorer.present.document import Document, Fact, Facts, Section
from compile_explorer.present.shown import Shown
from compile_explorer.present.wording import count, some
from compile_explorer.runtime.reproducer import Reproducer
from compile_explorer.runtime.status import RegionStatus

Cause = Literal["backend", "tracing", "unknown"]
_SHOWN = 8


@dataclass(frozen=True, kw_only=True)
class Fault:
    """The first call in which a module was wrong."""

    where: Literal["forward", "backward"]
    tensor: str
    """The first that is wrong, such as "output" or "gradient of mlp.up_proj.weight"."""
    error: float
    """The norm of its difference from eager's, over the norm of eager's. Infinite for a NaN or an error."""
    call: int
    """Of this module, counted from 0 over the workload's batches."""
    inputs: str
    detail: str
    """Why rounding does not explain it, or what was raised."""
    submodule: str = ""
    """The path of the smallest module that is wrong when compiled alone. It may be the region itself."""
    also_in: tuple[str, ...] = ()
    """Other modules in the region that are wrong when compiled alone, and that were not looked into."""
    cause: Cause = "unknown"
    evidence: str = ""
    """What `cause` rests on."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Blame(Shown):
    workload: str
    faults: dict[str, Fault]
    """For each culprit."""
    errors: dict[str, float]
    """For each region that was compared: the largest relative difference of its own making."""
    not_compared: dict[str, str] = field(default_factory=dict)
    """The other regions, each with the reason."""
    regions: dict[str, RegionStatus]
    matches_eager: bool | None
    """Of the whole step, under the plan that was examined."""
    plan: Plan
    """That plan, with the culprits eager. Of a whole model, only the wrong parts are."""
    plan_matches_eager: bool | None
    """Of the whole step, under `plan`."""
    notes: tuple[str, ...] = ()
    _reproducer: Reproducer = field(default=Reproducer(why_not="none was made"), compare=False)

    @property
    def culprits(self) -> list[str]:
        """The paths of the regions whose own outputs or gradients are wrong."""
        return list(self.faults)

    @property
    def ok(self) -> bool:
        """Some region was compared, none is wrong, and the whole step matches eager."""
        return bool(self.errors and not self.faults and self.matches_eager)

    @property
    def why_no_reproducer(self) -> str:
        """Empty if `save_reproducer` has one to write."""
        return self._reproducer.why_not

    def save_reproducer(self, folder: FilePath, *, overwrite: bool = False) -> Path:
        """Write `repro.py` and its inputs, for the smallest wrong module of a culprit. Gives the script's path."""
        return self._reproducer.save(folder, overwrite=overwrite)

    def document(self) -> Document:
        return [Section(f"Blame for {self.workload}", [Facts(rows_of(self))])]


def error_in_words(error: float) -> str:
    return "infinite" if math.isinf(error) else f"{error:.1e}" if error else "0"


def verdict_of(blame: Blame) -> str:
    compared = count(len(blame.errors), "region")
    if blame.faults:
        return f"{len(blame.faults):,} of {compared} wrong"
    if not blame.errors:
        return "none. No region could be compared."
    whole = {True: "", False: ", yet the whole step differs", None: ", but the whole step was not compared"}
    return f"no culprit among {compared}{whole[blame.matches_eager]}"


def rows_of(blame: Blame) -> list[Fact]:
    whole = {True: "matches eager", False: "DIFFERS FROM EAGER", None: "not compared"}
    rows = [("verdict", verdict_of(blame)), ("whole step", whole[blame.matches_eager])]
    for path, fault in list(blame.faults.items())[:_SHOWN]:
        rows += fault_rows(path, fault)
    if len(blame.faults) > _SHOWN:
        rows.append(("culprit", f"and {len(blame.faults) - _SHOWN:,} more; see .faults"))
    if sound := {path: error for path, error in blame.errors.items() if path not in blame.faults}:
        worst = max(sound, key=sound.__getitem__)
        largest = f"the largest error is {error_in_words(sound[worst])}, in {worst or '@root'}"
        largest = largest if sound[worst] else "equal to eager in every digit"
        rows.append(("sound", f"{count(len(sound), 'region')}; {largest}"))
    if why := next(iter(blame.not_compared.values()), ""):
        rows.append(("not compared", f"{some(blame.not_compared)}: {why}"))
    if blame.faults or blame.plan_matches_eager != blame.matches_eager:
        rows += [("proposal", repr(blame.plan)), ("with that", whole[blame.plan_matches_eager])]
    return [*rows, *(("note", note) for note in blame.notes)]


def fault_rows(path: str, fault: Fault) -> list[Fact]:
    inside = fault.submodule if fault.submodule != path else "no part of it is wrong when compiled alone"
    also = f" (also {', '.join(fault.also_in[:3])}{'…' * (len(fault.also_in) > 3)})" if fault.also_in else ""
    return [
        ("culprit", f"{path or '@root'}, in the {fault.where} of call {fault.call} ({fault.inputs})"),
        ("  what", f"{fault.tensor}: {fault.detail}"),
        ("  smallest", inside + also),
        ("  cause", f"{fault.cause}. {fault.evidence}"),
    ]
