"""The code that a process has imported, described so that another process can compare its own.

A library keeps code in three kinds of holder: modules, classes, and registries such as transformers' `ACT2FN`.
"""

import dis
import sys
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial, partialmethod
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any
from weakref import ReferenceType

import torch
from torch import Tensor, nn

from compile_explorer.protocol.user_code import enclosed_by, is_users_module
from compile_explorer.torch_private.measuring.own_patches import is_compiler_module

Holder = tuple[str, ...]
"""A module's name, then the attributes that lead from that module to a class or a registry."""
Place = tuple[Holder, str]
"""A holder, and the name of one of its attributes or entries."""
Catalogue = dict[Holder, dict[str, str]]
"""What `describe` gives for each piece of code."""

OURS = __name__.partition(".")[0]
_NUMERIC_STDLIB = {"math", "cmath"}
_DISPLAYS = {"IPython", "ipykernel", "ipywidgets", "matplotlib", "tqdm"}
"""In a notebook, libraries import other classes from these than in a worker."""
_NO_PART_OF_A_MODEL = {"__main__", "cloudpickle", "psutil", "pytest", "_pytest", *_DISPLAYS}
_SCALARS = (bool, int, float, str, type(None), torch.dtype)
_BUILT_IN = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
_IMMUTABLE_TYPE = 1 << 8
_ASSIGNS_NONLOCAL = dis.opmap["STORE_DEREF"]
_DEEPEST_HOLDER = 3
_DEEPEST_WRAPPER = 6


@dataclass(frozen=True)
class _Known:
    signature: int
    code: dict[str, str]
    holders: tuple[str, ...]


_known: dict[Holder, _Known] = {}


def relevant_modules(module_names: Iterable[str]) -> list[str]:
    """The imported modules of each package that one of these, or a module of the user's that it uses, draws on.

    The standard library is left out, but for its mathematics: notebooks and debuggers patch it for themselves.
    """
    modules = {name: module for name, module in list(sys.modules.items()) if isinstance(module, ModuleType)}
    used = [name for name in {"torch.nn", *module_names} if name in modules and _counts(package_of(name))]
    seen, packages = set(used), set(map(package_of, used))
    for name in used:  # It grows by the user's own modules.
        for home in set(map(module_of, list(vars(modules[name]).values()))) & modules.keys() - seen:
            packages.add(package_of(home))
            if is_users_module(modules[home]) and _counts(package_of(home)):
                seen.add(home)
                used.append(home)
    packages = set(filter(_counts, packages))
    return [name for name in modules if package_of(name) in packages]


def catalogue(module_names: Iterable[str]) -> Catalogue:
    """Of those that are imported. A holder whose contents have not changed keeps the very same dictionary."""
    found: Catalogue = {}
    for name in module_names:
        module = sys.modules.get(name)
        if isinstance(module, ModuleType) and vars(module).get("__name__") == name:
            _add(found, (name,), module, only_foreign=is_compiler_module(name))
    return found


def code_in(path: Holder, holder: Any) -> dict[str, str]:
    """For a holder that is no longer found at `path`."""
    found: Catalogue = {}
    _add(found, path, holder, only_foreign=False)
    return found[path]


def describe(value: Any, depth: int = 0) -> str:
    """The same in every process, and empty for what is no code. See `parts_of`."""
    kind = type(value)
    if kind is FunctionType:
        code = value.__code__
        inside = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        if value.__closure__:
            # A variable that the function assigns is its state, such as a cached result.
            has_state = _ASSIGNS_NONLOCAL in code.co_code[::2]
            inside += [held for held in enclosed_by(value).values() if callable(held) or not has_state]
        own = f"{value.__globals__.get('__name__')} {code.co_qualname} {_checksum(code)}"
        return _joined(own, [held for held in inside if held is not value], depth)
    if issubclass(kind, type):
        bases = [base for base in value.__mro__ if package_of(str(base.__module__)) not in _DISPLAYS]
        return f"{value.__module__} {value.__qualname__} {len(bases)}" if bases[0] is value else ""
    if issubclass(kind, ModuleType):
        return f"{vars(value).get('__name__')} <module> 0"
    if issubclass(kind, _BUILT_IN):
        return f"{getattr(value, '__module__', None) or 'builtins'} {value.__qualname__} 0"
    wrapped = _wrapped_by(value)
    return "" if wrapped is None else _joined(f"{kind.__module__} {kind.__qualname__} 0", wrapped, depth)


def parts_of(description: str) -> list[tuple[str, str, str]]:
    """The code, then all that it wraps: each with its module, its name and a checksum. A scalar has no module."""
    words = [line.split(" ") for line in description.splitlines()]
    return [(line[0], " ".join(line[1:-1]), line[-1]) for line in words]


