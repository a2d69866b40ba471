"""Plans as JSON data. Reading one never imports or runs anything that it names."""

import ast
import json
import math
import re
from typing import Any

import pydantic
from torch import nn

from compile_explorer.errors import FileError, PlanError, SelectorError, did_you_mean
from compile_explorer.file_kinds import Kind, save
from compile_explorer.files import FilePath, header_problem, read_json, unquoted_boolean
from compile_explorer.plans.literals import literal
from compile_explorer.plans.plan import Plan, Rule
from compile_explorer.plans.regions import resolve
from compile_explorer.plans.settings import Settings
from compile_explorer.structure.selector_syntax import KEYWORDS, parse

FORMAT = "compile_explorer.plan"
VERSION = 3
MAX_BYTES = 4 * 2**20

# An option that would load as something else, such as a tuple or the text "off", is kept as {"$python": "(1, 2)"}.
_PYTHON = "$python"
_MOST_PYTHON_CHARACTERS = 100_000
_KEYWORD = re.compile(rf"(?:^|,)\s*+!?\s*+@\w+|\.(?:{'|'.join(KEYWORDS)})\b", re.IGNORECASE)
_QUOTABLE: dict[str, pydantic.TypeAdapter[Any]] = {
    **dict.fromkeys(("fullgraph", "dynamic", "nvtx", "eager", "linked"), pydantic.TypeAdapter(bool)),
    "recompile_limit": pydantic.TypeAdapter(int),
}


def save_plan(plan: Plan, path: FilePath, overwrite: bool) -> None:
    text = json.dumps(plan_to_data(plan), indent=2) + "\n"
    if len(text) > MAX_BYTES:
        raise PlanError(f"This plan is past the limit of {MAX_BYTES:,} bytes. Use patterns, not paths.")
    save(path, text, Kind.PLAN, overwrite)


def load_plan(path: FilePath, model: nn.Module | None = None) -> Plan:
    try:
        plan = plan_from_data(read_json(path, max_bytes=MAX_BYTES))
    except PlanError as error:
        raise FileError(f"Cannot load a plan from {path}. {error}") from None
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
    data = {"format": FORMAT, "version": VERSION, "rules": rules}
    if plan.is_linked:
        data["linked"] = True
    if plan.function_settings is not None:
        data["functions"] = _settings_to_data(plan.function_settings)
    return data


def plan_from_data(data: Any) -> Plan:
    """The plan that `plan_to_data` gave `data` for, or a `PlanError`."""
    hint = "ce.Result.load reads results, and ce.recipes.load reads other systems' configurations."
    if problem := header_problem(data, FORMAT, VERSION, hint):
        raise PlanError(problem)
    _check_keys(data, ("format", "version", "rules", "linked", "functions"))
    if not isinstance(data.get("rules"), list):
        raise PlanError('"rules" must be a list; an empty one means eager.')
    rules = []
    for number, rule in enumerate(data["rules"], start=1):
        try:
            rules.append(_rule_from_data(rule))
        except (PlanError, SelectorError) as error:
            raise PlanError(f"Rule {number}: {error}") from None
    functions = data.get("functions")
    if type(is_linked := _unquoted("linked", data.get("linked", False))) is not bool:
        raise PlanError(f'"linked" is true or false, not {is_linked!r:.80}.')
    return Plan(tuple(rules), None if functions is None else _settings_from_data(functions), is_linked)


def _rule_from_data(data: Any) -> Rule:
    shape = 'A rule has "select", and either "compile": {settings} or "eager": true.'
    if not isinstance(data, dict):
        raise PlanError(shape)
    _check_keys(data, ("select", "compile", "eager"))
    is_eager = _unquoted("eager", data.get("eager", False))
    if "select" not in data or is_eager is not ("compile" not in data):
        raise PlanError(shape)
    selector = data["select"]
    if isinstance(selector, str):
        selector = _KEYWORD.sub(lambda keyword: keyword[0].lower(), selector)
    parse(selector)
    return Rule(
        selector if isinstance(selector, str) else tuple(selector),
        None if is_eager else _settings_from_data(data["compile"]),
    )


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


def _settings_from_data(data: Any) -> Settings:
    if not isinstance(data, dict):
        raise PlanError(f'Settings are an object such as {{"backend": "inductor"}}, not {data!r:.80}.')
    keywords = {name: _unquoted(name, value) for name, value in data.items()}
    if isinstance(options := keywords.get("options"), dict):
        keywords["options"] = {name: _option_from_data(name, value) for name, value in options.items()}
    if isinstance(dimensions := keywords.get("dynamic"), dict):
        keywords["dynamic"] = {name: _unquoted_numbers(value) for name, value in dimensions.items()}
    if isinstance(dynamo := keywords.get("dynamo"), dict):
        keywords["dynamo"] = {name: unquoted_boolean(value) for name, value in dynamo.items()}
    return Settings.of(**keywords)


def _unquoted_numbers(value: Any) -> Any:
    if isinstance(value, list):
        return [_unquoted_numbers(item) for item in value]
    return int(value) if isinstance(value, str) and re.fullmatch(r"\s*-?[0-9]{1,9}\s*", value) else value


def _option_to_data(name: str, value: Any) -> Any:
    if _is_json(value) and unquoted_boolean(value) is value:
        return value
    data = {_PYTHON: literal(value)}
    try:
        if _option_from_data(name, data) == value:
            return data
    except PlanError:
        pass  # Reported below, in terms of saving.
    what = "a callable" if callable(value) else "not plain data"
    raise PlanError(
        f"The option {name!r} is {what} ({literal(value):.80}), which a file cannot hold. "
        "Save the plan without it, and keep the Python that builds it: repr(plan)."
    )


def _option_from_data(name: str, data: Any) -> Any:
    if not isinstance(data, dict) or _PYTHON not in data:
        return unquoted_boolean(data)
    source = data[_PYTHON]
    problem = PlanError(f"The option {name!r} must hold a short Python literal, not {source!r:.80}.")
    if not isinstance(source, str) or len(source) > _MOST_PYTHON_CHARACTERS:
        raise problem
    try:
        return ast.literal_eval(source)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        raise problem from None


def _is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and key != _PYTHON and _is_json(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(_is_json, value))
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, str | int | None)


def _unquoted(name: str, value: Any) -> Any:
    if name not in _QUOTABLE or not isinstance(value, str):
        return value
    try:
        return _QUOTABLE[name].validate_python(value.strip())
    except pydantic.ValidationError as error:
        raise PlanError(f"Invalid {name}={value!r:.80}: {error.errors()[0]['msg']}.") from None


def _check_keys(data: dict[str, Any], known: tuple[str, ...]) -> None:
    for key in data:
        if key not in known:
            raise PlanError(f"There is no key {key!r:.80}. {did_you_mean(key, known)}")
