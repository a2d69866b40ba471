"""The selector box and the module tree. Their front ends are in ../front_end."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import anywidget
import traitlets

from compile_explorer.reports.theme import DARK, LIGHT
from compile_explorer.results import wording
from compile_explorer.runtime.backends import BackendInfo
from compile_explorer.structure.tree import Node
from compile_explorer.ui.model import editing, hot_spots, marks
from compile_explorer.ui.model.completion import completions
from compile_explorer.ui.model.outline import Outline, class_hue
from compile_explorer.ui.model.state import State
from compile_explorer.ui.widgets.kit import Kit, front_end

_MAIN_BACKENDS = ("auto", "inductor", "thunder", "aot_eager", "eager", "cudagraphs")


class SelectorBox(anywidget.AnyWidget):
    _esm = front_end("selector.js")
    answer = traitlets.Any().tag(sync=True)


class Tree(anywidget.AnyWidget):
    _esm = front_end("kernel_link.js", "tree.js")
    _css = front_end("explorer.css", "tree.css")
    outline = traitlets.Any().tag(sync=True)
    backends = traitlets.Any().tag(sync=True)
    switches = traitlets.Any().tag(sync=True)
    matches = traitlets.Any().tag(sync=True)
    chips = traitlets.Any().tag(sync=True)
    bars = traitlets.Any().tag(sync=True)
    expanded = traitlets.Any().tag(sync=True)
    inspected = traitlets.Any().tag(sync=True)
    search = traitlets.Unicode().tag(sync=True)
    poll_ms = traitlets.Int().tag(sync=True)
    dark = traitlets.Bool().tag(sync=True)


class TreePanel:
    def __init__(self, kit: Kit) -> None:
        self.kit, controls = kit, kit.controls
        self.box = kit.make(SelectorBox, "ce-grow")
        self.tree = kit.make(
            Tree, outline=_outline_data(kit.outline), backends=_backend_choices(kit.backends)
        )
        self.buttons = (
            kit.button("Compile matches", "Switch the selector's matches on", controls.editor.compile),
            kit.button("Exclude matches", "Switch the selector's matches off", controls.editor.eager),
        )
        self.widget = kit.stack(kit.line(self.box, *self.buttons, classes=("ce-top",)), self.tree)
        self.box.on_msg(
            kit.guarded(lambda _, message, __: controls.navigator.type_selector(message["text"], typed=True))
        )
        self.tree.observe(kit.guarded(self._on_view), ["search", "expanded"])
        self.tree.observe(kit.guarded(self._on_theme), "dark")
        self.tree.on_msg(kit.guarded(lambda _, message, __: self._on_message(message)))

    def draw(self, state: State) -> None:
        kit, tree, selection = self.kit, self.tree, state.selection
        with tree.hold_sync():
            if kit.changed("selection", selection):
                number = wording.count(len(selection.nodes), "match", "matches")
                self.box.answer = {
                    "text": selection.text,
                    "count": number if selection.text.strip() and not selection.error else "",
                    "error": selection.error,
                    "typed": selection.typed,
                    "completions": completions(kit.outline.tree, selection.text),
                }
                tree.matches = [kit.outline.row_of[node] for node in selection.nodes]
                for button in self.buttons:
                    button.disabled = not selection.nodes
            if kit.changed("switches", state.regions):
                kinds = {switch: number for number, switch in enumerate(dict.fromkeys(state.switches))}
                tree.switches = {"kinds": list(map(list, kinds)), "rows": [kinds[s] for s in state.switches]}
            activity = state.activity
            seen = activity and (
                activity.statuses,
                activity.compiling,
                activity.running,
                bool(activity.samples),
            )
            if kit.changed("chips", state.regions, seen, state.profile):
                chips = marks.chips(kit.outline, state.region_states())
                tree.chips = {str(row): list(chip) for row, chip in chips.items()}
                tree.bars = _bars(kit.outline, state)
            if kit.changed("expanded", state.expanded) and set(tree.expanded or [-1]) != state.expanded:
                tree.expanded = sorted(state.expanded)
            if kit.changed("search", state.search):
                tree.search = state.search
            tree.inspected = state.inspected

    def ask_for_polls(self, pause_s: float) -> None:
        """Have the page ask for a drawing this often; 0 for never."""
        self.tree.poll_ms = round(1000 * pause_s)

    def _on_view(self, change: Any) -> None:
        value = frozenset(change.new) if change.name == "expanded" else change.new
        self.kit.controls.navigator.follow_page(change.name, value)

    def _on_theme(self, change: Any) -> None:
        self.kit.theme = DARK if change.new else LIGHT
        self.kit.store.redraw()

    def _on_message(self, message: dict[str, Any]) -> None:
        controls = self.kit.controls
        match message:
            case {"action": "poll"}:
                self.kit.store.redraw()
                self.tree.send({"action": "drawn"})
            case {"action": "class", "name": name}:
                controls.navigator.set_selector(f":{name}")
            case {"action": "removed"}:
                controls.jobs.page_removed()
            case _:
                self._on_row(message)

    def _on_row(self, message: dict[str, Any]) -> None:
        controls, outline = self.kit.controls, self.kit.outline
        nodes = set(outline.rows[message["row"]].nodes)
        position = self.kit.store.state.switches[message["row"]].position
        if message["action"] == "inspect":
            controls.navigator.inspect_row(message["row"])
        elif message["action"] == "backend":
            if position == "mixed":  # Only what is switched on gets the new backend.
                nodes = {
                    region.node for region in editing.regions_at(self.kit.store.state.regions, nodes, outline)
                }
            controls.editor.compile(editing.describe(outline, nodes), backend=message["name"])
        elif position != "none":
            switch = controls.editor.eager if position in ("on", "inside") else controls.editor.compile
            switch(editing.describe(outline, nodes))


def _outline_data(outline: Outline) -> dict[str, Any]:
    """What never changes, as columns: a large model has many rows."""
    rows = outline.rows
    classes = [name for name, _ in Counter(row.class_name for row in rows).most_common()]
    kind_of = {name: number for number, name in enumerate(classes)}
    parameters = [row.parameters for row in rows]
    sizes = {n: [round(n / (parameters[0] or 1), 3), wording.size(n) if n else ""] for n in set(parameters)}
    return {
        "names": [row.name for row in rows],
        "parents": [row.parent for row in rows],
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
    """Each row's list. The Module tab has the others, which are mostly for debugging torch."""
    return [
        [name, "" if known[name].available else known[name].reason]
        for name in _MAIN_BACKENDS
        if name in known
    ]


def _bars(outline: Outline, state: State) -> list[dict[str, Any]]:
    def column(title: str, kind: str, values: Mapping[Node, float], most: float = 0) -> dict[str, Any]:
        text = wording.seconds if kind == "compile" else wording.milliseconds
        totals = marks.totals(outline, values)
        most = most or max(totals.values(), default=1)
        return {
            "title": title,
            "kind": kind,
            "rows": {str(r): [v / most, text(v)] for r, v in totals.items()},
        }

    activity = state.activity
    spent = (
        {node: activity.status(path).compile_s for node, path in state.what_ran().items()} if activity else {}
    )
    columns = []
    if profile := state.profile:
        eager, planned = (hot_spots.by_node(outline, costs) for costs in (profile.eager, profile.planned))
        step_ms = max([*eager.values(), *planned.values()], default=0)
        columns.append(column("Eager time", "heat", eager, step_ms))
        if planned and profile.plan == state.plan:
            columns.append(column("Plan time", "heat", planned, step_ms))
    return [*columns, column("Compile time", "compile", spent)]
