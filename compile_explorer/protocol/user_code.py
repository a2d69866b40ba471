"""Telling the user's code from a library's, and finding the variables that a function uses."""

import dis
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

_PACKAGE = Path(__file__).parents[1]
_NEVER_THE_USERS = {*sys.stdlib_module_names, "torch"}
"""Their compiled parts have no file either."""
_MADE_BY_EXTENSIONS = ("_cython_", "cython_runtime", "pybind11_builtins", "swig_runtime")
"""Modules without a file, which hold the types of compiled functions."""


def is_users(thing: FunctionType | type) -> bool:
    """A notebook's code has no file, and counts. So does the main script, wherever it is."""
    if isinstance(thing, FunctionType):
        home = thing.__globals__
        return home.get("__name__") == "__main__" or not is_installed(home.get("__file__"))
    if thing.__module__ == "__main__":
        return True
    if thing.__module__.partition(".")[0] in _NEVER_THE_USERS:
        return False
    return not is_installed(getattr(sys.modules.get(thing.__module__), "__file__", None))


def is_users_module(module: ModuleType) -> bool:
    attributes = vars(module)
    if str(attributes.get("__name__")).partition(".")[0] in _NEVER_THE_USERS:
        return False
    spec = attributes.get("__spec__")
    if spec is None and str(attributes.get("__name__")).startswith(_MADE_BY_EXTENSIONS):
        return False
    folders = getattr(spec, "submodule_search_locations", None) or [None]  # A namespace package has no file.
    return not is_installed(attributes.get("__file__") or next(iter(folders)))


@cache
def is_installed(file: str | None) -> bool:
    if not file:
        return False
    path = Path(file)
    homes = (_PACKAGE, Path(sysconfig.get_path("stdlib")))
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts) or any(
        map(path.is_relative_to, homes)
    )


def cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def enclosed_by(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in cells_of(function).items():
        with suppress(ValueError):  # It has no value yet.
            values[name] = cell.cell_contents
    return values


def globals_used_by(function: FunctionType) -> dict[str, Any]:
    names = names_in(function.__code__, "LOAD_GLOBAL", "LOAD_NAME")
    names += strings_in(function.__code__) if "globals" in names else ()
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def attributes_named_in(code: CodeType) -> tuple[str, ...]:
    names = names_in(code, "LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM")
    return names + strings_in(code) if "getattr" in names_in(code, "LOAD_GLOBAL") else names


@cache
def globals_read_by_computed_name(code: CodeType) -> tuple[str, ...]:
    """Those that it passes to `vars`, or to `getattr` with anything but a literal."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "PUSH_NULL"]
    own = [
        held.argval
        for call, held, name in zip(steps, steps[1:], steps[2:], strict=False)
        if call.opname == held.opname == "LOAD_GLOBAL"
        and call.argval in ("getattr", "vars")
        and name.opname not in ("LOAD_CONST", "LOAD_ATTR")
    ]
    nested = (part for part in code.co_consts if isinstance(part, CodeType))
    return (*own, *(name for part in nested for name in globals_read_by_computed_name(part)))


def computes_global_names(code: CodeType) -> bool:
    named = names_in(code, "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")
    is_called = not {"globals", "eval", "exec"}.isdisjoint(names_in(code, "LOAD_GLOBAL"))
    return is_called or {"__name__", "modules"} <= set(named)


def strings_in(code: CodeType) -> tuple[str, ...]:
    return tuple(value for value in names_in(code, "LOAD_CONST") if isinstance(value, str))


@cache
def names_in(code: CodeType, *operations: str) -> tuple[str, ...]:
    """Those that these operations work on, here or in a nested function or comprehension."""
    own = [step.argval for step in dis.get_instructions(code) if step.opname in operations]
    nested = (part for part in code.co_consts if isinstance(part, CodeType))
    return tuple(dict.fromkeys([*own, *(name for part in nested for name in names_in(part, *operations))]))


def functions_in(attribute: object) -> Iterator[FunctionType]:
    """Those that run for a class's attribute: behind a descriptor, and beneath each decorator."""
    if isinstance(attribute, staticmethod | classmethod):
        attribute = attribute.__func__
    elif isinstance(attribute, property):
        attribute = attribute.fget
    seen = set()
    while isinstance(attribute, FunctionType) and attribute not in seen:
        seen.add(attribute)
        yield attribute
        attribute = getattr(attribute, "__wrapped__", None)
