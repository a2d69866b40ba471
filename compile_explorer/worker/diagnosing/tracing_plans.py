"""A plan with the same regions and the same graphs, for which no code is generated."""

from dataclasses import replace
from typing import Any

from compile_explorer.plans.plan import Plan
from compile_explorer.plans.settings import Settings
from compile_explorer.runtime.backends import GUARD_FILTER
from compile_explorer.runtime.status import RegionStatus

_MARK = "in_place_of"
_THROUGH_AOT_AUTOGRAD = ("auto", "inductor", "aot_eager", "cudagraphs")


def only_tracing(plan: Plan) -> Plan:
    replaced: list[tuple[Any, ...]] = []

    def tracing(settings: Settings | None) -> Settings | None:
        if settings is None:
            return None
        dropped = (settings.backend, settings.mode, settings.options, settings.on_error)
        if dropped not in replaced:
            replaced.append(dropped)
        # Settings that differed must go on differing, or their regions would merge and share graphs.
        options = {_MARK: replaced.index(dropped)}
        options |= {name: value for name, value in (settings.options or {}).items() if name == GUARD_FILTER}
        backend = "aot_eager" if settings.backend in _THROUGH_AOT_AUTOGRAD else "eager"
        changes = {"backend": backend, "mode": None, "options": options, "on_error": "fallback"}
        return settings.model_copy(update=changes)

    rules = tuple(replace(rule, settings=tracing(rule.settings)) for rule in plan.rules)
    return replace(plan, rules=rules, function_settings=tracing(plan.function_settings))


def unmarked(status: RegionStatus) -> RegionStatus:
    """Without the note that the backend ignores our mark."""
    return replace(status, notes=tuple(note for note in status.notes if _MARK not in note))
