"""What `applied.kernels` gives. It is plain data, so that a worker can send it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, Protocol, overload, runtime_checkable

from compile_explorer.present.document import Aside, Document, Note, Section, Table
from compile_explorer.present.shown import Shown
from compile_explorer.present.wording import count, some
from compile_explorer.torch_private.folders import NOT_THE_USERS, OURS

Direction = Literal["forward", "backward"]
_FRAME = re.compile(r'^ *File "(.+)", line (\d+), in (.+)(?:\n    (.*))?', re.MULTILINE)
_MOST_OPERATIONS, _LONGEST_NAME = 6, 44


@dataclass(frozen=True, order=True)
class SourceLine:
    file: str
    line: int
    function: str = ""
    text: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class GraphNode:
    """One line of the graph that Dynamo captured."""

    name: str
    """As in the graph's own code."""
    text: str
    """With its shape, and with inputs named as in the source."""
    stack_trace: str = ""
    module: str = ""
    """The path, from the region, of the innermost module that was running."""

    @property
    def stack(self) -> tuple[SourceLine, ...]:
        """The calls that led to it, outermost first. Torch's own are left out, unless there are no others."""
        return _stack(self.stack_trace)


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """One call that a compiled graph makes."""

    name: str
    generated: bool
    """Whether the backend wrote it. If not, it is a call into a library."""
    operations: tuple[str, ...]
    code: str
    """Its source. For a library, the call."""
    direction: Direction = "forward"
    language: str = ""
    """Of a generated one, such as "C++" or "Triton"."""
    nodes: tuple[int, ...] = ()
    """The positions, among its graph's `nodes`, of those that it computes. In a backward, their gradients."""
    lines: tuple[SourceLine, ...] = ()
    """The innermost line of each of those."""
    graph: int = 0
    """As in `status.graphs`."""

    @property
    def kind(self) -> str:
        return self.language or "generated" if self.generated else "library"


@runtime_checkable
class KernelSource(Protocol):
    """A backend tells its kernels by returning a compiled graph with this method."""

    def kernels(self, nodes: Sequence[GraphNode]) -> Sequence[Kernel]:
        """In the order in which they run. `lines` and `graph` are filled in afterwards."""


@dataclass(frozen=True, kw_only=True)
class GraphKernels:
    number: int
    backend: str
    serves: str
    """The shapes and the mode that it was built for."""
    nodes: tuple[GraphNode, ...]
    kernels: tuple[Kernel, ...]
    note: str = ""
    """What is not known of its kernels, and why."""

    @property
    def title(self) -> str:
        return f"Graph {self.number} ({self.backend}), for {self.serves}"

    def within(self, module: str) -> "GraphKernels":
        """With only the kernels that do some of this submodule's work."""
        inside = {at for at, node in enumerate(self.nodes) if f"{node.module}.".startswith(f"{module}.")}
        return replace(self, kernels=tuple(k for k in self.kernels if inside.intersection(k.nodes)))


@dataclass(frozen=True, repr=False)
class Kernels(Shown, Sequence[Kernel]):
    """The kernels of every graph that a region has run. Printed, it is a table."""

    path: str
    graphs: tuple[GraphKernels, ...] = ()
    note: str = ""
    """What the graphs leave out, or why there is none."""
    is_whole: bool = True
    """Whether each graph covers the region's `forward` from start to end."""

    @property
    def reason(self) -> str:
        """Why kernels or their lines are missing. Empty if none is."""
        return " ".join(dict.fromkeys(filter(None, (self.note, *(graph.note for graph in self.graphs)))))

    @cached_property
    def _all(self) -> tuple[Kernel, ...]:
        return tuple(kernel for graph in self.graphs for kernel in graph.kernels)

    def __len__(self) -> int:
        return len(self._all)

    @overload
    def __getitem__(self, index: int) -> Kernel: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Kernel]: ...
    def __getitem__(self, index: Any) -> Any:
        return self._all[index]

    def document(self) -> Document:
        return [Section(f"Kernels of {self.path or '@root'}", self.blocks())]

    def blocks(self) -> Document:
        parts: Document = [Note(self.note)] if self.note else []
        for graph in self.graphs:
            parts += [graph.title, *[Note(graph.note)] * bool(graph.note)]
            for direction in ("forward", "backward"):
                if kernels := [kernel for kernel in graph.kernels if kernel.direction == direction]:
                    titles = (direction.capitalize(), "Kind", "Operations", "Source")
                    parts += [Table(titles, list(map(_row, kernels))), Aside(tally(kernels))]
        return parts


def tally(kernels: Sequence[Kernel]) -> str:
    generated = sum(kernel.generated for kernel in kernels)
    return f"{count(generated, 'generated kernel')} and {count(len(kernels) - generated, 'library call')}"


def _row(kernel: Kernel) -> list[str]:
    operations = some((name.removeprefix("aten.") for name in kernel.operations), _MOST_OPERATIONS)
    name = kernel.name  # Its number is at the end.
    name = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 13]}…{name[-12:]}"
    return [name, kernel.kind, operations, "; ".join(_places(kernel.lines))]


def _places(lines: Sequence[SourceLine]) -> Iterator[str]:
    """Such as "model.py:3-5, 9"."""
    for file, alike in groupby(sorted(lines), key=lambda line: line.file):
        numbers = enumerate(dict.fromkeys(line.line for line in alike))
        runs = [[number for _, number in run] for _, run in groupby(numbers, lambda pair: pair[1] - pair[0])]
        yield f"{Path(file).name}:" + ", ".join(f"{run[0]}" + f"-{run[-1]}" * (len(run) > 1) for run in runs)


@lru_cache(maxsize=4096)
def _stack(stack_trace: str) -> tuple[SourceLine, ...]:
    frames = [SourceLine(file, int(line), *rest) for file, line, *rest in _FRAME.findall(stack_trace)]
    users = tuple(frame for frame in frames if not frame.file.startswith(NOT_THE_USERS))
    return users or tuple(frame for frame in frames if not frame.file.startswith(OURS))
