"""The Shapes tab: each batch of the last trial, and the setting that spares its recompiles."""

from compile_explorer.present.document import Aside, Document, Note
from compile_explorer.results import batches
from compile_explorer.results.result import Result
from compile_explorer.ui.editing import editor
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
        self.take = kit.button("Use this setting", "Change the plan; Undo brings yours back", self._take)
        self.offer = kit.stack(self.advice, kit.line(self.take))
        self.widget = kit.stack(self.text, self.offer, self.table)

    def draw(self, state: State) -> None:
        result = _shown_result(state)
        if not self.kit.changed("shapes", id(result), state.plan):
            return
        suggested = result and result.suggested_plan
        set_visible(self.offer, suggested is not None and suggested != state.plan)
        if result is None:
            self.text.value, self.table.value = html_of(Aside(_EMPTY)), ""
            return
        parts: Document = [f"{batches.batches_in_words(result.batches)}."]
        if suggested == state.plan:
            parts.append(
                Note("The plan now has the setting that these batches call for. Press Run to measure it.")
            )
        elif result.plan != state.plan:
            parts.append(summary.of_another_plan(result.plan))
        parts += [Aside(_ONE_BATCH)] * (len(result.batches) == 1)
        self.text.value = html_of(*parts)
        self.advice.value = html_of(Note(batches.advice(result.plan, suggested))) if suggested else ""
        self.table.value = html_of(batches.batch_table(result.batches, _ROWS))

    def _take(self) -> None:
        if (result := _shown_result(self.kit.store.state)) and result.suggested_plan:
            editor.set_plan(self.kit.store, result.suggested_plan)


def _shown_result(state: State) -> Result | None:
    """That of the Results tab, which may be one that History has brought back."""
    return (state.activity and state.activity.result) or next(reversed(state.results), None)
