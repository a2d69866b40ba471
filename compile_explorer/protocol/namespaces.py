"""New modules for the globals of functions that were copied, such as a notebook's.

Dynamo reads a function's globals from the module of their `__name__`. The worker's `__main__` has none of them, and
the user's own has the originals.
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
        self._basics = basics_of(source)

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_namespace, (self._basics,)


def basics_of(source: dict[str, Any]) -> dict[str, Any]:
    return {key: source[key] for key in ("__package__", "__path__", "__file__") if key in source}


def new_namespace(basics: dict[str, Any]) -> ModuleType:
    module = ModuleType(f"compile_explorer_globals_{next(_numbers)}")
    vars(module).update(basics)
    sys.modules[module.__name__] = module
    return module


def forget_namespace(module: ModuleType) -> None:
    """One of those globals may be the last model."""
    del sys.modules[module.__name__]
    # Dynamo never lets go of a module. The names stay, since it deletes its own when their code is collected.
    vars(module).update(dict.fromkeys(vars(module).keys() - {"__name__"}))


def forget_namespaces() -> None:
    """Those that were unpickled."""
    while _made:
        forget_namespace(_made.pop())


def _new_namespace(basics: dict[str, Any]) -> dict[str, Any]:
    _made.append(new_namespace(basics))
    return vars(_made[-1])
