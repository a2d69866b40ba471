"""Values as Python source. Users' text only ever reaches code through here."""

import math
from typing import Any


def literal(value: Any) -> str:
    """Like `repr`, with double quotes as formatters write them. Other objects are given by name."""
    if isinstance(value, str):
        text = str.__repr__(value)
        return text if '"' in value or "'" in value else f'"{text[1:-1]}"'
    if isinstance(value, float) and math.isinf(value):
        return "1e999" if value > 0 else "-1e999"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(literal, value))) + "}" if value else "set()"
    name = getattr(value, "__name__", "")
    return name if callable(value) and name.isidentifier() else repr(value)


def keywords(values: dict[str, Any]) -> list[str]:
    return [f"{name}={literal(value)}" for name, value in values.items()]