def holder_at(holder: Holder) -> Any:
    found: Any = sys.modules[holder[0]]
    for name in holder[1:]:
        found = contents_of(found)[name]
    return found


def contents_of(holder: Any) -> dict[Any, Any]:
    """As they are stored: `ACT2FN` would build a module for each entry that is read."""
    return dict(dict.items(holder)) if isinstance(holder, dict) else vars(holder).copy()


def module_of(value: Any) -> str:
    """The name of a module, or of the one that defines a function or a class. Empty for anything else."""
    kind = type(value)
    if kind is FunctionType:
        return str(value.__globals__.get("__name__"))
    if issubclass(kind, ModuleType):
        return str(vars(value).get("__name__"))
    return str(value.__module__) if issubclass(kind, type | BuiltinFunctionType) else ""


def package_of(module_name: str) -> str:
    return module_name.partition(".")[0]


def _counts(package: str) -> bool:
    is_stdlib = package in sys.stdlib_module_names and package not in _NUMERIC_STDLIB
    return not (is_stdlib or package in _NO_PART_OF_A_MODEL or package.startswith(OURS))


def _add(found: Catalogue, path: Holder, holder: Any, only_foreign: bool) -> None:
    contents = contents_of(holder)
    values = contents.values()
    # Reloading a module swaps the code of its functions in place.
    inner = [id(value.__code__) + id(value.__defaults__) for value in values if type(value) is FunctionType]
    signature = hash((*map(id, values), *inner))
    known = _known.get(path)
    if known is None or known.signature != signature:
        named = {name: value for name, value in contents.items() if _is_wanted(name, value)}
        holders = [name for name, value in named.items() if _is_holder(path, name, value)]
        if only_foreign:
            holders = [name for name in holders if issubclass(type(named[name]), type)]
            named = {name: value for name, value in named.items() if _is_foreign_function(value)}
        code = {name: described for name, value in named.items() if (described := describe(value))}
        known = _known[path] = _Known(signature, code, tuple(holders))
    found[path] = known.code
    for name in known.holders:
        _add(found, (*path, name), contents[name], only_foreign)


def _is_wanted(name: object, value: object) -> bool:
    """Dynamo leaves names such as `__compiled_fn_1` in the modules that it has traced."""
    return isinstance(name, str) and (
        not name.startswith(("__", "@")) or (name.endswith("__") and callable(value))
    )


def _is_foreign_function(value: object) -> bool:
    package = package_of(module_of(value)) if type(value) is FunctionType else "torch"
    return package == "__main__" or (package not in ("torch", "None") and _counts(package))


def _is_holder(path: Holder, name: str, value: Any) -> bool:
    if len(path) >= _DEEPEST_HOLDER:
        return False
    if issubclass(type(value), type):
        is_at_home = value.__module__ == path[0] and value.__qualname__ == ".".join((*path[1:], name))
        return bool(is_at_home and not value.__flags__ & _IMMUTABLE_TYPE)
    return _is_registry(type(value))


def _is_registry(kind: type) -> bool:
    is_cache = kind.__module__ == "weakref"
    return issubclass(kind, dict) or (Mapping in kind.__mro__ and bool(kind.__dictoffset__) and not is_cache)


def _wrapped_by(value: Any) -> list[Any] | None:
    """None for what is no code."""
    kind = type(value)
    if issubclass(kind, MethodType | staticmethod | classmethod):
        return [value.__func__]
    if issubclass(kind, partial | partialmethod):
        return [value.func, *value.args, *value.keywords.values()]
    if issubclass(kind, property):
        return [value.fget, value.fset]
    if issubclass(kind, cached_property):
        return [value.func]
    if kind is tuple:
        return list(value) if any(map(callable, value)) else None
    if _is_registry(kind):
        return []
    if not callable(value) or issubclass(kind, Tensor | ReferenceType):
        return None
    attributes = vars(value) if kind.__dictoffset__ else {}
    if issubclass(kind, nn.Module):
        return [held for name, held in attributes.items() if not name.startswith("_")]
    return [attributes[name] for name in ("__wrapped__", "__name__", "fn") if name in attributes]


def _joined(own: str, inside: list[Any], depth: int) -> str:
    lines = [
        f" {value!r} 0" if type(value) in _SCALARS else describe(value, depth + 1)
        for value in (inside if depth < _DEEPEST_WRAPPER else ())
    ]
    return "\n".join([own, *filter(None, lines)])


def _checksum(code: CodeType) -> int:
    literals = [
        _checksum(value) if isinstance(value, CodeType) else value
        for value in code.co_consts
        if isinstance(value, int | float | str | CodeType)
    ]
    return zlib.crc32(ascii((code.co_names, literals)).encode(), zlib.crc32(code.co_code))
