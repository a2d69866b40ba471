"""Changing the plan, with undo and redo. Every change ends in `adopt`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from compile_explorer.plans.plan import Plan, Rule, settings_of, with_rules
from compile_explorer.plans.regions import resolve
from compile_explorer.runtime.backends import check_settings
from compile_explorer.structure.selector_syntax import Selector
from compile_explorer.structure.selectors import select_nodes
from compile_explorer.structure.tree import Node
from compile_explorer.ui.editing.navigator import target
from compile_explorer.ui.editing.store import Store, action
from compile_explorer.ui.model import plan_edits, selector_help
from compile_explorer.ui.model.state import Offer
from compile_explorer.ui.model.switching import last_settings, switched_on


@action
def toggle(store: Store, row: int) -> None:
    outline, state = store.outline, store.state
    selector = plan_edits.describe(outline, set(outline.rows[row].nodes))
    is_on = state.switches[row].position not in ("off", "mixed")
    # A module whose parts have different settings never gets past "mixed", and then goes off.
    if is_on or not _edit_if_regions_differ(store, _switched_on(store, selector, {})):
        _switch_off(store, selector)


@action
def configure(store: Store, row: int, /, **settings: Any) -> None:
    """Change a row's settings. A row that is off is switched on. In a mixed row, only the compiled parts change."""
    outline, state = store.outline, store.state
    nodes = set(outline.rows[row].nodes)
    if state.switches[row].position == "mixed":
        nodes = {region.node for region in plan_edits.regions_at(state.regions, nodes, outline)}
    edit(store, _switched_on(store, plan_edits.describe(outline, nodes), settings))


@action
def compile(store: Store, /, selector: Selector | None = None, **settings: Any) -> None:
    """Switch modules on; by default the selector's matches. Settings that are left out stay as they are."""
    selector, nodes = target(store, selector)
    if not _edit_if_regions_differ(store, _switched_on(store, selector, settings)):
        if not settings and _regions_around(store, nodes):
            text = "Nothing changed: the matches are compiled already, as parts of larger regions."
            store.update(
                offer=Offer(text, "Compile only the matches", partial(_compile_alone, store, selector))
            )
        else:
            store.say("Nothing changed: the matches are compiled already, with these settings.")
    _mention_unused_exclusion(store, selector)


@action
def eager(store: Store, selector: Selector | None = None) -> None:
    """Switch modules off; by default the selector's matches."""
    selector = target(store, selector)[0]
    _switch_off(store, selector)
    _mention_unused_exclusion(store, selector)


@action
def preset(store: Store, name: str) -> None:
    """Start again from "eager", "regional", "regional+rest", "linked" or "full"."""
    edit(store, plan_edits.preset_plan(store.outline, name, store.state.regions.values()))
    store.update(switched_off={})


@action
def set_plan(store: Store, plan: Plan) -> None:
    edit(store, plan)


@action
def remove_rule(store: Store, index: int) -> None:
    """The settings for functions count as the rule after the last."""
    plan = store.state.plan
    if index == len(plan.rules):
        edit(store, replace(plan, function_settings=None))
    else:
        edit(store, with_rules(plan, plan.rules[:index] + plan.rules[index + 1 :]))


@action
def move_rule(store: Store, index: int, to: int) -> None:
    rules = list(store.state.plan.rules)
    rules.insert(to, rules.pop(index))
    edit(store, with_rules(store.state.plan, tuple(rules)))


@action
def undo(store: Store) -> None:
    state = store.state
    if past := state.undoable:
        adopt(store, past[-1], undoable=past[:-1], redoable=(*state.redoable, state.plan))


@action
def redo(store: Store) -> None:
    state = store.state
    if future := state.redoable:
        adopt(store, future[-1], undoable=(*state.undoable, state.plan), redoable=future[:-1])


def edit(store: Store, plan: Plan) -> None:
    """Adopt `plan` as a change that Undo takes back. The same plan again is no change, and keeps Redo."""
    old = store.state.plan
    if plan == old:
        store.drop_user_error()
        return
    adopt(store, plan, undoable=(*store.state.undoable, old), redoable=())
    if old.is_linked and not plan.is_linked and len(plan.rules) > 1 and plan.rules[0] == old.rules[0]:
        store.say("The plan is no longer linked: one graph has one setting for the whole model.")


def adopt(store: Store, plan: Plan, **history: tuple[Plan, ...]) -> None:
    """Check `plan`, and give it to the store. One that does not fit the model is refused, and the old one stays."""
    resolve(store.outline.tree, plan)
    for settings in settings_of(plan):
        check_settings(settings, store.device)
    store.put_plan(plan, **history)
    store.drop_user_error()


def _edit_if_regions_differ(store: Store, plan: Plan) -> bool:
    """Adopt `plan` if its regions differ from the present plan's, and return whether they did."""
    if differ := resolve(store.outline.tree, plan) != store.state.regions:
        edit(store, plan)
    return differ


def _switched_on(store: Store, selector: str | tuple[str, ...], settings: Mapping[str, Any]) -> Plan:
    state = store.state
    plan = switched_on(store.outline, state.plan, selector, settings, state.switched_off)
    # A linked plan cannot leave a block eager. With all of them back on, it is linked again.
    earlier = next((old for old in reversed(state.undoable) if old.rules == plan.rules), plan)
    return replace(plan, is_linked=True) if earlier.is_linked and plan.rules != state.plan.rules else plan


def _switch_off(store: Store, selector: str | tuple[str, ...]) -> None:
    outline, state = store.outline, store.state
    if not _edit_if_regions_differ(store, plan_edits.with_rule(outline, state.plan, Rule(selector, None))):
        store.say("Nothing changed: none of the matches is compiled.")
        return
    had = last_settings(outline, state.plan, state.switched_off)
    reached = (below for node in select_nodes(outline.tree, selector) for below in node.walk())
    store.update(switched_off={**state.switched_off, **{node: had[node] for node in reached if node in had}})


@action
def _compile_alone(store: Store, selector: str | tuple[str, ...]) -> None:
    """Switch off the regions around these modules, which become regions with the same settings."""
    outline, plan = store.outline, store.state.plan
    off = Rule(plan_edits.describe(outline, _regions_around(store, target(store, selector)[1])), None)
    edit(store, switched_on(outline, with_rules(plan, (*plan.rules, off)), selector, {}, {}))


def _regions_around(store: Store, nodes: set[Node]) -> set[Node]:
    regions = store.state.regions.values()
    return {region.node for region in regions if not nodes.isdisjoint(region.node.walk())} - nodes


def _mention_unused_exclusion(store: Store, selector: str | tuple[str, ...]) -> None:
    # The selector box explains its own text.
    if isinstance(selector, str) and selector != store.state.selection.text.strip():
        text, instead = selector_help.hint(store.outline, selector)
        if text:
            store.say(f"{text} Write {instead!r}." if instead else text)
