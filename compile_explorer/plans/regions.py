"""Resolving a plan against a model, into regions that never nest."""

from dataclasses import dataclass

from compile_explorer.errors import PlanError, SelectorError
from compile_explorer.plans.dimensions import check_names
from compile_explorer.plans.plan import Plan
from compile_explorer.plans.settings import Settings
from compile_explorer.structure.entry_methods import entered_parts
from compile_explorer.structure.pipelines import Model
from compile_explorer.structure.selectors import misplaced_position, select_nodes, what_there_is
from compile_explorer.structure.tree import ModuleTree, Node, as_tree

_NO_RULE = -1


@dataclass(frozen=True)
class Region:
    """A module whose `forward` is compiled as a unit."""

    path: str
    node: Node
    settings: Settings


def resolve(model: Model | ModuleTree, plan: Plan) -> dict[str, Region]:
    """The plan's regions by path, in `named_modules()` order."""
    tree = as_tree(model)
    regions = regions_of(tree, require_plan(plan))
    _check_dimensions(tree, plan, regions)
    return regions


def regions_of(tree: ModuleTree, plan: Plan) -> dict[str, Region]:
    """Without a look at `dynamic=`, for asking what some of a plan's rules would do alone."""
    selected_by = _last_rules(tree, plan)
    settings = {_NO_RULE: None} | {index: rule.settings for index, rule in enumerate(plan.rules)}

    def rule_at(node: Node, inherited: int) -> int:
        return max(inherited, selected_by.get(node, _NO_RULE))

    # For each node, the rules that are the last on some path down from it. Children go first.
    rules_below: dict[Node, set[int]] = {}
    for node in reversed(tree.parents_first()):
        rules_below[node] = {
            rule_at(child, rule)
            for child in node.children.values()
            for rule in (_NO_RULE, *rules_below[child])
        }

    def is_uniform(node: Node, rule: int) -> bool:
        return all(own <= rule or settings[own] == settings[rule] for own in rules_below[node])

    wrappers = _wrappers(tree)
    regions: dict[Node, Settings] = {}
    inside_a_region: set[Node] = set()
    # Parents go first, so a module that is held twice gets the later of its parents' rules.
    passed_down: dict[Node, int] = {}
    for node in tree.parents_first():
        rule = rule_at(node, passed_down.get(node, _NO_RULE))
        chosen = settings[rule]
        if node in inside_a_region:
            inside_a_region.update(node.children.values())
        elif chosen is not None and node.has_forward and node not in wrappers and is_uniform(node, rule):
            regions[node] = chosen
            inside_a_region.update(node.children.values())
        else:
            for child in node.children.values():
                passed_down[child] = max(rule, passed_down.get(child, _NO_RULE))
    return {path: Region(path, node, regions[node]) for path, node in tree.nodes.items() if node in regions}


def require_plan(plan: object) -> Plan:
    if not isinstance(plan, Plan):
        raise PlanError(
            f"Expected a ce.Plan, but got {plan!r:.80}. "
            "Build one with ce.Plan.regional() or ce.Plan().compile(selector), or read one with ce.Plan.load."
        )
    return plan


def _check_dimensions(tree: ModuleTree, plan: Plan, regions: dict[str, Region]) -> None:
    """A selected module's names stay valid where a later rule splits it into its children."""
    for settings in {region.settings for region in regions.values() if region.settings.dimensions}:
        nodes = [region.node for region in regions.values() if region.settings == settings]
        nodes += [part for node in nodes for part in entered_parts(tree, node)]
        selected = set().union(
            *(select_nodes(tree, r.selector) for r in plan.rules if r.settings == settings)
        )
        nodes += [node.inner for node in tree.nodes.values() if node in selected and node.has_forward]
        one_of_each = {node.variant: node for node in nodes}.values()
        check_names(settings.dimensions, ((node.class_name, node.module.forward) for node in one_of_each))


def _wrappers(tree: ModuleTree) -> set[Node]:
    """Never regions: the model inside is. PEFT keeps a tuner module between its wrapper and the model."""
    outer = {node for node in tree.nodes.values() if node.wraps}
    return outer | {c for node in outer for c in node.children.values() if node.wraps in c.children.values()}


def _last_rules(tree: ModuleTree, plan: Plan) -> dict[Node, int]:
    selected_by: dict[Node, int] = {}
    for index, rule in enumerate(plan.rules):
        nodes = select_nodes(tree, rule.selector)
        if not nodes:
            remedy = (
                "It has no repeated blocks; use ce.Plan.full() or name the modules."
                if rule.selector == "@repeated"
                else misplaced_position(tree, rule.selector).text
                or "Try the selector with ce.select(model, selector)."
            )
            raise SelectorError(
                f"The selector {rule.selector!r} matches nothing in {tree.root.inner.class_name}. {remedy} "
                f"{what_there_is(tree)}"
            )
        selected_by.update(dict.fromkeys(nodes, index))
    return selected_by
