"""The module tree. Its front end is ../front_end/tree.js, plain JavaScript that needs no build step.

It is one widget that draws only the rows in view: a stock widget for each row takes seconds at a few hundred rows.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from compile_explorer.present import wording
from compile_explorer.runtime.backends import STOCK_BACKENDS, BackendInfo
from compile_explorer.structure.tree import Node
from compile_explorer.ui.editing import editor, navigator
from compile_explorer.ui.model import blamed, hot_spots, marks
from compile_explorer.ui.model.outline import Outline, class_hue
from compile_explorer.ui.model.state import State
from compile_explorer.ui.widgets.kit import Kit


class TreePanel:
    def __init__(self, kit: Kit) -> None:
        self.kit = kit
        self.link, self.widget = kit.part(
            "columns.js search.js tree.js",
            self._on_message,
            outline=_outline_data(kit.outline),
            backends=_backend_choices(kit.backends),
            switches=_switch_data(kit.store.state.switches),
            matches=[],
            chips={},
            bars=[],
            expanded=[],
            inspected=None,
            search="",
        )
        self.link.observe(kit.guarded(self._on_view), ["search", "expanded"])

    def draw(self, state: State) -> None:
        kit, tree = self.kit, self.link
        with tree.hold_sync():
            if kit.changed("matches", state.selection.nodes):
                tree.matches = sorted(kit.outline.row_of[node] for node in state.selection.nodes)
            if kit.changed("switches", state.regions):
                tree.switches = _switch_data(state.switches)
            activity = state.activity
            seen = activity and (
                activity.statuses,
                activity.compiling,
                activity.running,
                bool(activity.samples),
            )
            if kit.changed("chips", state.regions, seen, state.profile, state.blame):
                chips = marks.chips(kit.outline, state.region_states())
                tree.chips = {str(row): list(chip) for row, chip in chips.items()}
                tree.bars = _bars(kit.outline, state)
            if kit.changed("expanded", state.expanded) and set(tree.expanded) != state.expanded:
                tree.expanded = sorted(state.expanded)
            if kit.changed("search", state.search):
                tree.search = state.search
            tree.inspected = state.inspected

    def _on_view(self, change: Any) -> None:
        """The page folds and searches by itself, so that both work while the kernel is busy, and then tells us."""
        value = frozenset(change.new) if change.name == "expanded" else change.new
        navigator.follow_page(self.kit.store, **{change.name: value})

    def _on_message(self, message: dict[str, Any]) -> None:
        store = self.kit.store
        match message:
            case {"action": "class", "name": name}:
                navigator.set_selector(store, f":{name}")
            case {"action": "inspect", "row": row}:
                navigator.follow_page(store, inspected=row, tab="module")
            case {"action": "backend", "row": row, "name": name}:
                editor.configure(store, row, backend=name)
            case {"action": "toggle", "row": row}:
                editor.toggle(store, row)


def _switch_data(switches: Sequence[marks.Switch]) -> dict[str, Any]:
    kinds = {switch: number for number, switch in enumerate(dict.fromkeys(switches))}
    return {"kinds": list(map(list, kinds)), "rows": [kinds[switch] for switch in switches]}


def _outline_data(outline: Outline) -> dict[str, Any]:
    """The tree's fixed data, as one list for each field, which keeps a large model's message small."""
    rows = outline.rows
    classes = [name for name, _ in Counter(row.class_name for row in rows).most_common()]
    kind_of = {name: number for number, name in enumerate(classes)}
    parameters = [row.parameters for row in rows]
    sizes = {n: [round(n / (parameters[0] or 1), 3), wording.size(n) if n else ""] for n in set(parameters)}
    return {
        "names": [row.name for row in rows],
        "parents": [row.parent for row in rows],
        "ranges": [
            index for index, row in enumerate(rows) if row.is_group and row.path == rows[row.parent].path
        ],
        "kinds": [kind_of[row.class_name] for row in rows],
        "classes": [[name, class_hue(name)] for name in classes],
        "labels": {str(index): row.label for index, row in enumerate(rows) if row.is_group},
        "sizes": [sizes[number] for number in parameters],
        "repeats": [
            "block" if row.is_group or row.is_member else "holds" if index in outline.holds_repeats else ""
            for index, row in enumerate(rows)
        ],
        "tags": {str(index): tags for index in range(len(rows)) if (tags := outline.tags(index))},
    }


def _backend_choices(known: Mapping[str, BackendInfo]) -> list[list[str]]:
    """Each row's drop-down list. The Module tab has the others, which are mostly for debugging torch."""
    return [
        [name, "" if known[name].available else known[name].reason]
        for name in STOCK_BACKENDS
        if name in known
    ]


def _bars(outline: Outline, state: State) -> list[dict[str, Any]]:
    def column(title: str, kind: str, values: Mapping[Node, float], most: float = 0) -> dict[str, Any]:
        text = wording.duration if kind == "compile" else wording.duration_ms
        totals = marks.totals(outline, values)
        most = most or max(totals.values(), default=1)
        return {
            "title": title,
            "kind": kind,
            "rows": {str(r): [v / most, text(v)] for r, v in totals.items()},
        }

    activity = state.activity
    ran = state.what_ran() if activity and activity.kind not in ("check", "blame") else {}
    spent = {node: activity.status(path).compile_s for node, path in ran.items() if activity}
    columns = []
    if errors := blamed.error_cells(outline, state):
        columns.append(
            {"title": "Own error", "kind": "error", "rows": {str(r): c for r, c in errors.items()}}
        )
    if profile := state.profile:
        eager, planned = (hot_spots.by_node(outline, costs) for costs in (profile.eager, profile.planned))
        step_ms = max([*eager.values(), *planned.values()], default=0)
        ceilings = hot_spots.ceiling_cells(outline, profile)
        columns.append(
            {"title": "Ceiling", "kind": "ceiling", "rows": {str(r): c for r, c in ceilings.items()}}
        )
        columns.append(column("Eager time", "heat", eager, step_ms))
        if planned and profile.plan == state.plan:
            columns.append(column("Plan time", "heat", planned, step_ms))
    return [*columns, column("Compile time", "compile", spent)] if any(spent.values()) else columns
