"""What happens during one call of a region, collected from wherever it happens."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import TYPE_CHECKING, Any

from compile_explorer.runtime.status import GraphBreak, Recompile

if TYPE_CHECKING:
    from compile_explorer.runtime.graph import Graph


@dataclass
class Failure:
    reason: str
    error: BaseException | None = None


@dataclass
class History:
    """All that one region has compiled. Graphs and entries are shared, so they write here."""

    identity: Callable[[], Any]
    """A weak reference to the module or function, by which a graph remembers who built it."""
    forward_code: tuple[CodeType, ...]
    """The code of `forward` and of its decorators, outermost first."""
    argument_names: tuple[str, ...]
    recompile_limit: int
    is_root: bool
    is_checkpointed: Callable[[], bool]
    on_compile: Callable[[], None]
    compiling_calls: int = 0
    compile_s: float = 0.0
    is_split: bool = False
    """Set for a stock layer that breaks its graph; see `Entry`."""
    breaks: dict[GraphBreak, None] = field(default_factory=dict)
    recompiles: list[Recompile] = field(default_factory=list)


class Call:
    # Class attributes, since a call that compiles nothing should set as little as it can.
    has_compiled = False
    failure: Failure | None = None
    failure_is_certain = False
    """Whether it counts even if the call raises, when eager has had no say."""
    guard: Recompile | None = None
    why_eager = ""

    def __init__(self, history: History) -> None:
        self.history = history
        self.graphs: list[Graph] = []

    def start_compiling(self) -> None:
        if not self.has_compiled:
            self.has_compiled = True
            self.history.on_compile()


class _Current(threading.local):
    call: Call


current = _Current()
"""`current.call` is the innermost call of a region in this thread."""
