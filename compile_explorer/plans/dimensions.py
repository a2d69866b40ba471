"""`dynamic={"x": [0]}`: reading it, and checking its names against what it compiles."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from compile_explorer.errors import PlanError, did_you_mean
from compile_explorer.structure.arguments import argument_names, signature_of

Dimensions = dict[str, list[int]]
"""By the name of an argument."""

_MOST_DIMENSIONS = 64
"""No tensor has more."""


def read_dimensions(given: Mapping[Any, Any]) -> Dimensions | None:
    """In one form, so that equal settings compare equal. Raises `ValueError`."""
    found = {}
    for name, value in given.items():
        numbers = list(value) if isinstance(value, list | tuple | set | range) else [value]
        if not isinstance(name, str) or not name:
            raise ValueError(f"{name!r:.40} is no name of an argument")
        if not numbers or not all(
            type(n) is int and -_MOST_DIMENSIONS <= n < _MOST_DIMENSIONS for n in numbers
        ):
            raise ValueError(f"give the dimensions of {name!r:.40} by their numbers, such as [0, 1]")
        found[name] = sorted(set(numbers))
    return found or None


def check_names(dimensions: Dimensions, functions: Iterable[tuple[str, Callable[..., Any]]]) -> None:
    """Each name must be an argument of one of the functions, which come with what to call them."""
    taken: dict[str, dict[str, None]] = {}
    for title, function in functions:
        if (names := argument_names(signature_of(function))) is None:
            return
        taken.setdefault(title, {}).update(dict.fromkeys(names))
    known = {name: None for names in taken.values() for name in names}
    for name in dimensions:
        if name not in known:
            each = "; ".join(f"{title} takes {', '.join(names) or 'none'}" for title, names in taken.items())
            raise PlanError(
                f"dynamic= names {name!r:.80}, but nothing that it compiles has that argument. "
                f"{did_you_mean(name, known)} {each:.1000}."
            )
