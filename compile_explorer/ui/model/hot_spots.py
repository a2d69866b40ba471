"""Where a profiled step spends its time, with the same place in every repeated block as one line."""

from collections import defaultdict
from collections.abc import Mapping

from compile_explorer.present import wording
from compile_explorer.present.document import Table
from compile_explorer.results.module_times import Profile
from compile_explorer.results.trace import Cost
from compile_explorer.structure.tree import Node
from compile_explorer.ui.model import plan_edits
from compile_explorer.ui.model.outline import Outline

_MOST_LINES = 10


def by_node(outline: Outline, costs: Mapping[str, Cost]) -> dict[Node, float]:
    return {outline.tree.nodes[path]: cost.ms for path, cost in costs.items()}


def table(outline: Outline, profile: Profile) -> Table:
    """The most expensive first."""
    places: dict[tuple[str, ...], list[Node]] = defaultdict(list)
    for node in by_node(outline, profile.eager):
        if node.has_forward:
            places[_place(outline, node)].append(node)
    eager_ms = {place: sum(profile.eager[node.path].ms for node in nodes) for place, nodes in places.items()}
    step_ms = max(eager_ms.values(), default=0) or 1
    lines = []
    for place in sorted(places, key=lambda place: -eager_ms[place])[:_MOST_LINES]:
        nodes = places[place]
        selector = plan_edits.describe(outline, set(nodes))
        line = [
            selector if isinstance(selector, str) else ", ".join(selector),
            nodes[0].class_name + (f" × {len(nodes)}" if len(nodes) > 1 else ""),
            f"{eager_ms[place] / step_ms:.0%}",
            _total(nodes, profile.eager),
        ]
        lines.append([*line, _total(nodes, profile.planned)] if profile.planned else line)
    return Table(
        ["Modules", "Class", "Share", "Eager", *(["With the plan"] if profile.planned else [])], lines
    )


def _place(outline: Outline, node: Node) -> tuple[str, ...]:
    index = outline.row_of[node]
    rows = (outline.rows[i] for i in (index, *outline.ancestors(index)))
    return tuple("*" if row.is_member else row.name for row in rows)


def _total(nodes: list[Node], costs: Mapping[str, Cost]) -> str:
    if any(node.path not in costs for node in nodes):
        return "inside a region"
    text = wording.duration_ms(sum(costs[node.path].ms for node in nodes))
    kernels = sum(costs[node.path].kernels or 0 for node in nodes)
    return f"{text}, {wording.count(round(kernels), 'kernel')}" if kernels else text
