"""Turning clicks into plans whose rules a person might have written."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import groupby, pairwise
from typing import Any

from compile_explorer.errors import PlanError, did_you_mean
from compile_explorer.plans.plan import Plan, Rule, named_plan, with_rules
from compile_explorer.plans.presets import PRESETS
from compile_explorer.plans.regions import Region, regions_of, resolve
from compile_explorer.plans.settings import Settings
from compile_explorer.structure.repeats import repeated_nodes, rest_nodes
from compile_explorer.structure.selector_syntax import is_plain
from compile_explorer.structure.selectors import select_nodes
from compile_explorer.structure.tree import Node, join
from compile_explorer.ui.model.outline import Outline

_Rules = tuple[Rule, ...]
BACKENDS_OWN = {"mode": None, "options": None}
"""These settings belong to one backend, and are cleared when it goes."""


def preset_plan(outline: Outline, name: str, regions: Iterable[Region]) -> Plan:
    """The preset, with the settings that `regions` use throughout."""
    if name not in PRESETS:
        raise PlanError(f"There is no preset {name!r}. {did_you_mean(str(name), PRESETS)}")
    selectors = [s for s in PRESETS[name].selectors if s != "@rest" or rest_nodes(outline.tree)]
    shared = shared_settings(region.settings for region in regions)
    if "backend" not in shared:
        shared |= BACKENDS_OWN
    if PRESETS[name].is_linked:
        # Names of the blocks' arguments would keep it from being linked.
        unnamed = {"dynamic": None} if Settings.of(**shared).dimensions else {}
        return named_plan(name, Settings.of(**shared | unnamed))
    plan = Plan(tuple(Rule(selector, Settings.of(**shared)) for selector in selectors))
    if isinstance(shared.get("dynamic"), dict):
        try:
            resolve(outline.tree, plan)
        except PlanError:  # Its names are those of other modules' arguments.
            return Plan(tuple(Rule(s, Settings.of(**shared | {"dynamic": None})) for s in selectors))
    return plan


def shared_settings(held: Iterable[Settings]) -> dict[str, Any]:
    """The values on which all of these agree. With none, the defaults."""
    first, *others = list(dict.fromkeys(held)) or [Settings()]
    return {name: value for name, value in first if all(getattr(other, name) == value for other in others)}


def regions_at(regions: Mapping[str, Region], nodes: Iterable[Node], outline: Outline) -> list[Region]:
    """The regions that these modules are, hold, or lie in."""
    nodes = set(nodes)
    related = {below for node in nodes for below in node.walk()}
    above = (outline.rows[index] for index in outline.above(outline.row_of[node] for node in nodes))
    related.update(row.nodes[0] for row in above if not row.is_group)
    return [region for region in regions.values() if region.node in related]


def effect_of(outline: Outline, rules: _Rules) -> dict[Node, Settings]:
    return {region.node: region.settings for region in regions_of(outline.tree, Plan(rules)).values()}


def idle_rules(outline: Outline, plan: Plan) -> list[bool]:
    """For each rule, whether the plan would compile the same without it."""
    rules, whole = plan.rules, effect_of(outline, plan.rules)
    return [effect_of(outline, rules[:at] + rules[at + 1 :]) == whole for at in range(len(rules))]


def with_rule(outline: Outline, plan: Plan, rule: Rule) -> Plan:
    """The shortest way found to write `plan` followed by `rule`."""

    effect = cache(partial(effect_of, outline))

    def without_idle_rules(rules: _Rules) -> _Rules:
        index = 0
        while index < len(rules):
            fewer = rules[:index] + rules[index + 1 :]
            rules, index = (fewer, index) if effect(fewer) == wanted else (rules, index + 1)
        return rules

    wanted = effect((*plan.rules, rule))
    candidates = [
        (*plan.rules, rule),
        *(r for r in _rewritten(outline, plan.rules, rule) if effect(r) == wanted),
    ]
    best = min(
        map(without_idle_rules, candidates), key=lambda r: (len(r), sum(len(str(x.selector)) for x in r))
    )
    return with_rules(plan, best)


def describe(outline: Outline, nodes: set[Node]) -> str | tuple[str, ...]:
    """A short selector for exactly these modules."""
    tree = outline.tree
    if nodes == {tree.root.inner}:
        return "@root"
    if len(nodes) > 1 and nodes == repeated_nodes(tree):
        return "@repeated"
    ordered = sorted(nodes, key=outline.row_of.__getitem__)
    if all(node.path and is_plain(node.path) for node in nodes):
        text = ", ".join(_terms(outline, ordered))
        if select_nodes(tree, text) == nodes:
            return text
    return tuple(node.path for node in ordered)


def _rewritten(outline: Outline, rules: _Rules, new: Rule) -> Iterator[_Rules]:
    """`new` folded into the rules that earlier clicks made. A selector that was typed stays as typed."""

    def clicked(rule: Rule) -> set[Node] | None:
        nodes = select_nodes(outline.tree, rule.selector)
        is_keyword = isinstance(rule.selector, str) and rule.selector.startswith("@")
        return nodes if not is_keyword and describe(outline, nodes) == rule.selector else None

    if (changed := clicked(new)) is None:
        return
    kept, merged = [], False
    for rule in rules:
        nodes = clicked(rule)
        if nodes is None:
            kept.append(rule)
            continue
        joins = rule.settings == new.settings
        merged |= joins
        if remaining := nodes | changed if joins else nodes - changed:
            kept.append(Rule(describe(outline, remaining), rule.settings))
    if merged:
        yield tuple(kept)
    yield (*kept, new)


def _terms(outline: Outline, nodes: list[Node]) -> Iterator[str]:
    """Modules at the same place in several blocks of one parent become one term."""
    places: dict[tuple[str, str | None], list[str]] = defaultdict(list)
    for node in nodes:
        index = outline.row_of[node]
        blocks = [row for i in (index, *outline.ancestors(index)) if (row := outline.rows[i]).is_member]
        if blocks:
            holder, _, name = blocks[-1].path.rpartition(".")
            places[holder, node.path.removeprefix(blocks[-1].path)].append(name)
        else:
            places[node.path, None] = []
    for (holder, inside), chosen in places.items():
        if inside is None:
            yield holder
            continue
        names = list(outline.tree.nodes[holder].children)
        wanted = set(chosen)
        for run in _runs([position for position, name in enumerate(names) if name in wanted]):
            yield _siblings(holder, names, run) + inside


def _runs(positions: list[int]) -> list[range]:
    steps = {after - before for before, after in pairwise(positions)}
    if len(positions) > 2 and len(steps) == 1:
        return [range(positions[0], positions[-1] + 1, steps.pop())]
    runs = [list(run) for _, run in groupby(enumerate(positions), lambda pair: pair[1] - pair[0])]
    return [range(run[0][1], run[-1][1] + 1) for run in runs]


def _siblings(holder: str, names: list[str], run: range) -> str:
    if len(run) == 1:
        return join(holder, names[run.start])
    if len(run) == len(names):
        return join(holder, "*")
    stop = "" if run[-1] + run.step >= len(names) else run.stop
    return f"{holder}[{run.start or ''}:{stop}{f':{run.step}' if run.step > 1 else ''}]"
