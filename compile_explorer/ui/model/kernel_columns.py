"""One graph as three lists of rows: its source, its nodes and its kernels. Rows that share a node belong together."""

import linecache
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from compile_explorer.runtime.kernels.listing import GraphKernels, SourceLine, tally

_LONGEST_GAP = 6


@dataclass(frozen=True)
class Line:
    text: str
    nodes: tuple[int, ...] = ()
    label: str = ""
    """A line's number, or a kernel's kind."""
    is_heading: bool = False
    place: SourceLine | None = None
    code: str = ""
    detail: str = ""


def source_lines(graph: GraphKernels) -> Iterator[Line]:
    """Each `forward`, and each function with an operation of its own. That leaves out decorators."""
    functions: dict[tuple[str, str], dict[SourceLine, list[int]]] = defaultdict(lambda: defaultdict(list))
    for position, node in enumerate(graph.nodes):
        for line in node.stack:
            if line.function == "forward" or line == node.stack[-1] or not _passes_all_on(line):
                functions[line.file, line.function][line].append(position)
    shown: dict[SourceLine, dict[SourceLine, list[int]]] = defaultdict(dict)
    for lines in functions.values():
        for line, nodes in lines.items():
            shown[_start(line)][line] = nodes
    for start, lines in sorted(shown.items(), key=lambda item: min(map(min, item[1].values()))):
        yield Line(start.function, is_heading=True, place=start)
        yield from _function(start, {line.line: (line, nodes) for line, nodes in lines.items()})


def node_lines(graph: GraphKernels) -> Iterator[Line]:
    return (Line(node.text, (at,) if node.stack else ()) for at, node in enumerate(graph.nodes))


def kernel_lines(graph: GraphKernels) -> Iterator[Line]:
    for direction, alike in groupby(graph.kernels, key=lambda kernel: kernel.direction):
        kernels = list(alike)
        yield Line(f"{direction.capitalize()}: {tally(kernels)}", is_heading=True)
        for kernel in kernels:
            operations = ", ".join(name.removeprefix("aten.") for name in kernel.operations)
            yield Line(kernel.name, kernel.nodes, kernel.kind, code=kernel.code, detail=operations)


def _passes_all_on(line: SourceLine) -> bool:
    return bool(re.search(r"\*args, \*\*kwargs\)$", line.text))


def _start(line: SourceLine) -> SourceLine:
    """Its function's `def`; or the line itself, if the file is gone or has changed since it was traced."""
    text = linecache.getlines(line.file)[: line.line]
    if len(text) == line.line and text[-1].strip() == line.text.strip():
        name = line.function.removeprefix("torch_dynamo_resume_in_").partition("_at_")[0]
        for number in range(line.line, 0, -1):
            if text[number - 1].lstrip().startswith(f"def {name}("):
                return SourceLine(line.file, number, name, text[number - 1])
    return line


def _function(start: SourceLine, used: dict[int, tuple[SourceLine, list[int]]]) -> Iterator[Line]:
    indent, previous = start.text[: -len(start.text.lstrip())], start.line - 1

    def row(number: int) -> Line:
        line, nodes = used.get(number, (None, []))
        text = line.text if line is start else linecache.getline(start.file, number)
        return Line(text.removeprefix(indent).rstrip(), tuple(dict.fromkeys(nodes)), str(number))

    for number in sorted({start.line, *used}):
        between = range(previous + 1, number)
        yield from [Line("⋯")] if len(between) > _LONGEST_GAP else map(row, between)
        yield row(previous := number)
