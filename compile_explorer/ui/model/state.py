"""Everything that an explorer or a monitor shows.

It holds no widget, so both also work in a terminal and in tests. It is frozen, so no drawing sees half a change.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from compile_explorer.plans.plan import Plan
from compile_explorer.plans.regions import Region
from compile_explorer.plans.settings import Settings
from compile_explorer.results.diagnoses.blame_report import Blame
from compile_explorer.results.diagnoses.check_report import Check
from compile_explorer.results.events import Compiled
from compile_explorer.results.module_times import Profile
from compile_explorer.results.result import Result
from compile_explorer.structure.tree import Node
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.model.marks import Switch

TABS = ("results", "module", "shapes", "history", "export", "import")


@dataclass(frozen=True)
class Offer:
    """Something that is done only if the user says yes."""

    text: str
    yes: str
    act: Callable[[], object]
    no: str = "Dismiss"


@dataclass(frozen=True)
class Selection:
    text: str = ""
    nodes: frozenset[Node] = frozenset()
    error: str = ""
    typed: bool = False
    """Whether `text` came from the selector box, where the user may have typed more since."""


@dataclass(frozen=True)
class Refusal:
    """Text in a field of a row's form that the plan did not take."""

    row: int
    field: str
    text: str
    why: str


@dataclass(frozen=True, eq=False)
class State:
    plan: Plan = field(default_factory=Plan)
    regions: Mapping[str, Region] = field(default_factory=dict)
    switches: Sequence[Switch] = ()
    """The switch of each row of the tree, as it follows from `regions`."""
    undoable: tuple[Plan, ...] = ()
    redoable: tuple[Plan, ...] = ()
    switched_off: Mapping[Node, Settings] = field(default_factory=dict)
    """The settings that modules had when they were switched off, and come back with."""
    refusals: tuple[Refusal, ...] = ()

    selection: Selection = Selection()
    search: str = ""
    expanded: frozenset[int] = frozenset()
    inspected: int | None = None
    tab: str = "results"
    tab_openings: int = 0
    """How often a tab was asked for. Each time, a narrow page scrolls to it."""

    activity: Activity | None = None
    results: tuple[Result, ...] = ()
    unticked: frozenset[int] = frozenset()
    """The results that are left out of the break-even plot and the report."""
    rtol: float | None = None
    """The tolerance with which the last trial compared outputs."""
    job_steps: int | None = None
    """The `steps` of the last `tune`: how many steps the user means to run."""
    profile: Profile | None = None
    check: Check | None = None
    """The last profile, and the last check."""
    compiled: tuple[Plan, Compiled] | None = None
    """The latest code that a trial has sent, with its plan. That of other plans is compiled again to be saved."""
    nsys: tuple[Plan | None, str] = (None, "")
    """The last nsys line, and the plan that it runs."""
    why_not_runnable: str = ""
    """Set for an explorer's model that can only be checked."""

    error: Exception | None = None
    notices: tuple[str, ...] = ()
    offer: Offer | None = None
    """These three are what the last action has to say. The next one clears them."""

    @property
    def busy(self) -> bool:
        return self.activity is not None and self.activity.running

    @property
    def blame(self) -> Blame | None:
        """What the last job found, if it was a blame."""
        found = self.activity and self.activity.diagnosis
        return found if isinstance(found, Blame) else None

    @property
    def shown_result(self) -> Result | None:
        """That of the Results tab, which History may have brought back; or else the latest, of this plan if any is."""
        if self.activity and self.activity.result:
            return self.activity.result
        of_this_plan = [result for result in self.results if result.plan == self.plan]
        return next(reversed(of_this_plan or self.results), None)

    @property
    def shown_refusals(self) -> list[Refusal]:
        return [refusal for refusal in self.refusals if refusal.row == self.inspected]

    @property
    def is_live(self) -> bool:
        return self.activity is not None and self.activity.running and self.activity.kind == "live"

    @property
    def awaits_sample(self) -> bool:
        """In live mode: the plan has changed, nothing is compiling, and its first timing has not come yet."""
        activity = self.activity
        if activity is None or not self.is_live or not activity.is_stepping:
            return False
        return activity.plan != self.plan or not activity.current_samples

    def what_ran(self) -> dict[Node, str]:
        """The regions of this plan that the last job ran with the same settings, with their paths."""
        if self.activity is None:
            return {}
        ran = self.activity.regions
        return {
            region.node: path
            for path, region in self.regions.items()
            if path in ran and ran[path].settings == region.settings
            if self.activity.running or path in self.activity.statuses
        }

    def region_states(self) -> dict[Node, str]:
        if (activity := self.activity) is None:
            return {}
        states = {node: activity.state(path) for node, path in self.what_ran().items()}
        # In live mode a region compiles before its plan counts as running.
        if self.is_live and activity.compiling and (region := self.regions.get(activity.compiling[0])):
            states[region.node] = "compiling"
        return states
