"""Guards on whether two names hold one object, for code that asks, as in `self is self.stack[-1]`.

Dynamo answers while it traces, and guards only on some of the answers that were yes. Alike layers that share a graph
would all get the first one's.
This can go when Dynamo guards on both answers.
"""

import dis
import enum
import operator
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

from torch import nn
from torch._dynamo import variables as kinds
from torch._dynamo.guards import install_guard
from torch._dynamo.source import is_from_global_source, is_from_local_source
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.builder import VariableBuilder
from torch._guards import Guard, Source

from compile_explorer.torch_private.dynamo.variables import is_unread

Variable = Any

NAMES = (
    "torch._dynamo.guards:GuardBuilder.add_python_lambda_leaf_guard_to_root",
    "torch._dynamo.symbolic_convert:InstructionTranslatorBase.dispatch_table",
    "torch._dynamo.symbolic_convert:InstructionTranslatorBase._load_attr",
    "torch._dynamo.symbolic_convert:InstructionTranslatorBase.call_function",
    "torch._dynamo.variables:LazyVariableTracker.peek_value",
)
_COMPARING_METHODS = ("__contains__", "__eq__", "__ne__", "count", "index", "remove")
_COMPARING_FUNCTIONS = (
    *(operator.is_, operator.is_not, operator.eq, operator.ne),
    *(operator.contains, operator.countOf, operator.indexOf),
)
# Dynamo guards on which one it is, or Python makes a new one for each use.
_NEEDS_NO_GUARD = (type, enum.Enum, types.ModuleType, types.MethodType, types.BuiltinFunctionType)


class Found(NamedTuple):
    source: Source
    identity: int


def same_objects(builder: Any, guard: Guard, found: list[Found]) -> None:
    """Builds the guard that those of `found` are one object that were, and no others."""
    first: dict[int, str] = {}
    checks = []
    for name, identity in {source.name: identity for source, identity in found}.items():
        if first.setdefault(identity, name) != name:
            checks.append(f"{name} is {first[identity]}")
    if len(first) == 2:
        checks.append(" is not ".join(first.values()))
    elif len(first) > 2:
        checks.append(f"len(set(map(id, ({', '.join(first.values())})))) == {len(first)}")
    if checks:
        builder.add_python_lambda_leaf_guard_to_root(checks, checks)


def found_by(guard: Guard) -> list[Found] | None:
    """What a guard of this module compares. None for any other guard."""
    make = guard.create_fn
    return make.keywords["found"] if isinstance(make, partial) and make.func is same_objects else None


def guard_on(found: list[Found]) -> Guard:
    """The list may grow until the trace ends."""
    return Guard(found[0].source, partial(same_objects, found=found))


class Objects:
    """Those that one attempt of Dynamo's has read."""

    def __init__(self) -> None:
        self._read: dict[int, tuple[Source, Any, Variable]] = {}
        """By the id of the variable, and also of the object."""
        self._aliases: set[tuple[str, str]] = set()
        self.comparing_methods: dict[int, tuple[Variable, Variable]] = {}
        """Each with its owner, by id."""

    def saw_read(self, source: Source, value: Any, variable: Variable) -> None:
        if is_unread(variable) or _is_constant(variable) or isinstance(value, _NEEDS_NO_GUARD):
            return
        if not (is_from_local_source(source) or is_from_global_source(source)):
            return
        first, _, _ = entry = self._read.setdefault(_key(variable), (source, value, variable))
        self._read.setdefault(id(value), entry)
        # Dynamo has one variable for both names, and a guard on that only if both are local or both global.
        is_mixed = is_from_local_source(first) != is_from_local_source(source)
        if is_mixed and (source.name, first.name) not in self._aliases:
            self._aliases.add((source.name, first.name))
            install_guard(guard_on([Found(source, id(value)), Found(first, id(value))]))

    def find(self, variable: Variable) -> Found | None:
        entry = self._read.get(_key(variable))
        return entry and Found(entry[0], id(entry[1]))

    def saw_compared(self, operands: list[Variable], *, by_items: bool) -> None:
        if any(is_unread(each) or _is_constant(each) for each in operands):
            return
        keys = [_key(each) for each in (_with_items(operands) if by_items else operands)]
        entries = [self._read[key] for key in keys if key in self._read]
        for _, value, _ in entries[:] if by_items else ():
            children = map(id, value._modules.values()) if isinstance(value, nn.Module) else ()
            entries += [self._read[child] for child in children if child in self._read]
        by_type: dict[type, dict[str, Found]] = defaultdict(dict)
        for source, value, _ in entries:
            if not (by_items and type(value) in (list, tuple, dict, set)):
                by_type[type(value)][source.name] = Found(source, id(value))
        install_guard(*(guard_on(list(found.values())) for found in by_type.values() if len(found) > 1))


