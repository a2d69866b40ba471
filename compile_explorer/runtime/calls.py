"""What happens during one call of a region, collected from wherever it happens."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch

from compile_explorer.plans.settings import Settings
from compile_explorer.runtime.cuda_graphs import Usage
from compile_explorer.runtime.graph import Graph
from compile_explorer.runtime.observers import Observers
from compile_explorer.runtime.status import GraphBreak, Recompile


@dataclass
class Failure:
    reason: str
    error: BaseException | None = None


@dataclass
class History:
    """One region, and all that it has compiled. Graphs and entries are shared, so they read and write here."""

    path: str
    settings: Settings
    observers: Observers
    device: torch.device
    """Where it was when the plan was applied."""
    identity: Callable[[], Any]
    """A weak reference to the module or function, by which a graph remembers who built it."""
    is_root: bool
    on_compile: Callable[["CallRecord"], None]
    forward_code: tuple[CodeType, ...] = ()
    """The code of `forward` and of its decorators, outermost first."""
    argument_names: tuple[str, ...] = ()
    graphs: dict[Graph, None] = field(default_factory=dict)
    """Those that it has run."""
    calls: int = 0
    spent: int = 0
    """Toward `recompile_limit`: the calls that compiled, or ran a graph that it had not run before."""
    limit_reason: str = ""
    """Set once a call has run eager because the limit was reached."""
    compile_s: float = 0.0
    is_split: bool = False
    """Set for a stock layer that breaks its graph; see `Entry`."""
    breaks: dict[GraphBreak, GraphBreak] = field(default_factory=dict)
    recompiles: list[Recompile] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)
    cuda_graphs: Usage | None = None

    @property
    def name(self) -> str:
        return repr(self.path) if self.path else "The model"


class CallRecord:
    # Class attributes, since a call that compiles nothing should set as little as it can.
    has_compiled = False
    spent_before = 0
    built: tuple[Any, ...] = ()
    """The versions that it compiled and kept."""
    failure: Failure | None = None
    failure_is_certain = False
    """Whether it counts even if the call raises, when eager has had no say."""
    refusal = ""
    """Why a frame was not compiled at the recompile limit."""
    why_eager = ""
    forward: "CallRecord | None" = None
    """In a checkpoint's recomputation, the call that it has to repeat graph for graph."""
    arguments: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]] | None = None
    """While it runs under `dynamic={...}`: the `forward`, and what it was called with."""
    lookups = 1
    skipped_marks = False
    """Whether a graph stood in for code that marks static addresses."""
    watcher_error: Exception | None = None

    def __init__(self, region: History) -> None:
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

    def links(self, runner: object) -> bool:
        """Asked as Dynamo traces another region's `forward` in this call: whether that is a linked block."""
        return False

    def start_compiling(self) -> None:
        if not self.has_compiled:
            self.has_compiled, self.spent_before = True, self.region.spent
            self.region.on_compile(self)
