"""What a trial gets in place of an object that cannot be copied. It runs for as long as it leaves that alone."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from compile_explorer.errors import WorkloadError

_OPERATORS = (
    *("__call__", "__iter__", "__next__", "__enter__", "__exit__"),
    *("__len__", "__contains__", "__getitem__", "__setitem__", "__delitem__", "__array__", "__fspath__"),
)


class Refusals:
    """The step may catch an error and go another way, so the first is kept for the end of the job."""

    def __init__(self) -> None:
        self.first: str | None = None

    def refuse(self, message: str) -> NoReturn:
        self.first = self.first or message
        raise WorkloadError(message)


def placeholder(original: object, name: str, refusals: Refusals) -> Any:
    """It has the attributes that `original` has, and refuses the trial when one is used."""
    kind = type(original)
    remedy = (
        "Take some batches from it first, and pass them as batches=[...]."
        if issubclass(kind, Iterator) and not hasattr(kind, "write")
        else "Leave it out of the step that you measure, or create it inside that step."
    )
    message = (
        f"The trial uses {name} ({kind.__name__}), which cannot be copied, and a trial never runs on your own "
        f"objects. {remedy}"
    )

    def refuse(*_: Any, **__: Any) -> NoReturn:
        refusals.refuse(message)

    def attribute(_: object, wanted: str) -> Callable[..., NoReturn]:
        if wanted.startswith("__") and wanted.endswith("__"):
            raise AttributeError(wanted)
        if not hasattr(kind, "__getattr__"):
            inspect.getattr_static(original, wanted)
        return refuse if inspect.isroutine(inspect.getattr_static(kind, wanted, None)) else refuse()

    members: dict[str, Any] = {operator: refuse for operator in _OPERATORS if hasattr(kind, operator)}
    members |= {"__slots__": (), "__getattr__": attribute, "__setattr__": refuse}
    members |= {"__copy__": lambda self: self, "__deepcopy__": lambda self, memo: self}
    # An error from code that wanted the real type then names the object too.
    return type(f"uncopied {kind.__name__} {name}", (), members)()
