"""Looking at a value while Dynamo traces, without making the graph depend on it."""

from typing import Any


def is_unread(variable: Any) -> bool:
    """Dynamo guards on a value only once the traced code has used it."""
    # `isinstance`, and any attribute that the instance lacks, would count as a use.
    return hasattr(type(variable), "peek_value") and not variable.is_realized()


def peek(variable: Any) -> Any:
    return variable.peek_value() if is_unread(variable) else vars(variable.unwrap()).get("value")


def origin(variable: Any) -> str | None:
    """The expression, over the frame's locals `L` and globals `G`, that gives an unread variable's value."""
    source = getattr(variable._cache, "source", None)  # A computed value has none.
    return source.name if source else None
