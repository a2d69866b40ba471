"""Changing the plan, with undo and redo."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from compile_explorer.errors import ExplorerError
from compile_explorer.plans.plan import Plan, Rule, with_rules
from compile_explorer.plans.regions import Region, resolve
from compile_explorer.runtime.backends import check_settings
from compile_explorer.structure.selector_syntax import Selector
from compile_explorer.structure.tree import Node
from compile_explorer.ui.editing.navigator import target
from compile_explorer.ui.editing.store import Store, action
from compile_explorer.ui.model import exclusions, marks, plan_edits, switching
from compile_explorer.ui.model.state import Offer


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
        selector, nodes = target(self.store, selector)
        plan = switching.switched_on(self.store.outline, self.store.state.plan, selector, settings)
        if self._changes_something(plan):
            self.edit(plan)
        elif not settings and any(region.node not in nodes for region in self._regions_around(nodes)):
            text = "Nothing changed: the matches are compiled already, as parts of larger regions."
            offer = Offer(text, "Compile only the matches", partial(self.compile_alone, selector))
            self.store.update(offer=offer)
        else:
            self._say("Nothing changed: the matches are compiled already, with these settings.")
        self._mention_idle_exclusion(selector)

    @action
    def compile_alone(self, selector: str | tuple[str, ...]) -> None:
        """Switch off the regions around these modules, which become regions with the same settings."""
        outline, plan = self.store.outline, self.store.state.plan
        nodes = target(self.store, selector)[1]
        around = {region.node for region in self._regions_around(nodes)} - nodes
        off = Rule(plan_edits.describe(outline, around), None)
        self.edit(switching.switched_on(outline, with_rules(plan, (*plan.rules, off)), selector, {}))

    @action
    def eager(self, selector: Selector | None = None) -> None:
        selector = target(self.store, selector)[0]
        plan = plan_edits.with_rule(self.store.outline, self.store.state.plan, Rule(selector, None))
        if self._changes_something(plan):
            self.edit(plan)
        else:
            self._say("Nothing changed: none of the matches is compiled.")
        self._mention_idle_exclusion(selector)

    @action
    def toggle(self, row: int) -> None:
        outline, state = self.store.outline, self.store.state
        selector = plan_edits.describe(outline, set(outline.rows[row].nodes))
        if state.switches[row].position in ("off", "mixed"):
            plan = switching.switched_on(outline, state.plan, selector, {})
            # A module whose parts have different settings never gets past "mixed", and then goes off.
            if self._changes_something(plan):
                self.edit(plan)
                return
        self.eager(selector)

    @action
    def configure(self, row: int, /, **settings: Any) -> None:
        """Change a row's settings. One that is off is switched on; one that is partly on gets no more on."""
        outline, state = self.store.outline, self.store.state
        nodes = set(outline.rows[row].nodes)
        if state.switches[row].position == "mixed":
            nodes = {region.node for region in plan_edits.regions_at(state.regions, nodes, outline)}
        self.edit(switching.switched_on(outline, state.plan, plan_edits.describe(outline, nodes), settings))

    @action
    def preset(self, name: str) -> None:
        self.edit(plan_edits.preset_plan(self.store.outline, name, self.store.state.regions.values()))

    @action
    def remove_rule(self, index: int) -> None:
        """The settings for functions count as the rule after the last."""
        plan = self.store.state.plan
        if index == len(plan.rules):
            self.edit(replace(plan, function_settings=None))
        else:
            self.edit(with_rules(plan, plan.rules[:index] + plan.rules[index + 1 :]))

    @action
    def move_rule(self, index: int, to: int) -> None:
        rules = list(self.store.state.plan.rules)
        rules.insert(to, rules.pop(index))
        self.edit(with_rules(self.store.state.plan, tuple(rules)))

    @action
    def undo(self) -> None:
        state = self.store.state
        if past := state.undoable:
            self.adopt(past[-1], undoable=past[:-1], redoable=(*state.redoable, state.plan))

    @action
    def redo(self) -> None:
        state = self.store.state
        if future := state.redoable:
            self.adopt(future[-1], undoable=(*state.undoable, state.plan), redoable=future[:-1])

    def start_from_model(self) -> None:
        """What is compiled in the model already. An explorer still opens where that cannot be a plan."""
        try:
            if (plan := Plan.from_model(self.store.workload.model)) != Plan():
                self.adopt(plan)
                self._say(
                    "The plan starts as what is compiled in your model. Changing it here leaves the model as it is."
                )
        except ExplorerError as error:
            self._say(f"The plan starts as eager, not as what is compiled in your model. {error}")

    def edit(self, plan: Plan) -> None:
        """Adopt `plan` as a change that Undo takes back. The same plan again is no change, and keeps Redo."""
        state = self.store.state
        if plan == state.plan:
            self.store.forgive()
        else:
            self.adopt(plan, undoable=(*state.undoable, state.plan), redoable=())
            if (
                state.plan.is_linked
                and not plan.is_linked
                and len(plan.rules) > 1
                and plan.rules[0] == state.plan.rules[0]
            ):
                self._say("The plan is no longer linked: one graph has one setting for the whole model.")

    def adopt(self, plan: Plan, **history: tuple[Plan, ...]) -> None:
        """A plan that does not fit the model is refused, and the old one stays."""
        regions = resolve(self.store.outline.tree, plan)
        for settings in {*(rule.settings for rule in plan.rules), plan.function_settings}:
            if settings is not None:
                check_settings(settings, self.store.device)
        self.before_change(plan)
        switches = marks.switches(self.store.outline, regions)
        self.store.update(plan=plan, regions=regions, switches=switches, **history)

    def _changes_something(self, plan: Plan) -> bool:
        return resolve(self.store.outline.tree, plan) != self.store.state.regions

    def _regions_around(self, nodes: set[Node]) -> list[Region]:
        regions = self.store.state.regions.values()
        return [region for region in regions if not nodes.isdisjoint(region.node.walk())]

    def _mention_idle_exclusion(self, selector: str | tuple[str, ...]) -> None:
        # The selector box explains its own text.
        if isinstance(selector, str) and selector != self.store.state.selection.text.strip():
            text, instead = exclusions.hint(self.store.outline, selector)
            if text:
                self._say(f"{text} Write {instead!r}." if instead else text)

    def _say(self, text: str) -> None:
        self.store.update(notices=(*self.store.state.notices, text))
