"""Whether results were measured on one model, and under the same settings."""

from collections.abc import Mapping
from itertools import combinations

from compile_explorer.results.result import Result
from compile_explorer.workloads.environment import differences

_MOST_DIFFERENCES = 8


def why_incomparable(results: Mapping[str, Result]) -> str | None:
    if len(workloads := {result.workload for result in results.values()}) > 1:
        return f"These results are of different workloads, so their times cannot be compared: {sorted(workloads)}."
    for (name, one), (other_name, other) in combinations(results.items(), 2):
        if how := how_models_differ(one, other):
            return (
                f"These results are of different models, so their times cannot be compared: {name!r} has "
                f"{how[0]}, and {other_name!r} has {how[1]}."
            )
    return None


def how_models_differ(one: Result, other: Result) -> tuple[str, str] | None:
    """What each has. None unless they are known to differ: a file of an earlier release does not name its model."""
    if one.model and other.model:
        return None if one.model == other.model else (str(one.model), str(other.model))
    if one.environment.dtype != other.environment.dtype:
        return f"{one.environment.dtype} weights", f"{other.environment.dtype} weights"
    if one.plan == other.plan and (odd := sorted(one.regions.keys() ^ other.regions.keys())):
        has, lacks = f"the region {odd[0]!r}", "no such region under the same plan"
        return (has, lacks) if odd[0] in one.regions else (lacks, has)
    return None


def caveats(results: Mapping[str, Result]) -> list[str]:
    """What else than their plans may explain a difference between them."""
    if len(results) < 2:
        return []
    found = []
    if unknown := [name for name, r in results.items() if r.model is None or r.environment.settings is None]:
        found.append(
            f"No model and no settings are on record for {', '.join(unknown)}, so these may differ. "
            "Measure again to be sure."
        )
    # Each against the first whose settings are known, since unknown ones differ from none.
    first, *others = sorted(results, key=lambda name: results[name].environment.settings is None)
    for name in others:
        changes = differences(results[first].environment, results[name].environment)
        if listed := [f"{key} is {new}, not {old}" for key, (old, new) in changes.items()]:
            more = f"; and {len(listed) - _MOST_DIFFERENCES} more" * (len(listed) > _MOST_DIFFERENCES)
            shown = "; ".join(listed[:_MOST_DIFFERENCES])
            found.append(f"{name} was measured under other conditions than {first}: {shown}{more}.")
    return found
