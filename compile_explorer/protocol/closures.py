"""Functions, cells and classes that a pickle rebuilds, where it would otherwise name them."""

import types
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from compile_explorer.torch_private.measuring.trials import MADE_BY_METACLASS

_MADE_WITH_CLASS = ("__dict__", "__weakref__", "__slots__", "_abc_impl", *MADE_BY_METACLASS)


def reduce_function(
    function: FunctionType, code: Any, home: Any, cells: list[Any], state: tuple[Any, ...]
) -> tuple[Any, ...]:
    """`home` unpickles as its module or its globals. `state` has new globals, both defaults, and attributes."""
    arguments = (code, home, function.__name__, function.__qualname__, function.__module__, *cells)
    return _new_function, arguments, state, None, None, _fill_function


def reduce_cell(cell: CellType) -> tuple[Any, ...]:
    """It is filled afterwards, since it may hold the function that it belongs to."""
    try:
        return CellType, (), (cell.cell_contents,), None, None, _fill_cell
    except ValueError:  # It has no value yet.
        return CellType, ()


def reduce_class(cls: type, attributes: dict[str, Any]) -> tuple[Any, ...]:
    """It is filled afterwards, since its methods may name it."""
    basics = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    basics |= {name: vars(cls)[name] for name in ("__slots__", "__orig_bases__") if name in vars(cls)}
    return _new_class, (type(cls), cls.__name__, cls.__bases__, basics), attributes, None, None, _fill_class


def attributes_of_class(cls: type) -> dict[str, Any]:
    """Those that a new class of its kind would not make by itself."""
    return {
        name: value
        for name, value in list(vars(cls).items())
        if name not in _MADE_WITH_CLASS and not isinstance(value, types.MemberDescriptorType)
    }


def _new_function(
    code: CodeType,
    home: ModuleType | dict[str, Any],
    name: str,
    qualified: str,
    module: str,
    *cells: CellType,
) -> FunctionType:
    function = FunctionType(code, home if isinstance(home, dict) else vars(home), name, None, cells)
    function.__qualname__, function.__module__ = qualified, module
    return function


def _fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    new_globals, function.__defaults__, function.__kwdefaults__, attributes, function.__annotations__ = state
    function.__globals__.update(new_globals)
    vars(function).update(attributes)


def _fill_cell(cell: CellType, state: tuple[Any]) -> None:
    [cell.cell_contents] = state


def _new_class(metaclass: type, name: str, bases: tuple[type, ...], basics: dict[str, Any]) -> type:
    return types.new_class(name, bases, {"metaclass": metaclass}, lambda body: body.update(basics))


def _fill_class(cls: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        type.__setattr__(cls, name, value)
