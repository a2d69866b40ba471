"""Guards on what traced code did not find, as in `try: self.adapter`. Dynamo has them only for some ways to ask.

This can go when Dynamo guards on every failed look-up.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.exc import ObservedException
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstDictVariable, TensorVariable, UserFunctionVariable

from compile_explorer.torch_private.folders import TORCH

Variable = Any

_NAMES_ATTRIBUTE = "attr" in inspect.signature(GuardBuilder.HASATTR).parameters
"""Torch 2.11 takes the attribute from the guard's source."""


@contextmanager
def guarded() -> Iterator[None]:
    base = InstructionTranslatorBase
    usual_load, usual_call = base._load_attr, base.call_function
    usual_item, usual_of_tensor = (
        ConstDictVariable.getitem_const_raise_exception_if_absent,
        TensorVariable.dynamic_getattr,
    )

    def load(translator: Any, name: str) -> None:
        with _asking_for(translator, translator.stack[-1], name):
            usual_load(translator, name)

    def call(translator: Any, function: Variable, args: Any, kwargs: Any) -> None:
        is_builtin = type(function.realize()).__name__.endswith("BuiltinVariable")
        builtin = function.as_python_constant() if is_builtin and function.is_python_constant() else None
        name = "__dict__" if builtin is vars and args else None
        if (builtin is getattr or builtin is hasattr) and len(args) > 1 and args[1].is_python_constant():
            name = args[1].as_python_constant()
        if not isinstance(name, str):
            return usual_call(translator, function, args, kwargs)
        with _asking_for(translator, args[0], name):
            return usual_call(translator, function, args, kwargs)

    def item(table: Variable, translator: Any, key: Variable) -> Variable:
        try:
            return usual_item(table, translator, key)
        except ObservedException:
            table.call_method(translator, "__contains__", [key], {})  # Dynamo guards on this.
            raise

    def of_tensor(tensor: Variable, translator: Any, name: str) -> Variable:
        try:
            return usual_of_tensor(tensor, translator, name)
        except (ObservedException, NotImplementedError):
            if not hasattr(tensor.class_type, name):
                _guard_presence(tensor, name)
            raise

    with (
        patch.object(base, "_load_attr", load),
        patch.object(base, "call_function", call),
        patch.object(ConstDictVariable, "getitem_const_raise_exception_if_absent", item),
        patch.object(TensorVariable, "dynamic_getattr", of_tensor),
    ):
        yield


@contextmanager
def _asking_for(translator: Any, owner: Variable, name: str) -> Iterator[None]:
    try:
        yield
    except ObservedException:
        _guard_presence(owner, name)
        raise
    kind = type(owner.unwrap())
    if kind is UserFunctionVariable and not name.startswith("__"):
        _guard_presence(owner, name)
    elif name in ("is_leaf", "_base") and issubclass(kind, TensorVariable):
        _guard(owner, same_origin)
    # Torch's own code looks there only for the tables that each module has.
    elif name == "__dict__" and not translator.f_code.co_filename.startswith(TORCH):
        _guard(owner, same_attribute_names)


def _guard(owner: Variable, make: Callable[..., None]) -> None:
    if (source := owner.unwrap().source) and source.subguards_allowed():
        install_guard(source.make_guard(make))


def _guard_presence(owner: Variable, name: str) -> None:
    if _NAMES_ATTRIBUTE:
        _guard(owner, partial(GuardBuilder.HASATTR, attr=name))
    elif (source := owner.unwrap().source) and source.subguards_allowed():
        install_guard(AttrSource(source, name).make_guard(GuardBuilder.HASATTR))


def same_attribute_names(builder: Any, guard: Any) -> None:
    names = set(getattr(builder.get(guard), "__dict__", ()))
    builder.get_guard_manager(guard).add_lambda_guard(
        lambda value: getattr(value, "__dict__", {}).keys() == names,
        [f"the names in vars({guard.name}) are as before"],
        None,
    )


def same_origin(builder: Any, guard: Any) -> None:
    def origin(value: Any) -> tuple[bool, bool] | None:
        return (value.is_leaf, value._base is None) if isinstance(value, torch.Tensor) else None

    expected = origin(builder.get(guard))
    builder.get_guard_manager(guard).add_lambda_guard(
        lambda value: origin(value) == expected,
        [f"whether {guard.name} is a leaf or a view is as before"],
        None,
    )
