"""Finding the compile section of a configuration, and reading its keys as people write them."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, TypeVar, get_args

import pydantic

from compile_explorer.errors import RecipeError
from compile_explorer.formats.validation import Record, Unquoted, brief, explain
from compile_explorer.recipes.entries import Location, entry, is_list, is_record, keys_of
from compile_explorer.recipes.interpolation import Interpolator
from compile_explorer.recipes.near_misses import HOLD_MAPPINGS, NearMiss, could_be_ours, misspelt
from compile_explorer.structure.tree import ModuleTree

_NOTHING = ("", "none", "null")
_LONGEST_KEY, _LONGEST_MESSAGE = 64, 800

Backend = str | Callable[..., Any]
Options = dict[str, Unquoted]


class Keys(Record):
    """A system's keys with its defaults."""

    model_config = pydantic.ConfigDict(protected_namespaces=())


class CompileKeys(Keys):
    """The keywords of `torch.compile`, as several systems spell them."""

    backend: Backend = "auto"
    mode: str | None = None
    options: Options | None = None
    fullgraph: bool = False
    dynamic: bool | None = None


K = TypeVar("K", bound=Keys)


@dataclass(frozen=True)
class Section:
    location: Location
    value: Any
    parent: Any = None


def levels(config: Any, wanted: Iterable[str]) -> Iterator[list[Section]]:
    """Every value of a configuration, one level of nesting at a time."""
    level, seen = [Section((), config)], {}
    while level:
        yield level
        parents, level = level, []
        for parent in parents:
            if id(parent.value) not in seen:
                seen[id(parent.value)] = parent.value  # Kept alive, so that no id is used twice.
                for key in keys_of(parent.value, wanted):
                    # OmegaConf raises on what it cannot resolve, which is no concern outside the section.
                    with suppress(ValueError):
                        held = entry(parent.value, key)
                        level.append(Section((*parent.location, str(key)), held, parent.value))


def inner_sections(config: Any) -> Iterator[Section]:
    return (section for level in levels(config, ()) for section in level if section.location)


