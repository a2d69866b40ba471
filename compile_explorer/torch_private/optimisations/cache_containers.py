"""A list or dict of a KV cache, as one trace sees it: item by item, whatever each item's index is."""

import re
import zlib
from dataclasses import dataclass
from typing import Any

from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstantVariable, LazyVariableTracker, ListVariable

from compile_explorer.torch_private import current as current_module
from compile_explorer.torch_private.current import current
from compile_explorer.torch_private.dynamo.variables import is_unread, origin, peek
from compile_explorer.torch_private.optimisations.cache_bindings import Bindings, Write


class NotProven(BaseException):
    """The block does something that cannot be followed item by item. Dynamo would wrap an `Exception`."""

    def __init__(self, attribute: str) -> None:
        self.attribute = attribute


@dataclass(frozen=True)
class Number:
    """An int of the trace, and the expression that gives it in any call."""

    value: int
    expression: str


@dataclass
class _Item:
    key: Number
    variable: Any
    """None where the container has no such item."""
    is_appended: bool = False
    writes: Any = None


def is_within_item(expression: str) -> bool:
    return re.search(r"\.current\.call\.own_(?!length_)\w+", expression) is not None


class Names:
    """Gives Dynamo values that it finds on the call's record, where `bindings` puts them in later calls."""

    def __init__(self, translator: Any) -> None:
        self.bindings = Bindings()
        self.values: dict[str, Any] = {}
        """By Dynamo's expression for each."""
        module = translator.import_source(current_module.__name__)
        self.record = AttrSource(AttrSource(module, "current"), "call")

    def source(self, label: str, expression: str, value: Any) -> Any:
        # Dynamo keeps the history of shapes by name, so the same expression always gets the same one.
        name = f"own_{label}_{zlib.crc32(expression.encode()):08x}"
        self.bindings.define(name, expression)
        setattr(current.call, name, value)
        source = AttrSource(self.record, name)
        self.values[source.name] = value
        return source

    def variable(self, label: str, expression: str, value: Any) -> Any:
        return LazyVariableTracker.create(value, self.source(label, expression, value))

    def number(self, variable: Any) -> Number | None:
        value = peek(variable)
        if type(value) is not int:
            return None
        if not is_unread(variable):
            return Number(value, str(value)) if isinstance(variable, ConstantVariable) else None
        if not (expression := origin(variable)):
            return None
        self.bindings.assume(f"type({expression}) is int")
        return Number(value, expression)

    def compare(self, left: Number, operator: str, right: Number) -> bool:
        """The graph then depends on the outcome, and not on the numbers."""
        holds = bool(eval(f"{left.value} {operator} {right.value}"))
        self.bindings.assume(f"{'' if holds else 'not '}{left.expression} {operator} {right.expression}")
        return holds


class Container:
    """Dynamo never sees the container itself, so it has no guard on its length or on an item's position."""

    def __init__(self, names: Names, attribute: str, expression: str, value: Any) -> None:
        self.attribute = attribute
        self.expression = expression
        self.value = value
        self._names = names
        self._items: list[_Item] = []
        names.bindings.assume(f"type({expression}) is {type(value).__name__}")

    def length(self) -> Any:
        if type(self.value) is dict and any(item.writes is not None for item in self._items):
            raise NotProven(self.attribute)
        length = self._length()
        return self._names.variable("length", length.expression, length.value)

    def get(self, key: Any) -> Any:
        """The item's variable, or None."""
        return self._item(key).variable

    def set(self, translator: Any, key: Any, variable: Any) -> None:
        item = self._item(key)
        if item.variable is None and type(self.value) is list:
            raise NotProven(self.attribute)
        self._write(translator, item, variable)

    def append(self, translator: Any, variable: Any) -> None:
        if any(item.is_appended or item.variable is None for item in self._items):
            raise NotProven(self.attribute)
        self._items.append(_Item(self._length(), None, is_appended=True))
        self._write(translator, self._items[-1], variable)

    def _length(self) -> Number:
        added = sum(item.is_appended for item in self._items)
        return Number(len(self.value) + added, f"len({self.expression}) + {added}")

    def _item(self, variable: Any) -> _Item:
        names, key = self._names, self._names.number(variable)
        if key is None:
            raise NotProven(self.attribute)
        if type(self.value) is list and names.compare(key, "<", Number(0, "0")):
            length = self._length()
            key = Number(length.value + key.value, f"{length.expression} + {key.expression}")
        for item in self._items:
            if key == item.key or names.compare(key, "==", item.key):
                return item
        keys = f"range(len({self.expression}))" if type(self.value) is list else self.expression
        is_there = key.value in (range(len(self.value)) if type(self.value) is list else self.value)
        names.bindings.assume(f"{key.expression} {'in' if is_there else 'not in'} {keys}")
        found = None
        if is_there:
            label = self.attribute if self.attribute.isidentifier() else "item"
            found = names.variable(label, f"{self.expression}[{key.expression}]", self.value[key.value])
        self._items.append(_Item(key, found))
        return self._items[-1]

    def _write(self, translator: Any, item: _Item, variable: Any) -> None:
        # Inside `torch.cond` or a checkpoint, Dynamo may take side effects back.
        if translator.output.current_tracer is not translator.output.root_tracer:
            raise NotProven(self.attribute)
        if item.writes is None:
            write = Write(self.value, item.key.value, item.is_appended)
            expression = f"Write({self.expression}, {item.key.expression}, {item.is_appended})"
            as_list = ListVariable([], source=self._names.source("write", expression, write))
            item.writes = translator.output.side_effects.track_mutable(write, as_list)
        item.writes.call_method(translator, "append", [variable], {})
        item.variable = variable
