"""In the Results tab: the clicks that follow from wrong outputs."""

from compile_explorer.ui.editing import editor
from compile_explorer.ui.explorer import jobs
from compile_explorer.ui.explorer.explorer_store import ExplorerStore
from compile_explorer.ui.model.state import State
from compile_explorer.ui.widgets.kit import Kit, set_visible

_FIND = "Find the wrong layer"


class DiagnosisPanel:
    def __init__(self, kit: Kit, store: ExplorerStore) -> None:
        self.kit = kit
        self.find = kit.button(
            _FIND,
            "Give each region eager's own inputs, and compare",
            lambda: jobs.blame(store, store.state.rtol),
            "ce-primary",
        )
        self.accept = kit.button(
            "Leave the culprits eager", "Take the proposed plan", self._accept, "ce-primary"
        )
        self.offers = kit.line(self.find, self.accept)

    def draw(self, state: State) -> None:
        activity = state.activity if state.activity and state.activity.plan == state.plan else None
        result = activity.result if activity and state.regions else None
        is_wrong = result is not None and not result.matches_eager
        # A step that cannot be compared as a whole often can be in its regions.
        self.find.description = "Compare layer by layer" if result and result.matches_eager is None else _FIND
        has_proposal = bool(activity and state.blame and state.blame.plan != state.plan)
        set_visible(self.find, is_wrong)
        set_visible(self.accept, has_proposal)
        set_visible(self.offers, is_wrong or has_proposal)

    def _accept(self) -> None:
        if found := self.kit.store.state.blame:
            editor.set_plan(self.kit.store, found.plan)
