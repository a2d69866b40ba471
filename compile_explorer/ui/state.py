"""Everything that an explorer shows, as frozen data. No widget is needed to hold or change it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from compile_explorer.plans.plan import Plan
from compile_explorer.plans.regions import Region
from compile_explorer.plans.settings import Settings
from compile_explorer.structure.tree import Node
from compile_explorer.trials.result import Result
from compile_explorer.ui.activity import Activity

TABS = ("results", "module", "history", "export")


@dataclass(frozen=True)
class Selection:
    text: str = ""
    nodes: frozenset[Node] = frozenset()
    error: str = ""


@dataclass(frozen=True, eq=False)
class State:
    plan: Plan = field(default_factory=Plan)
    regions: Mapping[str, Region] = field(default_factory=dict)
    undoable: tuple[Plan, ...] = ()
    redoable: tuple[Plan, ...] = ()
    usual_settings: Settings = field(default_factory=Settings)
    """What a switch or a preset compiles with: the commonest settings of the last plan that had any."""

    selection: Selection = Selection()
    search: str = ""
    expanded: frozenset[int] = frozenset()
    inspected: int | None = None
    tab: str = "results"

    activity: Activity | None = None
    results: tuple[Result, ...] = ()
    compared: tuple[int, ...] = ()
    step_share_ms: Mapping[Node, tuple[float, float | None]] = field(default_factory=dict)
    """From the last profile: each module's time in a step, eager and under the plan."""

    error: Exception | None = None
    notices: tuple[str, ...] = ()
    """What the last action has to say."""

    @property
    def busy(self) -> bool:
        return self.activity is not None and self.activity.running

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
        activity = self.activity
        return {node: activity.state(path) for node, path in self.what_ran().items()} if activity else {}
