"""Switching modules on, so that each keeps the settings that it has, except for those that are named."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any

from compile_explorer.errors import PlanError
from compile_explorer.plans.plan import Plan, Rule, settings_of
from compile_explorer.plans.regions import resolve
from compile_explorer.plans.settings import Settings
from compile_explorer.structure.selectors import select_nodes
from compile_explorer.structure.tree import Node
from compile_explorer.ui.model import plan_edits
from compile_explorer.ui.model.outline import Outline

_SAME_BACKEND = ("auto", "inductor")


def switched_on(
    outline: Outline,
    plan: Plan,
    selector: str | tuple[str, ...],
    named: Mapping[str, Any],
    switched_off: Mapping[Node, Settings],
) -> Plan:
    """`plan`, with a rule for `selector`, and then rules for the matches and submodules whose settings differ."""
    had = last_settings(outline, plan, switched_off)
    changed = _with_rules(outline, plan, selector, named, had)
    if "dynamic" not in named and any(settings.dimensions for settings in settings_of(changed)):
        try:
            resolve(outline.tree, changed)
        except PlanError:  # It has inherited the names of another module's arguments.
            return _with_rules(outline, plan, selector, {**named, "dynamic": None}, had)
    return changed


def _with_rules(
    outline: Outline,
    plan: Plan,
    selector: str | tuple[str, ...],
    named: Mapping[str, Any],
    had: Mapping[Node, Settings],
) -> Plan:
    levels = _wanted(outline, had, select_nodes(outline.tree, selector), named)
    commonest = max(levels[0], key=lambda settings: len(levels[0][settings]))
    del levels[0][commonest]
    plan = plan_edits.with_rule(outline, plan, Rule(selector, commonest))
    for level in levels.values():
        for settings, nodes in level.items():
            plan = plan_edits.with_rule(outline, plan, Rule(plan_edits.describe(outline, nodes), settings))
    return plan


def last_settings(
    outline: Outline, plan: Plan, switched_off: Mapping[Node, Settings]
) -> dict[Node, Settings]:
    """Each module's settings. One that is off has those that it had, or else those of a rule that reaches it."""
    had = dict(switched_off)
    for rule in plan.rules:
        for below in (below for node in select_nodes(outline.tree, rule.selector) for below in node.walk()):
            if settings := rule.settings or switched_off.get(below):
                had[below] = settings
    return had


def _wanted(
    outline: Outline, had: Mapping[Node, Settings], nodes: set[Node], named: Mapping[str, Any]
) -> dict[int, dict[Settings, set[Node]]]:
    """The modules that need a rule: the outermost of `nodes`, then the exceptions in those, and so on."""
    changed = cache(lambda settings: _changed(settings, named))
    levels: dict[int, dict[Settings, set[Node]]] = defaultdict(lambda: defaultdict(set))
    seen: set[Node] = set()

    def visit(node: Node, around: Settings | None, level: int) -> None:
        if node in seen:
            return
        seen.add(node)
        own = changed(had[node]) if node in had else around or changed(Settings())
        if node not in had and node.has_forward:
            # A module can be one region only with the settings of the regions that it takes in.
            inside = {changed(had[below]) for below in node.walk() if below in had}
            own = inside.pop() if len(inside) == 1 else own
        if is_exception := own is not around and own != around:
            levels[level][own].add(node)
        for child in node.children.values():
            visit(child, own, level + is_exception)

    for node in sorted(nodes, key=outline.row_of.__getitem__):
        visit(node, None, 0)
    return levels


def _changed(settings: Settings, named: Mapping[str, Any]) -> Settings:
    backend = Settings.of(backend=named.get("backend", settings.backend)).backend
    stays = backend == settings.backend or (backend in _SAME_BACKEND and settings.backend in _SAME_BACKEND)
    return Settings.of(**settings.changed() | ({} if stays else plan_edits.BACKENDS_OWN) | dict(named))
