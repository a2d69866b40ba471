"""What is known of one compiled graph. Status rests on these: each call lists the graphs that ran in it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from compile_explorer.runtime.status import GraphBreak
from compile_explorer.runtime.thunder import ThunderGraph

_numbers = itertools.count(1)


@dataclass(eq=False)
class Graph:
    builder: Callable[[], Any]
    """A weak reference to the module or function whose call built it."""
    backend: str
    device: torch.device
    fx_code: str
    generated_code: list[str] = field(default_factory=list)
    thunder: ThunderGraph | None = None
    is_whole: bool = False
    """Whether it covers a region's `forward` from start to end."""
    breaks: tuple[GraphBreak, ...] = ()
    """Those of its frame, which every region that runs it meets."""
    notes: tuple[str, ...] = ()
    """Which optimisation stepped aside while it was built, and why."""
    build: Any = None
    """What Inductor built it into, as `cache_artifacts.Build`. None for another backend."""
    is_from_file: bool = False
    file_note: str = ""
    """Why a file that was given did not serve."""
    number: int = field(default_factory=lambda: next(_numbers))

    def saves_like(self, other: "Graph | None") -> bool:
        """Whether its backward takes the same tensors, in the same order."""
        return other is not None and self.fx_code == other.fx_code

    def artifacts(self) -> dict[str, str]:
        texts = {
            "FX graph": self.fx_code,
            "Inductor code": "\n\n".join(dict.fromkeys(self.generated_code)),
            "Thunder trace": self.thunder.trace_text() if self.thunder else "",
        }
        return {title: text for title, text in texts.items() if text}


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA and XPU raise an error of its own kind.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError)
        and any(phrase in str(error) for phrase in ("DefaultCPUAllocator", "out of memory"))
    )
