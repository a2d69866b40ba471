"""Plans as JSON data. Reading one never imports or runs anything that it names."""

import ast
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, Self

import pydantic
from pydantic_core import core_schema

from compile_explorer.errors import PlanError, SelectorError
from compile_explorer.file_kinds import Kind, save
from compile_explorer.files import FilePath
from compile_explorer.formats.saved_file import SavedFile
from compile_explorer.formats.validation import Count, Integer, Record, Unquoted, unquoted_boolean
from compile_explorer.plans.literals import literal
from compile_explorer.plans.plan import Plan, Rule, with_each_settings
from compile_explorer.plans.regions import resolve
from compile_explorer.plans.settings import Settings
from compile_explorer.structure.pipelines import Model
from compile_explorer.structure.selector_syntax import KEYWORDS, parse

# An option that would load as something else, such as a tuple or the text "off", is kept as {"$python": "(1, 2)"}.
_PYTHON = "$python"
_MOST_PYTHON_CHARACTERS = 100_000
_KEYWORD = re.compile(rf"(?:^|,)\s*+!?\s*+@\w+|\.(?:{'|'.join(KEYWORDS)})\b", re.IGNORECASE)


@contextmanager
def _located() -> Iterator[None]:
    """Pydantic adds the place in the file only to a `ValueError`."""
    try:
        yield
    except (PlanError, SelectorError) as error:
        raise ValueError(error) from None


def _read_selector(selector: Any) -> Any:
    if isinstance(selector, str):
        selector = _KEYWORD.sub(lambda keyword: keyword[0].lower(), selector)
    with _located():
        parse(selector)
    return selector if isinstance(selector, str) else tuple(selector)


def _read_option(data: Any) -> Any:
    if not isinstance(data, dict) or _PYTHON not in data:
        return unquoted_boolean(data)
    if isinstance(source := data[_PYTHON], str) and len(source) <= _MOST_PYTHON_CHARACTERS:
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return ast.literal_eval(source)
    raise ValueError(f"It must hold a short Python literal, not {source!r:.80}.")


class _SavedSettings(pydantic.BaseModel, extra="allow", defer_build=True):
    """Only the settings that a file may spell otherwise than Python does. `Settings` then checks them all."""

    options: dict[str, Annotated[Any, pydantic.AfterValidator(_read_option)]] | None = None
    freeze_weights: bool = False
    fullgraph: bool = False
    dynamic: dict[str, Integer | list[Integer]] | Unquoted = pydantic.Field(None, union_mode="left_to_right")
    dynamo: dict[str, Unquoted] | None = None
    nvtx: bool = False
    recompile_limit: Count = 8


def _read_settings(data: Any) -> Settings:
    saved = _SavedSettings.model_validate(data)
    with _located():
        return Settings.of(**{name: value for name, value in saved if name in saved.model_fields_set})


_Settings = Annotated[Settings, pydantic.PlainValidator(_read_settings)]


class _SavedRule(Record):
    select: Annotated[Any, pydantic.AfterValidator(_read_selector)]
    compile: _Settings | None = None
    eager: bool = False

    @pydantic.model_validator(mode="after")
    def _compiled_or_eager(self) -> Self:
        if self.eager == (self.compile is not None):
            raise ValueError('A rule has "select", and either "compile": {settings} or "eager": true.')
        return self


class SavedPlan(SavedFile):
    FORMAT = "compile_explorer.plan"
    VERSION = 3
    MAX_BYTES = 4 * 2**20
    NOUN = "plan"
    HINT = "ce.Result.load reads results, and ce.recipes.load reads other systems' configurations."

    rules: Annotated[list[_SavedRule], pydantic.FailFast()]
    linked: bool = False
    functions: _Settings | None = None

    def plan(self) -> Plan:
        return Plan(
            tuple(Rule(rule.select, rule.compile) for rule in self.rules), self.functions, self.linked
        )

    @pydantic.model_validator(mode="after")
    def _makes_a_plan(self) -> Self:
        with _located():
            self.plan()
        return self


def save_plan(plan: Plan, path: FilePath, overwrite: bool) -> None:
    text = json.dumps(plan_to_data(plan), indent=2) + "\n"
    if len(text) > SavedPlan.MAX_BYTES:
        raise PlanError(
            f"This plan is past the limit of {SavedPlan.MAX_BYTES:,} bytes. Use patterns, not paths."
        )
    save(path, text, Kind.PLAN, overwrite)


def load_plan(path: FilePath, model: Model | None) -> Plan:
    plan = SavedPlan.load(path).plan()
    if model is not None:
        resolve(model, plan)
    return plan


def plan_to_data(plan: Plan) -> dict[str, Any]:
    """JSON data for the plan, or a `PlanError` if it holds a callable."""
    rules = [
        {"select": rule.selector if isinstance(rule.selector, str) else list(rule.selector)}
        | ({"eager": True} if rule.settings is None else {"compile": _settings_to_data(rule.settings)})
        for rule in plan.rules
    ]
    data = SavedPlan.header() | {"rules": rules}
    if plan.is_linked:
        data["linked"] = True
    if plan.function_settings is not None:
        data["functions"] = _settings_to_data(plan.function_settings)
    return data


def record_of(plan: Plan) -> dict[str, Any]:
    """A measurement is worth keeping even if its plan holds code, which then is kept by name only."""
    return plan_to_data(with_each_settings(plan, _with_callables_named))


PlanField = Annotated[
    Plan,
    pydantic.GetPydanticSchema(
        lambda _, __: core_schema.no_info_plain_validator_function(
            lambda given: given if isinstance(given, Plan) else SavedPlan.model_validate(given).plan(),
            serialization=core_schema.plain_serializer_function_ser_schema(record_of),
        )
    ),
]
"""A plan inside a record that pydantic saves."""


def _with_callables_named(settings: Settings) -> Settings:
    options = {key: _named(value) for key, value in (settings.options or {}).items()} or None
    return settings.model_copy(update={"backend": _named(settings.backend), "options": options})


def _named(value: Any) -> Any:
    return f"<callable {literal(value)}>" if callable(value) else value


def _settings_to_data(settings: Settings) -> dict[str, Any]:
    if not isinstance(settings.backend, str):
        raise PlanError(
            f"The backend {literal(settings.backend)} is a callable, which a file cannot hold. "
            'Register it with torch._dynamo.register_backend(fn, name="mine") and use backend="mine".'
        )
    data = settings.changed()
    if settings.options:
        data["options"] = {name: _option_to_data(name, value) for name, value in settings.options.items()}
    return data


def _option_to_data(name: str, value: Any) -> Any:
    if _is_json(value) and unquoted_boolean(value) is value:
        return value
    data = {_PYTHON: literal(value)}
    with suppress(ValueError):  # Reported below, in terms of saving.
        if _read_option(data) == value:
            return data
    what = "a callable" if callable(value) else "not plain data"
    raise PlanError(
        f"The option {name!r} is {what} ({literal(value):.80}), which a file cannot hold. "
        "Save the plan without it, and keep the Python that builds it: repr(plan)."
    )


def _is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and key != _PYTHON and _is_json(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(_is_json, value))
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, str | int | None)
