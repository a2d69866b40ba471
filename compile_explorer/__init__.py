"""Which parts of a model should be compiled, with what, and is it worth it?"""

import random
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from compile_explorer.errors import ExplorerError, ExplorerWarning
from compile_explorer.plans.plan import Plan
from compile_explorer.structure.repeats import find_repeats
from compile_explorer.structure.selectors import select

if TYPE_CHECKING:
    from compile_explorer import recipes
    from compile_explorer.protocol.compiled_copy import compiled_copy
    from compile_explorer.results.comparison import Comparison
    from compile_explorer.results.difference import diff
    from compile_explorer.results.result import Result
    from compile_explorer.runtime.apply import applied_to, apply
    from compile_explorer.runtime.backends import backends
    from compile_explorer.runtime.functions import compile_function
    from compile_explorer.trials.blame import blame
    from compile_explorer.trials.check import check
    from compile_explorer.trials.compare import compare
    from compile_explorer.trials.measure import measure
    from compile_explorer.trials.nsys import nsys_command
    from compile_explorer.trials.profile import profile
    from compile_explorer.trials.tune import tune
    from compile_explorer.ui.explorer.opening import explore
    from compile_explorer.ui.monitor.monitor import monitor
    from compile_explorer.workloads.workload import Workload

__version__ = "0.2.0"

# Imported on first use: Dynamo and the widgets each take seconds to load.
_HOMES = {
    "Comparison": "results.comparison",
    "Result": "results.result",
    "Workload": "workloads.workload",
    "applied_to": "runtime.apply",
    "apply": "runtime.apply",
    "backends": "runtime.backends",
    "blame": "trials.blame",
    "check": "trials.check",
    "compare": "trials.compare",
    "compile_function": "runtime.functions",
    "compiled_copy": "protocol.compiled_copy",
    "diff": "results.difference",
    "explore": "ui.explorer.opening",
    "measure": "trials.measure",
    "monitor": "ui.monitor.monitor",
    "nsys_command": "trials.nsys",
    "profile": "trials.profile",
    "tune": "trials.tune",
}

__all__ = [
    "Comparison",
    "ExplorerError",
    "ExplorerWarning",
    "Plan",
    "Result",
    "Workload",
    "applied_to",
    "apply",
    "backends",
    "blame",
    "check",
    "compare",
    "compile_function",
    "compiled_copy",
    "diff",
    "explore",
    "find_repeats",
    "measure",
    "monitor",
    "nsys_command",
    "profile",
    "recipes",
    "select",
    "tune",
]


def __getattr__(name: str) -> Any:
    if name == "recipes":
        return _imported("recipes")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_imported(_HOMES[name]), name)


def _imported(module: str) -> Any:
    """Some libraries draw from `random` as they are imported, in the middle of the user's run."""
    if f"{__name__}.{module}" in sys.modules:
        return import_module(f"{__name__}.{module}")
    state = random.getstate()
    try:
        return import_module(f"{__name__}.{module}")
    finally:
        random.setstate(state)


def __dir__() -> list[str]:
    return __all__