@dataclass(frozen=True)
class Reading:
    """One configuration on its way to a plan."""

    system: str
    config: Any
    tree: ModuleTree | None
    is_whole: bool = False
    """Whether the configuration is known to be more than a compile section."""
    notices: list[str] = field(default_factory=list)
    lacks: list[str] = field(default_factory=list)
    """What a configuration of this system would have."""
    near_misses: list[NearMiss] = field(default_factory=list)

    def __post_init__(self) -> None:
        is_data = is_record(self.config) or (is_list(self.config) and self.system == "nemo")
        if self.config is not None and not is_data:
            raise RecipeError(
                f"Expected keys and values, but got {brief(self.config)}. "
                "Pass a mapping, an object with those attributes, or a YAML, JSON or TOML file."
            )

    @property
    def top(self) -> Section:
        return Section((), self.config)

    def error(self, problem: str) -> RecipeError:
        if len(problem) > _LONGEST_MESSAGE:  # It quotes a value. The remedy is at its end.
            problem = f"{problem[: _LONGEST_MESSAGE // 2]} … {problem[-_LONGEST_MESSAGE // 2 :]}"
        return RecipeError(f"{self.system}: {problem}")

    def outermost(self, is_it: Callable[[Section], bool], wanted: Iterable[str]) -> Section | None:
        for level in levels(self.config, wanted):
            found = list(filter(is_it, level))
            if len(found) > 1:
                places = ", ".join(".".join(section.location) for section in found[:5])
                raise self.error(f"There are several compile sections: {places}. Pass the one that you mean.")
            if found:
                return found[0]
        return None

    def named(self, name: str, known: Iterable[str]) -> Section | None:
        """The section under the key `name`, or the configuration itself if that is the section."""
        found = self.outermost(lambda section: section.location[-1:] == (name,), [name])
        if found:
            self.note_unindented(found, known)
        elif self.is_bare_section(known):
            return self.top
        else:
            self.note_misspelt([name])
        return found

    def with_prefix(self, prefixes: tuple[str, ...], known: Iterable[str]) -> Section | None:
        """The section that has a key with one of these beginnings."""
        return self.outermost(
            lambda s: any(str(k).startswith(prefixes) for k in keys_of(s.value, known)), known
        )

    def holds_keys(self, section: Section) -> bool:
        """Or refers to something that does."""
        return is_record(section.value) or is_record(self.plain(section))

    def note_misspelt(self, names: Sequence[str]) -> None:
        """For a configuration that has none of these keys."""
        left = list(names)
        for section in inner_sections(self.config):
            if name := misspelt(section.location[-1], left):
                self.near_misses.append(NearMiss(section.location, name))
                left.remove(name)

    def note_unindented(self, section: Section, known: Iterable[str]) -> None:
        if not isinstance(section.parent, Mapping):
            return
        missing = set(known) - {*keys_of(section.value, known), "_target_"}
        for key in (key for key in section.parent if key in missing):
            with suppress(ValueError):  # As in `levels`.
                if could_be_ours(key, section.parent[key]):
                    self.notices.append(
                        f"{key!r} stands beside {'.'.join(section.location)!r:.200}, so it is not read. If it "
                        "belongs in that section, indent it."
                    )

    def is_bare_section(self, known: Iterable[str]) -> bool:
        """Tells a section, even one with mistyped keys, from a whole configuration that has none."""
        if self.is_whole:
            return False
        known, keys = list(known), keys_of(self.config, known)
        nested = {k for k in keys if k not in HOLD_MAPPINGS and is_record(entry(self.config, k))}
        short = [
            str(k).lower() for k in keys if k not in nested and isinstance(k, str) and len(k) < _LONGEST_KEY
        ]
        ours = [key for key in short if get_close_matches(key, known, 1, 0.8)]
        return 2 * len(ours) >= len(keys) or (bool(ours) and not nested)

    def plain(self, section: Section) -> Any:
        try:
            return Interpolator(self.config).plain(section.value, section.location)
        except ValueError as error:
            raise self.error(f"Cannot read {'.'.join(section.location)!r}: {error}.") from None

    def value(self, section: Section, key: str) -> Any:
        """One entry of the section as plain data; None if it has none."""
        if key not in keys_of(section.value, [key]):
            return None
        return self._entry(section.location, section.value, key)

    def entries(self, section: Section, known: Iterable[str], prefix: str = "") -> dict[str, Any]:
        """The section's entries as plain data; with `prefix`, only those that start with it."""
        value = section.value if is_record(section.value) else self.plain(section)
        if value is not None and not is_record(value):
            where = ".".join(section.location)
            raise self.error(f"{where!r} must hold keys and values, but is {brief(value)}.")
        keys = (key for key in keys_of(value, known) if str(key).startswith(prefix))
        return {str(key): self._entry(section.location, value, key) for key in keys}

    def _entry(self, location: Location, record: Any, key: Any) -> Any:
        try:
            held = record[key] if isinstance(record, Mapping) else entry(record, key)
        except Exception as error:  # OmegaConf has several kinds, with no public base class.
            raise self.error(f"Cannot read {key!r}: {error}") from error
        return self.plain(Section((*location, str(key)), held))

    def validate(self, keys: type[K], entries: dict[str, Any]) -> K:
        given = {}
        for name, value in entries.items():
            if name.startswith("_") and name.endswith("_"):  # Hydra's own, such as _target_.
                continue
            if isinstance(value, str):
                value = None if value.strip().lower() in _NOTHING else value.strip()
            declared = keys.model_fields.get(name)
            if value is not None or declared is None or type(None) in get_args(declared.annotation):
                given[name] = value
        try:
            return keys.model_validate(given)
        except pydantic.ValidationError as error:
            raise self.error(explain(error)) from None

    def environment(
        self, keys: type[Keys], variables: dict[str, str], given: Iterable[str]
    ) -> dict[str, str]:
        """What the environment sets, for the keys in `variables` that the configuration leaves open."""
        found = {key: os.environ[name] for key, name in variables.items() if name in os.environ}
        found = {key: value for key, value in found.items() if key not in given}
        for key, value in found.items():
            try:
                self.validate(keys, {key: value})
            except RecipeError as error:
                raise RecipeError(
                    f"{error} It comes from the environment variable {variables[key]}."
                ) from None
        return found

    def note_missing(self, what: str, is_eager: bool = True) -> None:
        """The environment alone may turn compiling on."""
        self.lacks.append(what)
        if is_eager:
            hint = " ".join(miss.question for miss in self.near_misses) or "Is the system right?"
            self.notices.append(f"This configuration has no {what}, so the plan is eager. {hint}")

    def settings(self, keys: CompileKeys) -> dict[str, Any]:
        """Keywords for `Plan.compile`."""
        settings = {name: getattr(keys, name) for name in CompileKeys.model_fields}
        return settings | {"mode": self.mode_for(keys.backend, "mode", keys.mode)}

    def mode_for(
        self, backend: Backend, key: str, mode: str | None, default: str | None = None
    ) -> str | None:
        """The mode, unless it is torch's default or the backend is known to take none."""
        if mode is None or mode.lower() == "default":
            return None
        name = backend.lower() if isinstance(backend, str) else ""
        if name in ("eager", "cudagraphs", "thunder") or name.startswith("aot_"):
            if mode.lower() != default:
                self.notices.append(f"{key}={mode!r} is not used, since the backend {name!r} takes no mode.")
            return None
        return mode
