"""A region as it sits on the model, and one call of it while that is under way."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch

from compile_explorer.plans.settings import Settings
from compile_explorer.runtime.graph import Graph
from compile_explorer.runtime.ledger import Event, Ledger, ReachedLimit
from compile_explorer.runtime.plan_context import PlanContext
from compile_explorer.runtime.status import Cause


@dataclass(frozen=True)
class Failure:
    cause: Cause
    reason: str
    error: BaseException | None = None


@dataclass
class AppliedRegion:
    """What compiling has to know of a region."""

    path: str
    settings: Settings
    context: PlanContext
    device: torch.device
    """Where it was when the plan was applied."""
    identity: Callable[[], Any]
    """A weak reference to the module or function, by which a graph remembers who built it."""
    is_root: bool
    on_compile: Callable[["RegionCall"], None]
    ledger: Ledger = field(default_factory=Ledger)
    forward_code: tuple[CodeType, ...] = ()
    """The code of `forward` and of its decorators, outermost first."""
    argument_names: tuple[str, ...] = ()
    spent: int = 0
    """The count that `recompile_limit` bounds: calls that compiled, or ran a graph new to this region."""
    is_split: bool = False
    """Whether only the callees of `forward` are compiled, as for a torch.nn layer with a graph break."""
    why_no_copy: str = ""
    """Set once a copy of its weights has proved not to keep. Its graphs are then built anew, without one."""

    @property
    def name(self) -> str:
        return repr(self.path) if self.path else "The model"


class RegionCall:
    """One call's events. Graphs and entries, which regions share, report here; the runner fills the ledger."""

    # Class attributes, since a call that compiles nothing should set as little as it can.
    events: tuple[Event, ...] = ()
    has_compiled = False
    spent_before = 0
    built: tuple[Any, ...] = ()
    """The versions that it compiled and kept."""
    failure: Failure | None = None
    captured: Any = None
    """The `CapturedCall` of the graph that failed, if one did."""
    failure_is_certain = False
    """Whether the region falls back although the call raises: the eager graph accepted the same inputs."""
    refusal: ReachedLimit | None = None
    """Set where a frame was not compiled at the recompile limit."""
    why_eager = ""
    forward: "RegionCall | None" = None
    """In a checkpoint's recomputation, the call that it has to repeat graph for graph."""
    arguments: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]] | None = None
    """While it runs under `dynamic={...}`: the `forward`, and what it was called with."""
    lookups = 1
    in_pieces_s = 0.0
    """The time that it spent in graphs that are not whole, on the CPU."""
    skipped_marks = False
    """Whether a graph replaced code that marks static addresses."""
    watcher_error: Exception | None = None

    def __init__(self, region: AppliedRegion) -> None:
        self.region = region
        self.graphs: list[Graph] = []

    @property
    def is_cut_short(self) -> bool:
        """Whether a frame ran eager that another call might compile."""
        return bool(self.failure or self.refusal or self.why_eager)

    @property
    def graph_to_repeat(self) -> Graph | None:
        ran = self.forward.graphs if self.forward else []
        return ran[len(self.graphs)] if len(self.graphs) < len(ran) else None

    def report(self, event: Event) -> None:
        self.events += (event,)

    def links(self, runner: object) -> bool:
        """Asked as Dynamo traces another region's `forward` in this call: whether that is a linked block."""
        return False

    def start_compiling(self) -> None:
        if not self.has_compiled:
            self.has_compiled, self.spent_before = True, self.region.spent
            self.region.context.compilations += 1
            self.region.on_compile(self)
