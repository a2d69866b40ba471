"""The `dynamic=` that would have spared a trial its recompiles, from the sizes that its regions were given."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from compile_explorer.plans.dimensions import Dimensions
from compile_explorer.plans.plan import Plan
from compile_explorer.plans.regions import resolve
from compile_explorer.plans.settings import Settings
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.structure.arguments import argument_names, by_name, signature_of, tensors_in
from compile_explorer.structure.entrances import entered_parts
from compile_explorer.worker.stepping.batch_log import is_at_limit
from compile_explorer.worker.stepping.intercept import intercepting
from compile_explorer.worker.stepping.pairing import Pairing
from compile_explorer.workloads.inputs import Call


def suggested_plan(pairing: Pairing, plan: Plan, statuses: Mapping[str, RegionStatus]) -> Plan | None:
    """None unless a size caused a recompile, and naming dimensions would change that."""
    regions = resolve(pairing.steps.tree, plan)
    affected = {
        (region.settings, region.node.variant)
        for path, region in regions.items()
        if region.settings.dynamic is not True and _was_upset_by_a_size(statuses[path])
    }
    parts = {
        node.path: (node, region.settings)
        for region in regions.values()
        if (region.settings, region.node.variant) in affected
        for node in (region.node, *entered_parts(pairing.steps.tree, region.node))
    }
    if not parts:
        return None
    signatures = {path: signature_of(node.module.forward) for path, (node, _) in parts.items()}
    # Alike regions share their graphs, so a size that differs between two of them counts too.
    sizes: dict[tuple[Settings, str, int, object], set[int]] = defaultdict(set)

    def record(path: str, call: Call) -> AbstractContextManager[None]:
        (node, settings), names = parts[path], argument_names(signatures[path])
        for name, value in by_name(signatures[path], call.args, call.kwargs).items():
            for place, tensor in tensors_in(value) if names is None or name in names else ():
                for index, size in enumerate(() if tensor.is_nested else tensor.shape):
                    if size > 1:  # Torch gives sizes 0 and 1 graphs of their own, whatever is dynamic.
                        sizes[settings, name, index, (node.variant, place, tensor.ndim)].add(size)
        return nullcontext()

    with pairing.eager(), intercepting({path: node.module for path, (node, _) in parts.items()}, record):
        pairing.steps.timed_pass()
    wanted: dict[Settings, Dimensions] = {}
    for (settings, name, index, _), seen in sizes.items():
        if len(seen) > 1 and index not in settings.dimensions.get(name, ()):
            dimensions = wanted.setdefault(settings, dict(settings.dimensions))
            dimensions[name] = [*dimensions.get(name, ()), index]
    changed = {old: Settings.of(**old.changed() | {"dynamic": new}) for old, new in wanted.items()}
    rules = tuple(
        replace(r, settings=changed[r.settings]) if r.settings in changed else r for r in plan.rules
    )
    return replace(plan, rules=rules) if changed else None


def _was_upset_by_a_size(status: RegionStatus) -> bool:
    guards = [recompile.guard for recompile in status.recompiles] + [status.reason] * is_at_limit(status)
    return any("size mismatch" in guard or ".size()" in guard for guard in guards)