@contextmanager
def watching_reads(on_read: Callable[[Source, Any], None]) -> Iterator[Callable[[Any], Objects]]:
    """Gives the `Objects` of a translator's trace."""
    traces: dict[Any, Objects] = defaultdict(Objects)
    usual = VariableBuilder.__call__

    def read(builder: Any, value: Any) -> Variable:
        variable = usual(builder, value)
        traces[builder.tx.output.root_tx].saw_read(builder.source, value, variable)
        on_read(builder.source, value)
        return variable

    try:
        with patch.object(VariableBuilder, "__call__", read):
            yield lambda translator: traces[translator.output.root_tx]
    finally:
        traces.clear()


@contextmanager
def guarding_comparisons(objects_of: Callable[[Any], Objects]) -> Iterator[None]:
    """Each operand is looked at afterwards, when Dynamo has read what it needs."""
    base = InstructionTranslatorBase
    usual_load, usual_call, usual_builtin = (
        base._load_attr,
        base.call_function,
        kinds.BuiltinVariable.call_function,
    )

    def comparing(usual: Callable[..., None]) -> Callable[..., None]:
        def compare(translator: Any, instruction: Any) -> None:
            operands = translator.stack[-2:]
            usual(translator, instruction)
            if instruction.opname != "COMPARE_OP" or not any(map(_is_tensor, operands)):
                objects_of(translator).saw_compared(operands, by_items=instruction.opname != "IS_OP")

        return compare

    def load(translator: Any, name: str) -> None:
        owner = translator.stack[-1]
        usual_load(translator, name)
        if name in _COMPARING_METHODS:
            method = translator.stack[-1]
            objects_of(translator).comparing_methods[id(method)] = method, owner

    def call(translator: Any, function: Variable, args: Any, kwargs: Any) -> None:
        objects = objects_of(translator)
        _, *owner = objects.comparing_methods.get(id(function), (None,))
        try:
            usual_call(translator, function, args, kwargs)
        finally:  # `index` raises for what it does not find.
            if owner and (given := [arg for arg in args if not (is_unread(arg) or _is_constant(arg))]):
                objects.saw_compared([*owner, *given], by_items=True)

    def call_builtin(function: Variable, translator: Any, args: Any, kwargs: Any) -> Variable:
        try:
            return usual_builtin(function, translator, args, kwargs)
        finally:
            if any(function.fn is each for each in _COMPARING_FUNCTIONS):
                by_items = function.fn not in (operator.is_, operator.is_not)
                objects_of(translator).saw_compared(list(args), by_items=by_items)

    with ExitStack() as patches:
        for cls in _subclasses(base):
            table: list[Any] = list(cls.dispatch_table)
            for name in ("IS_OP", "COMPARE_OP", "CONTAINS_OP"):
                table[dis.opmap[name]] = comparing(table[dis.opmap[name]])
            patches.enter_context(patch.object(cls, "dispatch_table", table))
        patches.enter_context(patch.object(base, "_load_attr", load))
        patches.enter_context(patch.object(base, "call_function", call))
        patches.enter_context(patch.object(kinds.BuiltinVariable, "call_function", call_builtin))
        yield


def _key(variable: Variable) -> int:
    """Two variables are one tensor if they have one fake tensor, as `x` and `x.float()` may."""
    variable = variable.unwrap()
    return id(variable.as_proxy().node.meta["example_value"] if _is_tensor(variable) else variable)


def _is_tensor(variable: Variable) -> bool:
    return issubclass(type(variable.unwrap()), kinds.TensorVariable)


def _is_constant(variable: Variable) -> bool:
    return issubclass(type(variable.unwrap()), kinds.ConstantVariable | kinds.SymNodeVariable)


def _subclasses(cls: type) -> set[Any]:
    """Each has a table of its own, such as the one that traces generators."""
    children: list[type] = cls.__subclasses__()
    return {each for child in children for each in (child, *_subclasses(child))}


def _with_items(operands: Iterable[Variable]) -> list[Variable]:
    found: list[Variable] = []
    VariableTracker.visit(lambda each: None if is_unread(each) else found.append(each), list(operands))
    return found
