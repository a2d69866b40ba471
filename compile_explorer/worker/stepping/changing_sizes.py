"""The `dynamic=` that would have spared a trial its recompiles, from the sizes that its regions were given."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from compile_explorer.plans.plan import Plan, Rule, is_linkable
from compile_explorer.plans.regions import Region, regions_of, resolve
from compile_explorer.plans.settings import Settings
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.structure.arguments import argument_names, by_name, signature_of, tensors_in
from compile_explorer.structure.entry_methods import entered_parts
from compile_explorer.structure.selectors import select_nodes
from compile_explorer.worker.stepping.intercept import intercepting
from compile_explorer.worker.stepping.pairing import Pairing
from compile_explorer.workloads.inputs import Call

_Kind = tuple[Settings, str]
"""Regions of the same settings and variant share their graphs, so a size that differs between two counts too."""
_Changes = Mapping[_Kind, list[tuple[str, int]]]
"""Arguments, each with a dimension."""


def suggested_plan(pairing: Pairing, plan: Plan, statuses: Mapping[str, RegionStatus]) -> Plan | None:
    """None unless a size caused a recompile, and naming dimensions would change that."""
    tree = pairing.steps.tree
    regions = resolve(tree, plan)
    recompiled = {
        _kind(region)
        for path, region in regions.items()
        if region.settings.dynamic is not True and _recompiled_for_a_size(statuses[path])
    }
    if not (
        changes := recompiled and _changes(pairing, [r for r in regions.values() if _kind(r) in recompiled])
    ):
        return None
    # Names of the blocks' arguments would keep it from being linked.
    if plan.is_linked and is_linkable(plan):
        settings = next(iter(regions.values())).settings.model_copy(update={"dynamic": True})
        return replace(plan, rules=(replace(plan.rules[0], settings=settings),))

    def reached_by(rule: Rule) -> list[Region]:
        below = {node for selected in select_nodes(tree, rule.selector) for node in selected.walk()}
        return [region for region in regions.values() if region.node in below]

    each = replace(
        plan, rules=tuple(_with_dimensions(rule, reached_by(rule), changes) for rule in plan.rules)
    )
    if regions_of(tree, each).keys() == regions.keys():
        return each
    # Rules that overlap have to keep the same settings, or a region would fall apart.
    return replace(
        plan, rules=tuple(_with_dimensions(rule, regions.values(), changes) for rule in plan.rules)
    )


def _changes(pairing: Pairing, regions: list[Region]) -> _Changes:
    parts = {
        node.path: (node.module, signature_of(node.module.forward), node.variant, _kind(region))
        for region in regions
        for node in (region.node, *entered_parts(pairing.steps.tree, region.node))
    }
    sizes: dict[tuple[_Kind, str, int, object], set[int]] = defaultdict(set)

    def record(path: str, call: Call) -> None:
        _, signature, variant, kind = parts[path]
        names = argument_names(signature)
        for name, value in by_name(signature, call.args, call.kwargs).items():
            for place, tensor in tensors_in(value) if names is None or name in names else ():
                for index, size in enumerate(() if tensor.is_nested else tensor.shape):
                    if size > 1:  # Torch gives sizes 0 and 1 graphs of their own, whatever is dynamic.
                        sizes[kind, name, index, (variant, place, tensor.ndim)].add(size)

    with pairing.eager(), intercepting({path: part[0] for path, part in parts.items()}, record):
        pairing.steps.timed_pass()
    changes = defaultdict(list)
    for (kind, name, index, _), seen in sizes.items():
        if len(seen) > 1 and index not in kind[0].dimensions.get(name, ()):
            changes[kind].append((name, index))
    return changes


def _with_dimensions(rule: Rule, regions: Iterable[Region], changes: _Changes) -> Rule:
    kinds = dict.fromkeys(_kind(region) for region in regions if region.settings == rule.settings)
    if rule.settings is None or not (found := [pair for kind in kinds for pair in changes.get(kind, ())]):
        return rule
    dimensions = dict(rule.settings.dimensions)
    for name, index in found:
        dimensions[name] = [*dimensions.get(name, ()), index]
    return replace(rule, settings=Settings.of(**rule.settings.changed() | {"dynamic": dimensions}))


def _kind(region: Region) -> _Kind:
    return region.settings, region.node.variant


def _recompiled_for_a_size(status: RegionStatus) -> bool:
    guards = [recompile.guard for recompile in (*status.recompiles, status.refused) if recompile]
    return any("size mismatch" in guard or ".size()" in guard for guard in guards)
