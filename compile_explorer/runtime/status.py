"""What a region did. Every field records something that happened, never something that was asked for."""

from dataclasses import dataclass, field, replace
from typing import Literal

from compile_explorer.plans.file_format import PlanField

State = Literal["pending", "compiled", "reused", "partial", "no_graph", "fell_back"]
Cause = Literal[
    "recompile_limit",
    "graph_break",
    "tracing_error",
    "compile_error",
    "graph_error",
    "own_fault",
    "no_operations",
    "enclosing_compile",
]
BreakKind = Literal[
    "branch", "scalar", "shape", "logging", "numpy", "hook", "quantised", "operator", "disabled", "other"
]


@dataclass(frozen=True)
class Remedy:
    text: str
    plan: PlanField | None = None
    """The plan with `settings` switched on. It is there only once a trace has shown that the break goes."""
    settings: tuple[str, ...] = ()
    """Of Dynamo's. Without a `plan`, they are those that its hints name, and have not been tried."""
    hints: tuple[str, ...] = ()
    """Dynamo's own."""


ANY_BREAK = Remedy("Move this line out of forward, or compile the module's children instead.")


@dataclass(frozen=True)
class GraphBreak:
    file: str
    line: int
    cause: str
    source: str = ""
    """The text of that line, where Python can find it."""
    function: str = field(default="", compare=False)
    """The function of that line, as in `Block.forward`."""
    skipped: tuple[str, ...] = field(default=(), compare=False)
    """The functions that it leaves eager, since Dynamo cannot resume in them, as in a loop."""
    kind: BreakKind = field(default="other", compare=False)
    remedy: Remedy = field(default=ANY_BREAK, compare=False)

    @property
    def place(self) -> tuple[str, int]:
        return self.file, self.line

    def merged(self, again: "GraphBreak") -> "GraphBreak":
        """Each enclosing frame reports the same line again, with a vaguer cause, and each may be skipped for it."""
        return replace(self, skipped=tuple(dict.fromkeys(self.skipped + again.skipped)))

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.cause}"


@dataclass(frozen=True)
class Recompile:
    cause: str
    """Why no earlier graph fitted, in plain words."""
    guard: str
    """The check that failed, as Dynamo wrote it."""


NEW_SHAPE = "torch runs a graph once for each new shape before it records it"
RECORDING = "it was being recorded"


@dataclass(frozen=True)
class CudaGraphs:
    recorded: int
    """How many were recorded in its calls, forward and backward. Each new shape adds more."""
    replays: int
    """How often a forward graph ran as a replay."""
    backward_replays: int
    why_not: str
    """Empty if its last forward and backward were replayed whole."""

    @property
    def replayed(self) -> bool:
        return self.replays > 0

    @property
    def is_refused(self) -> bool:
        """Whether `why_not` outlasts the two calls that each new shape takes. Saved results hold only its text."""
        sentences = self.why_not.removesuffix(".").split(". Its last ")
        return bool(self.why_not) and not all(each.endswith((NEW_SHAPE, RECORDING)) for each in sentences)

    def __str__(self) -> str:
        backward = f" and {self.backward_replays:,} of the backward" if self.backward_replays else ""
        replays = f"{self.replays:,} replays{backward}" if self.replayed else "never replayed"
        return f"CUDA graphs: {self.recorded:,} recorded, {replays}. {self.why_not}".strip()


@dataclass(frozen=True)
class RegionStatus:
    path: str
    state: State = "pending"
    reason: str = ""
    """Why the region is in that state, or why it recompiled; empty where there is nothing to explain."""
    backend: str = ""
    """The backend that it was given to: never `"auto"`."""
    notes: tuple[str, ...] = ()
    """Where it runs differently from its settings, and why."""
    calls: int = 0
    """Calls that returned."""
    eager_calls: int = 0
    """Those of them in which no graph ran."""
    compile_s: float = 0.0
    """Time spent tracing and compiling during its calls."""
    graphs: tuple[int, ...] = ()
    """The graphs that it ran. Regions that list the same number share that graph."""
    graphs_built: int = 0
    breaks: tuple[GraphBreak, ...] = ()
    recompiles: tuple[Recompile, ...] = ()
    splits: tuple[str, ...] = ()
    """Thunder only: each piece of its graphs, with who runs it."""
    executors: tuple[str, ...] = ()
    """Thunder only: the executors that ran."""
    cuda_graphs: CudaGraphs | None = None
    """None unless it ran on a CUDA device with settings that ask for them."""
    graphs_from_file: tuple[int, ...] = ()
    """Those of `graphs` whose code came from `ce.apply(..., compiled=)`, so that they were only traced here."""
    cause: Cause | None = None
    """The kind of `reason`, where that is one of these."""
    refused: Recompile | None = None
    """At the recompile limit: what it would have compiled again for."""
    weight_copy_bytes: int = 0
    """The size of the copy of its weights that `freeze_weights` or ONNX Runtime holds now."""
    not_linked: str = ""
    """Under a linked plan: the one of `notes` that says why calls ran block by block."""
    eager_share: float | None = field(default=None, compare=False)
    """Where breaks split it, on the CPU: the share of its time outside its graphs, in calls that did not compile."""

    @property
    def ran_compiled(self) -> bool:
        return self.state in ("compiled", "reused", "partial")
