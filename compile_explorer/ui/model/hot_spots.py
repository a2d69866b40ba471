"""A profile's figures on the rows of the tree."""

from collections.abc import Mapping, Sequence

from compile_explorer.present.document import Document
from compile_explorer.present.wording import count, duration_ms
from compile_explorer.results.module_times import Cost, Profile, summed
from compile_explorer.results.work_kinds import ceiling_of, removable_ms, stacks_of
from compile_explorer.structure.tree import Node
from compile_explorer.ui.model import marks
from compile_explorer.ui.model.outline import Outline


def by_node(outline: Outline, costs: Mapping[str, Cost]) -> dict[Node, float]:
    return {outline.tree.nodes[path]: cost.ms for path, cost in costs.items()}


def ceiling_cells(outline: Outline, profile: Profile) -> dict[int, tuple[float, str]]:
    """For each row, its share of all that compiling could save, and what its switch could gain the step."""
    saved = {outline.tree.nodes[path]: removable_ms(cost.parts) for path, cost in profile.eager.items()}
    totals = marks.totals(outline, saved)
    most = max(totals.values(), default=1)
    return {row: (ms / most, f"{ceiling_of(profile.eager_step_ms, ms):.2f}×") for row, ms in totals.items()}


def findings_at(profile: Profile | None, nodes: Sequence[Node]) -> Document:
    if not profile or not (costs := [profile.eager[n.path] for n in set(nodes) if n.path in profile.eager]):
        return []
    cost = summed(costs, profile.eager_step_ms)
    calls = f", in {count(round(cost.calls), 'call')}" * (cost.calls >= 1)
    return [
        f"Profile: {duration_ms(cost.ms)} of an eager step ({cost.share:.0%}){calls}. "
        f"Compiling this alone could gain the step at most {cost.ceiling:.2f}×.",
        stacks_of({"eager": cost.parts}),
    ]
