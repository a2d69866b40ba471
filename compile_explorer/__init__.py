"""Which parts of a model should be compiled, with what, and is it worth it?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from compile_explorer.errors import ExplorerError, ExplorerWarning
from compile_explorer.plans.plan import Plan
from compile_explorer.structure.repeats import find_repeats
from compile_explorer.structure.selectors import select

__all__ = [
    "ExplorerError",
    "ExplorerWarning",
    "Plan",
    "find_repeats",
    "select",
]
