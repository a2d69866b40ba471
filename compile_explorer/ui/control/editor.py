"""Changing the plan, with undo and redo."""

import warnings
from collections.abc import Callable
from typing import Any

from compile_explorer import recipes
from compile_explorer.errors import ExplorerWarning
from compile_explorer.files import FilePath
from compile_explorer.plans.plan import Plan, Rule
from compile_explorer.plans.regions import resolve
from compile_explorer.plans.settings import Settings
from compile_explorer.runtime.backends import check_settings
from compile_explorer.structure.selector_syntax import Selector
from compile_explorer.structure.tree import Node
from compile_explorer.ui.control.navigator import target
from compile_explorer.ui.control.store import Store, action
from compile_explorer.ui.model import editing, marks


class Editor:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.before_change: Callable[[Plan], None] = lambda plan: None
        """Called with a checked plan, before it takes effect."""

    @action
    def set_plan(self, plan: Plan) -> None:
        self.edit(plan)

    @action
    def compile(self, /, selector: Selector | None = None, **settings: Any) -> None:
        rule_selector, nodes = target(self.store, selector)
        current = self.settings_at(nodes)
        kept = current.changed()
        if settings.get("backend", current.backend) != current.backend:
            kept |= {"mode": None, "options": None}  # They belong to one backend.
        rule = Rule(rule_selector, Settings.of(**kept | settings))
        self.edit(editing.with_rule(self.store.outline, self.store.state.plan, rule))

    @action
    def eager(self, selector: Selector | None = None) -> None:
        self.edit(
            editing.with_rule(
                self.store.outline, self.store.state.plan, Rule(target(self.store, selector)[0], None)
            )
        )

    @action
    def preset(self, name: str) -> None:
        self.edit(editing.preset_plan(self.store.outline, name, self.store.state.usual_settings))

    @action
    def undo(self) -> None:
        if past := self.store.state.undoable:
            self.adopt(
                past[-1], undoable=past[:-1], redoable=(*self.store.state.redoable, self.store.state.plan)
            )

    @action
    def redo(self) -> None:
        if future := self.store.state.redoable:
            self.adopt(
                future[-1], undoable=(*self.store.state.undoable, self.store.state.plan), redoable=future[:-1]
            )

    @action
    def load_plan(self, path: FilePath) -> None:
        self.edit(Plan.load(path))

    @action
    def load_recipe(self, config: Any, system: str) -> None:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ExplorerWarning)
            plan = recipes.load(config, system=system, model=self.store.workload.skeleton)
        self.edit(plan)
        self.store.update(notices=tuple(str(warning.message) for warning in caught))
        for warning in caught:
            warnings.warn(warning.message, stacklevel=4)

    def settings_at(self, nodes: set[Node]) -> Settings:
        regions = editing.regions_at(self.store.state.regions, nodes, self.store.outline)
        return editing.commonest_settings(regions) or self.store.state.usual_settings

    def edit(self, plan: Plan) -> None:
        """Adopt `plan` as a change that Undo takes back."""
        undoable = (
            self.store.state.undoable
            if plan == self.store.state.plan
            else (*self.store.state.undoable, self.store.state.plan)
        )
        self.adopt(plan, undoable=undoable, redoable=())

    def adopt(self, plan: Plan, **history: tuple[Plan, ...]) -> None:
        """A plan that does not fit the model is refused, and the old one stays."""
        regions = resolve(self.store.outline.tree, plan)
        for settings in {*(rule.settings for rule in plan.rules), plan.function_settings}:
            if settings is not None:
                check_settings(settings, self.store.device)
        self.before_change(plan)
        usual = editing.commonest_settings(regions.values()) or self.store.state.usual_settings
        self.store.update(
            plan=plan,
            regions=regions,
            switches=marks.switches(self.store.outline, regions),
            usual_settings=usual,
            notices=(),
            **history,
        )
