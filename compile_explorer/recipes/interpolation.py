"""The part of OmegaConf's `${...}` that compile sections use, read without running any resolver."""

import os
import re
from collections.abc import Mapping
from enum import Enum
from typing import Any

from compile_explorer.files import MAX_NESTING
from compile_explorer.formats.yaml_text import Tagged, parse_yaml
from compile_explorer.recipes.entries import Location, entry, is_list, keys_of

MAX_EXPANSION = 100_000
"""Values and characters that one entry may grow to."""


class Interpolator:
    """Turns one entry into plain data. Raises `ValueError` with the cause where it cannot."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._budget = MAX_EXPANSION

    def plain(self, value: Any, location: Location, depth: int = 0) -> Any:
        self._budget -= 1 + (len(value) if isinstance(value, str) else 0)
        if depth > MAX_NESTING:
            raise ValueError(f"it refers to itself, or is nested past the limit of {MAX_NESTING} levels")
        if self._budget < 0:
            raise ValueError(f"it grows past the limit of {MAX_EXPANSION:,} values and characters")
        if isinstance(value, Tagged):
            raise ValueError(f"the YAML tag {value.tag} is never evaluated. Write the value itself")
        if isinstance(value, Enum):
            return value.value
        if isinstance(value, str):
            return self._expand(value, location, depth) if "${" in value else value
        if isinstance(value, Mapping):
            return {key: self.plain(value[key], (*location, str(key)), depth + 1) for key in value}
        if is_list(value):
            items = [self.plain(item, (*location, str(i)), depth + 1) for i, item in enumerate(value)]
            return tuple(items) if isinstance(value, tuple) else items
        return value

    def _expand(self, text: str, location: Location, depth: int) -> Any:
        opened: list[list[Any]] = [[]]
        for token in filter(None, re.split(r"(\$\{|\})", text.strip())):
            if token == "${":
                opened.append([])
            elif token == "}" and len(opened) > 1:
                expression = _joined(opened.pop())
                opened[-1].append(self._evaluate(expression, location, depth + 1))
            else:
                opened[-1].append(token)
        if len(opened) > 1:
            raise ValueError("a '${' is never closed")
        return opened[0][0] if len(opened[0]) == 1 else _joined(opened[0])

    def _evaluate(self, expression: str, location: Location, depth: int) -> Any:
        resolver, has_resolver, arguments = (part.strip() for part in expression.partition(":"))
        if not has_resolver:
            return self._follow(resolver, location, depth)
        if resolver == "oc.decode":
            decoded = parse_yaml(arguments.strip("'\""), "The argument of oc.decode")
            return decoded if isinstance(decoded, str) else self.plain(decoded, location, depth)
        if resolver not in ("oc.env", "env"):
            raise ValueError(f"the resolver {resolver!r} is never run. Use oc.env, or write the value itself")
        name, has_default, default = (part.strip().strip("'\"") for part in arguments.partition(","))
        if name not in os.environ and not has_default:
            raise ValueError(f"the environment variable {name} is not set. Set it, or give a default")
        return os.environ.get(name, None if default == "null" else default)

    def _follow(self, reference: str, location: Location, depth: int) -> Any:
        names = reference.lstrip(".")
        dots = len(reference) - len(names)
        target = (*(location[:-dots] if dots else ()), *re.findall(r"[^.\[\]]+", names))
        value = self._config
        for name in target:
            keys = {str(key): key for key in keys_of(value, [name])}
            if name not in keys:
                raise ValueError(f"the configuration has no {'.'.join(target)!r}. Load the whole of it")
            value = entry(value, keys[name])
        return self.plain(value, target, depth)


def _joined(parts: list[Any]) -> str:
    return "".join("null" if part is None else str(part) for part in parts)
