"""What `ce.tune` found."""

from dataclasses import dataclass
from typing import Literal

from compile_explorer.plans.plan import Plan
from compile_explorer.present.document import Code, Document, Table
from compile_explorer.present.shown import Shown
from compile_explorer.present.wording import duration
from compile_explorer.results.ranking import is_sound
from compile_explorer.results.result import Result, headline

EAGER = "eager"
YOURS = "your plan"
Stopped = Literal["finished", "budget", "cancelled"]


@dataclass(frozen=True, kw_only=True, repr=False)
class Tuning(Shown):
    name: str
    """The winner: a key of `results`, or `"eager"`. Unless `confirmed`, it only names what you had."""
    reason: str
    """Why it won."""
    confirmed: bool
    """False if the search ended without evidence for any winner, eager included."""
    plan: Plan
    """The best plan for the job, which is empty if eager won. Unless `confirmed`, the one that you had."""
    steps: int
    stopped: Stopped
    """Unless it is `"finished"`, the winner is the best so far."""
    within_memory: bool
    """False if nothing that was measured, eager included, stays within `max_memory`."""
    results: dict[str, Result]
    """The trials of the whole model."""
    total_s: dict[str, float]
    """How long the job would take, compiling included, for eager and each of `results`."""
    blocks: dict[str, dict[str, Result]]
    """For each candidate, the trials of single blocks by path. They decide only what else is measured."""
    failures: dict[str, str]
    """The trials that ended in an error, with its text."""
    elapsed_s: float

    @property
    def result(self) -> Result | None:
        """The winner's trial; None for eager."""
        return self.results.get(self.name)

    def document(self) -> Document:
        rows = [
            (name, duration(total), headline(self.results[name]) if name in self.results else "")
            for name, total in sorted(self.total_s.items(), key=lambda entry: entry[1])
        ]
        rows += [
            (f"{name} on {path}", "ruled out", headline(block))
            for name, blocks in self.blocks.items()
            for path, block in blocks.items()
            if not is_sound(block)
        ]
        rows += [(name, "failed", failure.splitlines()[0]) for name, failure in self.failures.items()]
        table = [Table(("Plan", "Whole job", "Measured"), rows)] if rows else []
        return [self.reason, *table, Code(f"plan = {self.plan!r}")]
