"""What a custom operator, an Enum or a named tuple's class holds. They only work as themselves.

So for the length of a trial in this process, a copy takes the place of each attribute that leads to state.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any

from compile_explorer.protocol.user_code import functions_in, is_users
from compile_explorer.torch_private.measuring import operators

_CONSTRUCTORS = ("__init__", "__new__", "__new_member__", "_new_member_")


@dataclass(frozen=True)
class Slot:
    owner: str
    """As a message names it."""
    holder: Any
    attribute: str
    original: Any

    @contextmanager
    def holding(self, value: Any) -> Iterator[None]:
        setattr(self.holder, self.attribute, value)
        try:
            yield
        finally:
            setattr(self.holder, self.attribute, self.original)


def slots_of(owner: Any) -> Iterator[Slot]:
    if operators.is_definition(owner):
        for holder, name in operators.function_slots(owner):
            if _is_users_function(function := getattr(holder, name)):
                yield Slot(f"The operator {operators.name_of(owner)}", holder, name, function)
        return
    for name, value in list(vars(owner).items()):
        if name not in _CONSTRUCTORS and _is_users_function(value):
            yield Slot(f"{owner.__name__}.{name}", owner, name, value)
    for member in owner if issubclass(owner, Enum) else ():
        for name, value in list(vars(member).items()):
            if not name.endswith("_"):
                yield Slot(f"{owner.__name__}.{member.name}", member, name, value)


def _is_users_function(value: object) -> bool:
    return any(map(is_users, functions_in(value)))
