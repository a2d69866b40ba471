"""A figure in the widget. The kernel sends its data, and ../front_end/plot.js draws it."""

from math import inf
from typing import Any

import traitlets
from pydantic import TypeAdapter

from compile_explorer.present.figure import Figure, Span
from compile_explorer.ui.editing import navigator
from compile_explorer.ui.model.plan_edits import describe
from compile_explorer.ui.model.state import Selection, State
from compile_explorer.ui.plots.summary import selector_text
from compile_explorer.ui.widgets.kit import Kit

_JSON: TypeAdapter[Any] = TypeAdapter(Any)


class Plot:
    def __init__(self, kit: Kit, name: str, zooms_with: "Plot | None" = None) -> None:
        self.kit = kit
        self.link, host = kit.part(
            "scales.js plot_marks.js plot.js", self._select, "ce-plot", figure="null", zoom=None, selected=[]
        )
        if zooms_with:
            traitlets.link((zooms_with.link, "zoom"), (self.link, "zoom"))
        else:
            self.link.observe(kit.guarded(lambda _: kit.store.redraw()), "zoom")
        self.widget = kit.stack(host, classes=("ce-figure", f"ce-figure-{name}"))

    @property
    def zoom(self) -> Span | None:
        """The page zooms by itself, and then the kernel may send more detail. An open end follows new steps."""
        if self.link.zoom is None:
            return None
        start, end = self.link.zoom
        return start, inf if end is None else end

    def show(self, figure: Figure) -> None:
        # As one string, since ipywidgets would search every point for binary data.
        self.link.figure = _JSON.dump_json(figure).decode()

    def show_all(self) -> None:
        self.link.zoom = None

    def draw(self, state: State) -> None:
        """Marks what stands for the modules that are selected in the tree."""
        if self.kit.changed(self, state.selection.nodes, state.inspected):
            inspected = () if state.inspected is None else self.kit.outline.rows[state.inspected].nodes
            self.link.selected = sorted({node.path for node in (*state.selection.nodes, *inspected)})

    def _select(self, message: dict[str, Any]) -> None:
        store, outline = self.kit.store, self.kit.outline
        # A function that the program compiled has a mark, and no row.
        if nodes := {outline.tree.nodes[path] for path in message["paths"] if path in outline.tree.nodes}:
            navigator.follow_page(
                store,
                selection=Selection(selector_text(describe(outline, nodes)), frozenset(nodes)),
                inspected=outline.row_for(nodes),
                expanded=store.state.expanded | outline.above([min(map(outline.row_of.__getitem__, nodes))]),
                search="",
            )
