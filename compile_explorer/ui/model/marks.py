"""What each row of the tree shows: its switch, its chip (a badge with the region's state), and its totals."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, NamedTuple

from compile_explorer.plans.plan import Plan
from compile_explorer.plans.regions import Region, resolve
from compile_explorer.plans.settings import Settings
from compile_explorer.structure.tree import Node
from compile_explorer.ui.model.outline import Outline

STATE_SIGNS = {
    "compiling": "◌",
    "fell_back": "✕",
    "no_graph": "∅",
    "partial": "◐",
    "never_called": "–",
    "stopped": "■",
    "pending": "…",
    "compiled": "✓",
    "reused": "↺",
}
"""Most pressing first. Each state has a sign and a word, so that none is told by colour alone."""
_Choice = tuple[str, str]


class Switch(NamedTuple):
    position: Literal["off", "on", "inside", "mixed", "none"]
    """`inside`: compiled as part of a region above it. `none`: it has no code to compile."""
    backend: str = ""
    """Empty where it is eager, or has several."""
    settings: str = ""
    """Its other settings, where they differ from the default."""


class Chip(NamedTuple):
    state: str
    text: str
    is_tally: bool = False
    """Whether the chip only sums up the rows below. It is then hidden while they are in view."""


def backend_name(settings: Settings) -> str:
    return settings.backend_name + ("" if isinstance(settings.backend, str) else "()")


def other_settings(settings: Settings) -> list[str]:
    """Those besides the backend that differ from the default, such as "dynamic=True"."""
    return [f"{name}={value}" for name, value in settings.changed().items() if name != "backend"]


def _choice(settings: Settings) -> _Choice:
    return backend_name(settings), ", ".join(other_settings(settings))


def plan_fields(outline: Outline, plan: Plan) -> dict[str, Any]:
    """The fields of a `State` that follow from its plan."""
    regions = resolve(outline.tree, plan)
    return {"plan": plan, "regions": regions, "switches": switches(outline, regions)}


def switches(outline: Outline, regions: Mapping[str, Region]) -> list[Switch]:
    own = {region.node: _choice(region.settings) for region in regions.values()}
    off = Switch("off")

    @cache
    def choices_in(node: Node) -> frozenset[_Choice | None]:
        if node in own:
            return frozenset([own[node]])
        own_code = [None] if node.has_forward and not node.wraps else []
        return frozenset(own_code).union(*map(choices_in, node.children.values()))

    result: list[Switch] = []
    covered: dict[int, Switch] = {}
    for index, row in enumerate(outline.rows):
        if row.parent in covered:
            result.append(covered.setdefault(index, covered[row.parent]))
            continue
        if not own and row.nodes[0].has_forward and not row.nodes[0].wraps:  # The usual start, made quick.
            result.append(off)
            continue
        if not row.is_group and row.nodes[0] in own:
            covered[index] = Switch("inside", own[row.nodes[0]][0])
        found = frozenset().union(*map(choices_in, row.nodes))
        if choices := [choice for choice in found if choice]:
            backends, others = map(set, zip(*choices, strict=True))
            result.append(
                Switch(
                    "mixed" if None in found else "on",
                    backends.pop() if len(backends) == 1 else "",
                    others.pop() if len(others) == 1 else "settings differ",
                )
            )
        else:
            result.append(off if found else Switch("none"))
    return result


def state_text(state: str) -> str:
    return f"{STATE_SIGNS[state]} {state.replace('_', ' ')}"


def chips(outline: Outline, states: Mapping[Node, str]) -> dict[int, Chip]:
    """Each region's state on its own row, and a tally on the rows above it."""
    result = {}
    below: dict[int, Counter[str]] = defaultdict(Counter)
    for node, state in states.items():
        index = outline.row_of[node]
        result[index] = Chip(state, state_text(state))
        for ancestor in outline.ancestors(index):
            below[ancestor]["compiled" if state == "reused" else state] += 1
    for index, tally in below.items():
        state = next(state for state in STATE_SIGNS if state in tally)
        share = f"{tally[state]}" if len(tally) == 1 else f"{tally[state]}/{tally.total()}"
        result[index] = Chip(
            state, f"{STATE_SIGNS[state]} {share} {state.replace('_', ' ')}", not outline.rows[index].is_group
        )
    return result


def totals(outline: Outline, values: Mapping[Node, float]) -> dict[int, float]:
    """Each module's value on its row; a row without one gets the sum of the rows below it."""
    own = {outline.row_of[node]: value for node, value in values.items()}
    sums: dict[int, float] = defaultdict(float)
    for index, value in own.items():
        for ancestor in outline.ancestors(index):
            if ancestor in own:
                break
            sums[ancestor] += value
    return {index: value for index, value in (sums | own).items() if value > 0}
