"""A home in the worker for the globals of functions that were pickled by value, such as a notebook's.

Dynamo reads a function's globals from the module of their `__name__`. The worker's `__main__` has none of them.
"""

import itertools
import sys
from types import ModuleType
from typing import Any

_numbers = itertools.count(1)
_made: list[ModuleType] = []


class Namespace:
    """Unpickles as the dictionary of a new module, which cloudpickle then fills."""

    def __init__(self, source: dict[str, Any]) -> None:
        self._basics = {key: source[key] for key in ("__package__", "__path__", "__file__") if key in source}

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_namespace, (self._basics,)


def forget_namespaces() -> None:
    """One of those globals may be the last model."""
    while _made:
        module = _made.pop()
        del sys.modules[module.__name__]
        vars(module).clear()  # Dynamo never lets go of a module.


def _new_namespace(basics: dict[str, Any]) -> dict[str, Any]:
    module = ModuleType(f"compile_explorer_globals_{next(_numbers)}")
    vars(module).update(basics)
    sys.modules[module.__name__] = module
    _made.append(module)
    return vars(module)
