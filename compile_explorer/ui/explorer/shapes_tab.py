"""The Shapes tab: each batch of the last trial, and the setting that spares its recompiles."""

from compile_explorer.errors import PlanError
from compile_explorer.present.document import Aside, Document, Note
from compile_explorer.results import batches
from compile_explorer.ui.editing import editor
from compile_explorer.ui.model import advice
from compile_explorer.ui.model.state import State
from compile_explorer.ui.plots import summary
from compile_explorer.ui.widgets.kit import Kit, set_visible
from compile_explorer.ui.widgets.texts import html_of

_ROWS = 40
_EMPTY = "Press Run to see each batch's shapes and times, and the recompile that it caused."
_ONE_BATCH = "To see what changing shapes cost, explore batches=[...] or ce.Workload.capture(model, program, calls=50)."


class ShapesPanel:
    tab = "Shapes", "Each batch's shapes and times, and the recompile that it caused"

    def __init__(self, kit: Kit) -> None:
        self.kit = kit
        self.text, self.advice, self.table = kit.html(), kit.html(), kit.html("", "ce-shapes")
        self.take = kit.button("Use this setting", "Add it to the plan; Undo takes it back", self._take)
        self.offer = kit.stack(self.advice, kit.line(self.take))
        self.widget = kit.stack(self.text, self.offer, self.table)

    def draw(self, state: State) -> None:
        result = state.shown_result
        if not self.kit.changed("shapes", id(result), state.plan):
            return
        set_visible(self.offer, False)
        if result is None:
            self.text.value, self.table.value = html_of(Aside(_EMPTY)), ""
            return
        parts: Document = [f"{batches.batches_in_words(result.batches)}."]
        parts += [summary.of_another_plan(result.plan)] * (result.plan != state.plan)
        try:
            mended = advice.with_suggested_sizes(self.kit.outline, state, result)
        except PlanError as error:
            mended = None
            parts.append(Note(f"The setting that these batches call for does not fit the plan. {error}"))
        if mended == state.plan:
            parts.append(
                Note("The plan now has the setting that these batches call for. Press Run to measure it.")
            )
        elif mended:
            set_visible(self.offer, True)
            self.advice.value = html_of(Note(batches.advice(state.plan, mended)))
        parts += [Aside(_ONE_BATCH)] * (len(result.batches) == 1)
        self.text.value = html_of(*parts)
        self.table.value = html_of(batches.batch_table(result.batches, _ROWS))

    def _take(self) -> None:
        state = self.kit.store.state
        if state.shown_result and (
            mended := advice.with_suggested_sizes(self.kit.outline, state, state.shown_result)
        ):
            editor.set_plan(self.kit.store, mended)
