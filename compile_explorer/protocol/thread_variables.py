"""Copies of variables that have a value for each thread: `threading.local` and `ContextVar`."""

import gc
import threading
from contextvars import ContextVar
from typing import Any

from compile_explorer.protocol.uncopied import Refusals


def reduce_context_variable(variable: ContextVar[Any]) -> tuple[Any, ...]:
    """The present value becomes the copy's default."""
    try:
        return _new_context_variable, (variable.name, variable.get())
    except LookupError:
        return _new_context_variable, (variable.name,)


def values_by_thread(local: threading.local) -> list[dict[str, Any]]:
    """Python shows those of other threads only to the garbage collector."""
    tables = (part for part in gc.get_referents(local) if type(part) is dict)
    return [values for table in tables for values in list(table.values()) if type(values) is dict and values]


def ambiguous_local(local: threading.local, name: str, refusals: Refusals) -> threading.local:
    """An empty one, which refuses the trial if that reads what several threads have set."""
    known = {attribute for values in values_by_thread(local) for attribute in values}

    class Local(threading.local):
        def __getattr__(self, attribute: str) -> Any:
            if attribute not in known:
                raise AttributeError(attribute)
            refusals.refuse(
                f"The trial reads {name}.{attribute}, which several threads have set, and runs on a thread of "
                "its own. Set it inside the step that you measure."
            )

    return Local()


def fill_local(local: threading.local, values: dict[str, Any]) -> None:
    vars(local).update(values)


def _new_context_variable(name: str, *default: Any) -> ContextVar[Any]:
    return ContextVar(name, default=default[0]) if default else ContextVar(name)
