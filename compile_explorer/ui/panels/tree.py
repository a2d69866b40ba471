"""The selector box and the module tree. Their front ends are in ../front_end."""

from collections import Counter
from collections.abc import Callable, Mapping
from importlib.resources import files
from typing import Any

import anywidget
import traitlets

from compile_explorer.runtime.backends import backends
from compile_explorer.structure.tree import Node
from compile_explorer.ui import editing, figures, marks, wording
from compile_explorer.ui.completion import completions
from compile_explorer.ui.outline import Outline, class_hue
from compile_explorer.ui.panels.kit import Kit
from compile_explorer.ui.state import State

_MAIN_BACKENDS = ("auto", "inductor", "thunder", "aot_eager", "eager", "cudagraphs")


def _source(*names: str) -> str:
    return "\n".join((files("compile_explorer.ui") / "front_end" / name).read_text("utf-8") for name in names)


class SelectorBox(anywidget.AnyWidget):
    _esm = _source("selector.js")
    text = traitlets.Unicode().tag(sync=True)
    answer = traitlets.Any().tag(sync=True)


class Tree(anywidget.AnyWidget):
    _esm = _source("tree.js")
    _css = _source("explorer.css", "tree.css")
    outline = traitlets.Any().tag(sync=True)
    backends = traitlets.Any().tag(sync=True)
    switches = traitlets.Any().tag(sync=True)
    matches = traitlets.Any().tag(sync=True)
    chips = traitlets.Any().tag(sync=True)
    bars = traitlets.Any().tag(sync=True)
    expanded = traitlets.Any().tag(sync=True)
    inspected = traitlets.Any().tag(sync=True)
    search = traitlets.Unicode().tag(sync=True)
    busy = traitlets.Bool().tag(sync=True)
    dark = traitlets.Bool().tag(sync=True)


class TreePanel:
    def __init__(self, kit: Kit) -> None:
        self.kit, explorer = kit, kit.explorer
        self.box = kit.own(SelectorBox(), "ce-grow")
        self.tree = kit.own(
            Tree(outline=_outline_data(kit.outline), backends=_backend_choices(explorer._device))
        )
        self.buttons = (
            kit.button("Compile matches", "Switch the selector's matches on", explorer.compile),
            kit.button("Exclude matches", "Switch the selector's matches off", explorer.eager),
        )
        self.widget = kit.stack(kit.line(self.box, *self.buttons, classes=("ce-top",)), self.tree)
        self.box.observe(kit.guarded(lambda change: explorer._type(change.new)), "text")
        self.tree.observe(kit.guarded(lambda change: explorer._update(search=change.new)), "search")
        self.tree.observe(
            kit.guarded(lambda change: explorer._update(expanded=frozenset(change.new))), "expanded"
        )
        self.tree.observe(kit.guarded(self._on_theme), "dark")
        self.tree.on_msg(kit.guarded(lambda _, message, __: self._on_message(message)))

    def draw(self, state: State) -> None:
        kit, tree, selection = self.kit, self.tree, state.selection
        with tree.hold_sync(), self.box.hold_sync():
            if kit.changed("selection", selection):
                number = wording.count(len(selection.nodes), "match", "matches")
                self.box.answer = {
                    "text": selection.text,
                    "count": number if selection.text.strip() and not selection.error else "",
                    "error": selection.error,
                    "completions": completions(kit.outline.tree, selection.text),
                }
                self.box.text = selection.text
                tree.matches = [kit.outline.row_of[node] for node in selection.nodes]
                for button in self.buttons:
                    button.disabled = not selection.nodes
            if kit.changed("switches", state.regions):
                self._switches = marks.switches(kit.outline, state.regions)
                kinds = {switch: number for number, switch in enumerate(dict.fromkeys(self._switches))}
                tree.switches = {"kinds": list(map(list, kinds)), "rows": [kinds[s] for s in self._switches]}
            if kit.changed("chips", state.regions, state.activity, state.step_share_ms):
                chips = marks.chips(kit.outline, state.region_states())
                tree.chips = {str(row): list(chip) for row, chip in chips.items()}
                tree.bars = _bars(kit.outline, state)
            if kit.changed("expanded", state.expanded) and frozenset(tree.expanded or [-1]) != state.expanded:
                tree.expanded = sorted(state.expanded)
            if kit.changed("search", state.search):
                tree.search = state.search
            tree.inspected, tree.busy = state.inspected, state.busy

    def _on_theme(self, change: Any) -> None:
        self.kit.theme = figures.DARK if change.new else figures.LIGHT
        self.kit.explorer._redraw()

    def _on_message(self, message: dict[str, Any]) -> None:
        explorer, outline = self.kit.explorer, self.kit.outline
        if message["action"] == "poll":
            explorer._redraw()
            self.tree.send({"action": "drawn"})
            return
        if message["action"] == "class":
            explorer._type(f":{message['name']}")
            return
        nodes, position = set(outline.rows[message["row"]].nodes), self._switches[message["row"]].position
        if message["action"] == "inspect":
            explorer._update(inspected=message["row"], tab="module")
            explorer._redraw()
        elif message["action"] == "backend":
            if position == "mixed":  # Only what is switched on gets the new backend.
                nodes = {
                    region.node for region in editing.regions_at(explorer._state.regions, nodes, outline)
                }
            explorer.compile(editing.describe(outline, nodes), backend=message["name"])
        elif position != "none":
            switch = explorer.eager if position in ("on", "inside") else explorer.compile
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


def _backend_choices(device: Any) -> list[list[str]]:
    """Each row's list. The Module tab has the others, which are mostly for debugging torch."""
    known = backends(device)
    return [
        [name, "" if known[name].available else known[name].reason]
        for name in _MAIN_BACKENDS
        if name in known
    ]


def _bars(outline: Outline, state: State) -> list[dict[str, Any]]:
    def column(title: str, kind: str, values: Mapping[Node, float], text: Callable[[float], str]) -> Any:
        totals = marks.totals(outline, values)
        most = max(totals.values(), default=1)
        return {
            "title": title,
            "kind": kind,
            "rows": {str(r): [v / most, text(v)] for r, v in totals.items()},
        }

    activity = state.activity
    spent = (
        {node: activity.status(path).compile_s for node, path in state.what_ran().items()} if activity else {}
    )
    columns = [column("Compile time", "compile", spent, wording.seconds)]
    if state.step_share_ms:
        eager = {node: times[0] for node, times in state.step_share_ms.items()}
        columns.insert(0, column("Eager step", "heat", eager, wording.milliseconds))
    return columns
