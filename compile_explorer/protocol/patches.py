"""Patches: the places where this process has other code than a new one would import.

Nothing in one process tells a patch from the original when it is one library function in place of another, or was
made before this package was imported.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any

from compile_explorer.protocol.imported_code import (
    OURS,
    Catalogue,
    Holder,
    Place,
    catalogue,
    code_in,
    contents_of,
    describe,
    holder_at,
    module_of,
    package_of,
    parts_of,
    relevant_modules,
)
from compile_explorer.protocol.user_code import is_users_module
from compile_explorer.torch_private.measuring.own_patches import is_compiler_module, is_instrumentation


class Deleted:
    """The value of an attribute that is no longer there."""


@dataclass(frozen=True)
class Patch:
    holder: Holder
    name: str
    value: Any
    original: str = ""
    """The description of what a new process has there."""

    @property
    def place(self) -> Place:
        return self.holder, self.name

    def __str__(self) -> str:
        return ".".join((*self.holder, self.name))


def find_patches(originals: Catalogue) -> tuple[Patch, ...]:
    """Compares this process's code with that of another, which has only imported it."""
    present = catalogue(dict.fromkeys(holder[0] for holder in originals))
    patches: list[Patch] = []
    helpers: list[Patch] = []
    replaced: dict[Holder, Any] = {}
    for path, theirs in originals.items():  # A holder comes before those inside it.
        if path in replaced:
            # Modules that were built earlier still have the class in whose place another now stands.
            holder = replaced[path]
            ours = None if holder is None else code_in(path, holder)
        else:
            ours = None if any(path[:end] in replaced for end in range(2, len(path))) else present.get(path)
            holder = None if ours is None or ours == theirs else holder_at(path)
        if ours is None or ours == theirs:
            continue
        contents = contents_of(holder)
        for name in sorted(ours.keys() | theirs.keys()):
            if (now := ours.get(name, "")) != (original := theirs.get(name, "")):
                patch = Patch(path, name, contents.get(name, Deleted), original)
                if _is_patch(patch, holder, now):
                    patches.append(patch)
                    if (*path, name) in originals:
                        replaced[*path, name] = _class_described_as(original)
                elif not original and not isinstance(holder, dict) and _is_foreign(now, path):
                    helpers.append(patch)
    # Libraries add to each other all the time, which matters only where a patch may call what they added.
    found = (*patches, *helpers) if patches else ()
    # A class gets its own patches while it is still in its place.
    return tuple(sorted(found, key=lambda patch: -len(patch.holder)))


def identity_at(place: Place) -> tuple[int, str]:
    """It changes when other code takes that place."""
    try:
        value = contents_of(holder_at(place[0])).get(place[1], Deleted)
    except (KeyError, TypeError):  # Something else has taken its holder's place.
        value = Deleted
    return id(value), describe(value)


def users_code_in_libraries(module_names: Iterable[str]) -> tuple[Patch, ...]:
    """Those patches that can be told without another process."""
    libraries = [name for name in relevant_modules(module_names) if not is_users_module(sys.modules[name])]
    return tuple(
        Patch(path, name, contents_of(holder_at(path))[name])
        for path, code in catalogue(libraries).items()
        for name, description in code.items()
        if _has_users_code(description)
    )


@contextmanager
def in_force(patch: Patch) -> Iterator[None]:
    holder = holder_at(patch.holder)
    earlier = contents_of(holder).get(patch.name, Deleted)
    _put(holder, patch.name, patch.value)
    try:
        yield
    finally:
        _put(holder, patch.name, earlier)


def _put(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, dict) and value is not Deleted:
        holder[name] = value
    elif isinstance(holder, dict):
        if name in holder:
            del holder[name]
    elif value is not Deleted:
        setattr(holder, name, value)
    elif name in vars(holder):
        delattr(holder, name)


def _class_described_as(description: str) -> type | None:
    classes: list[type] = [object]
    seen = set()
    for cls in classes:  # It grows by their subclasses.
        if id(cls) not in seen:
            seen.add(id(cls))
            if description.split(" ")[1:2] == [cls.__qualname__] and describe(cls) == description:
                return cls
            classes += type.__subclasses__(cls)
    return None


def _is_patch(patch: Patch, holder: Any, now: str) -> bool:
    module, original = patch.holder[0], patch.original
    if _without_rewriting(now) == _without_rewriting(original):
        return False
    if isinstance(patch.value, ModuleType) and (not original or module_of(patch.value) == str(patch)):
        return False  # A late import, or a submodule.
    if _has_users_code(now) or _has_users_code(original):
        return patch.value is not Deleted or not isinstance(holder, ModuleType)
    if any(package_of(home) == OURS for home, _, _ in parts_of(now) + parts_of(original)):
        return False
    if is_compiler_module(module):
        return bool(now)
    if isinstance(holder, type):
        inherited = describe(_inherited(holder, patch.name))
        now, original = now if patch.value is not Deleted else inherited, original or inherited
        if patch.value is Deleted and not inherited:
            return False  # The other process has added it by itself.
    elif patch.value is Deleted:
        return False
    if not original:
        return not isinstance(holder, type) and _is_new_entry(patch, holder, now)
    if patch.value is None and patch.name.startswith("_"):
        return False  # A library fills it on first use.
    if package_of(module) == "torch":
        return _without_instrumentation(now) != _without_instrumentation(original)
    return now != original


def _is_new_entry(patch: Patch, holder: Any, now: str) -> bool:
    """Whether it is no mere cache, lazy import or private helper."""
    if not callable(patch.value):
        return False
    if isinstance(holder, dict):
        # Other libraries register with torch as they are imported.
        return package_of(patch.holder[0]) != "torch"
    return not patch.name.startswith("_") and _is_foreign(now, patch.holder)


def _is_foreign(description: str, holder: Holder) -> bool:
    """Whether it comes from another package, or was added to the holder's own module by `exec`."""
    homes = {home for home, _, _ in parts_of(description) if home}
    packages = set(map(package_of, homes)) - {package_of(holder[0]), *sys.stdlib_module_names}
    return OURS not in packages and (bool(packages) or ((holder[0],) == holder and holder[0] in homes))


@cache
def _has_users_code(description: str) -> bool:
    homes = {home for home, _, _ in parts_of(description) if home}
    return any(
        home == "__main__" or (home in sys.modules and is_users_module(sys.modules[home])) for home in homes
    )


def _inherited(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__[1:] if name in vars(base)), None)


def _without_rewriting(description: str) -> list[tuple[str, ...]]:
    """Pytest rewrites the assertions of tests and of its plugins' packages, and a new process does not."""
    return [
        (home, name)
        if "@pytest_ar" in getattr(sys.modules.get(home), "__dict__", ())
        else (home, name, checksum)
        for home, name, checksum in parts_of(description)
    ]


def _without_instrumentation(description: str) -> list[tuple[str, str, str]]:
    return [part for part in parts_of(description) if not is_instrumentation(*part[:2])]
