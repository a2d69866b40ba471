"""Module paths as loops: `layers.0.mlp` to `layers.79.mlp` become one f-string over `range(80)`."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

from compile_explorer.plans.literals import literal

_NUMBER = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")
_Numbers = tuple[int, ...]


@dataclass(frozen=True)
class PathLoop:
    path: str
    """A string literal, or an f-string over the loops' variables."""
    loops: tuple[str, ...]
    """Such as `for i in range(12)`, outermost first."""


def path_loops(paths: Iterable[str]) -> list[PathLoop]:
    rows: dict[tuple[str, ...], list[_Numbers]] = defaultdict(list)
    for path in paths:
        parts = _NUMBER.split(path)
        rows[tuple(parts[::2])].append(tuple(map(int, parts[1::2])))
    return [_loop(texts, axes) for texts, numbers in rows.items() for axes in _products(numbers)]


def _products(rows: list[_Numbers]) -> list[tuple[_Numbers, ...]]:
    """Lists of axes whose Cartesian products are exactly these rows."""
    if not rows[0]:
        return [()]
    tails: dict[int, list[_Numbers]] = defaultdict(list)
    for row in sorted(rows):
        tails[row[0]].append(row[1:])
    heads: dict[tuple[_Numbers, ...], list[int]] = defaultdict(list)
    for head, tail in tails.items():
        for axes in _products(tail):
            heads[axes].append(head)
    return [(tuple(head), *axes) for axes, head in heads.items()]


def _loop(texts: tuple[str, ...], axes: tuple[_Numbers, ...]) -> PathLoop:
    varies = any(len(axis) > 1 for axis in axes)
    if varies:
        texts = tuple(text.replace("{", "{{").replace("}", "}}") for text in texts)
    path, loops = texts[0], list[str]()
    for axis, text in zip(axes, texts[1:], strict=True):
        if len(axis) == 1:
            path += f"{axis[0]}{text}"
        else:
            variable = "ijk"[len(loops)] if len(loops) < 3 else f"i{len(loops)}"
            path += f"{{{variable}}}{text}"
            loops.append(f"for {variable} in {_iterable(axis)}")
    return PathLoop("f" * varies + literal(path), tuple(loops))


def _iterable(numbers: _Numbers) -> str:
    step = numbers[1] - numbers[0]
    evenly_spaced = range(numbers[0], numbers[-1] + 1, step)
    if (
        len(evenly_spaced) == len(numbers)
        and tuple(evenly_spaced) == numbers
        and (step == 1 or len(numbers) > 3)
    ):
        return _range(numbers[0], numbers[-1], step)
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    items = [f"*{_range(run[0], run[-1])}" if len(run) > 3 else ", ".join(map(str, run)) for run in runs]
    return f"({', '.join(items)})"


def _range(first: int, last: int, step: int = 1) -> str:
    if step > 1:
        return f"range({first}, {last + 1}, {step})"
    return f"range({first}, {last + 1})" if first else f"range({last + 1})"
