"""Below the Module tab, across the whole widget: a module's source, its graph and its kernels, side by side."""

from pathlib import PurePath
from typing import Any

from compile_explorer.runtime.kernels.listing import GraphKernels, Kernels
from compile_explorer.ui.model import kernel_columns, plan_edits
from compile_explorer.ui.model.state import State
from compile_explorer.ui.widgets.kit import Kit, set_visible
from compile_explorer.ui.widgets.texts import by_cell


class KernelPanel:
    def __init__(self, kit: Kit) -> None:
        self.kit = kit
        self.link, host = kit.part("kernels.js", self._on_message, "ce-kernels", shown=None)
        self.widget = kit.stack(host, classes=("ce-hidden",))
        self._kernels: Kernels | None = None
        self._chosen: int | None = None
        """A graph's number, so that the choice lasts from one block to an alike one."""

    def draw(self, state: State) -> None:
        activity = state.activity if state.tab == "module" and state.inspected is not None else None
        # A monitor's activity is new after each step, but its graphs are not.
        ran = activity and (id(activity.result), [(s.state, s.graphs) for s in activity.statuses.values()])
        if self.kit.changed("kernels", state.inspected, state.plan, ran):
            self._kernels = self._find(state) if activity else None
            set_visible(self.widget, self._kernels is not None)
            self._send()

    def _find(self, state: State) -> Kernels | None:
        """Those of the row's own module, or else of the first region in it."""
        assert state.activity
        assert state.inspected is not None
        nodes, ran = self.kit.outline.rows[state.inspected].nodes, state.what_ran()
        regions = plan_edits.regions_at(state.regions, nodes, self.kit.outline)
        paths = [ran[region.node] for region in regions if region.node in ran]
        if not paths and not (state.plan.is_linked and state.activity.plan == state.plan):
            return None
        found = map(self.kit.store.kernels, (nodes[0].path, *paths))
        return next((kernels for kernels in found if kernels is not None and kernels.graphs), None)

    def _on_message(self, message: dict[str, Any]) -> None:
        self._chosen = message["graph"]
        self._send()

    def _send(self) -> None:
        if (kernels := self._kernels) is None:
            self.link.shown = None
            return
        graph = next((each for each in kernels.graphs if each.number == self._chosen), kernels.graphs[0])
        self.link.shown = {
            "title": f"Kernels of {kernels.path or '@root'}",
            "graphs": [[each.number, each.title] for each in kernels.graphs],
            "chosen": graph.number,
            "note": by_cell(f"{kernels.note} {graph.note}".strip()),
            "columns": _columns(graph),
        }


def _columns(graph: GraphKernels) -> list[list[dict[str, Any]]]:
    readers = (kernel_columns.source_lines, kernel_columns.node_lines, kernel_columns.kernel_lines)
    return [[_row(line) for line in read(graph)] for read in readers]


def _row(line: kernel_columns.Line) -> dict[str, Any]:
    row = {name: value for name, value in vars(line).items() if value and name != "place"}
    if line.place:
        row |= {"text": f"{line.text} · {PurePath(by_cell(str(line.place))).name}", "detail": line.place.file}
    return row
