"""A plan with the same regions and the same graphs, for which no code is generated."""

from typing import Any

from compile_explorer.plans.plan import Plan, with_each_settings
from compile_explorer.plans.settings import Settings
from compile_explorer.runtime.backends import GUARD_FILTER, IN_PLACE_OF

_THROUGH_AOT_AUTOGRAD = ("auto", "inductor", "aot_eager", "cudagraphs")


def only_tracing(plan: Plan) -> Plan:
    return with_each_settings(plan, _tracing)


def _tracing(settings: Settings) -> Settings:
    # Settings that differed must go on differing, or their regions would merge and share graphs.
    options: dict[str, Any] = {IN_PLACE_OF: settings}
    options |= {name: value for name, value in (settings.options or {}).items() if name == GUARD_FILTER}
    backend = "aot_eager" if settings.backend in _THROUGH_AOT_AUTOGRAD else "eager"
    changes = {"backend": backend, "mode": None, "options": options, "on_error": "fallback"}
    return settings.model_copy(update=changes)
