"""Results as versioned JSON."""

import json
import sys
from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any, cast

import pydantic

from compile_explorer.errors import FileError, PlanError
from compile_explorer.file_kinds import Kind, save
from compile_explorer.files import FilePath, header_problem, read_json
from compile_explorer.plans.file_format import plan_from_data, plan_to_data
from compile_explorer.plans.literals import literal
from compile_explorer.plans.plan import Plan
from compile_explorer.plans.settings import Settings
from compile_explorer.results.result import Result

FORMAT = "compile_explorer.result"
VERSION = 2
"""The newest that can be read. A result that came from version 1 is written in that again."""
MAX_BYTES = 64 * 2**20

_POSITIVE = (
    "speedup",
    "speedup_interval.0",
    "speedup_interval.1",
    "step_ms",
    "step_p95_ms",
    "eager_step_ms",
    "eager_step_p95_ms",
    "eager_mean_step_ms",
)
_ADDED_LATER: dict[str, Any] = {"eager_mean_step_ms": None, "batches": [], "suggested_plan": None}
"""Fields that the first release did not write."""
_NOT_NEGATIVE = ("compile_s", "warm_compile_s", "toolchain_s", "break_even_steps")
_PLAIN_FIELDS: dict[str, pydantic.TypeAdapter[Any]] = {
    field.name: pydantic.TypeAdapter(cast(Any, field.type))
    for field in fields(Result)
    if field.name not in ("plan", "suggested_plan", "artifacts")
}


def save_result(result: Result, path: FilePath, overwrite: bool) -> None:
    save(path, json.dumps(result_to_data(result), indent=1, allow_nan=False) + "\n", Kind.RESULT, overwrite)


def load_result(path: FilePath) -> Result:
    data = read_json(path, max_bytes=MAX_BYTES)
    try:
        return result_from_data(data)
    except (FileError, PlanError) as error:
        raise FileError(f"Cannot load a result from {path}. {error}") from None


def result_to_data(result: Result) -> dict[str, Any]:
    if problem := why_impossible(result):
        raise FileError(f"This result cannot be saved: {problem}. Measure again.")
    data: dict[str, Any] = {"format": FORMAT, "version": VERSION}
    data["plan"] = plan_to_data(_with_callables_named(result.plan))
    data |= {
        name: kind.dump_python(getattr(result, name), mode="json") for name, kind in _PLAIN_FIELDS.items()
    }
    suggested = result.suggested_plan
    data["suggested_plan"] = suggested and plan_to_data(_with_callables_named(suggested))
    # JSON has no infinity, which is the difference of a NaN output from eager's.
    if result.largest_difference == float("inf"):
        data["largest_difference"] = "Infinity"
    return data


def result_from_data(data: Any) -> Result:
    if problem := header_problem(data, FORMAT, VERSION, "ce.Plan.load reads plans."):
        raise FileError(problem)
    data = _ADDED_LATER | ({"model": None} if float(data["version"]) == 1 else {}) | data
    # Every field must be there, or a misspelt one would quietly take its default.
    if missing := [name for name in ("plan", *_PLAIN_FIELDS) if name not in data]:
        raise FileError(f"It lacks {', '.join(map(repr, missing))}. Save the result again.")
    values = {name: _checked(name, kind, data[name]) for name, kind in _PLAIN_FIELDS.items()}
    if values["verdict"] is None and not values["reason"]:
        raise FileError("It has neither a verdict nor a reason for having none. Save the result again.")
    for path, status in data["regions"].items():
        if "state" not in status:  # It would read as "pending".
            raise FileError(f"It lacks regions.{path}.state. Save the result again.")
    if data["suggested_plan"] is not None:
        values["suggested_plan"] = plan_from_data(data["suggested_plan"])
    result = Result(plan=plan_from_data(data["plan"]), **values)
    if problem := why_impossible(result):
        raise FileError(f"{problem}. Correct it, or save the result again.")
    return result


def why_impossible(result: Result) -> str | None:
    """Names a figure, such as a NaN, that ranking and plots could not work with and JSON could not hold."""
    for name in _PLAIN_FIELDS:
        for place, value in _numbers(name, getattr(result, name)):
            if not _is_possible(place, value):
                return f"{place} is {value}, which no trial measures"
    return None


def _numbers(place: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, int | float):
        yield place, value
    elif is_dataclass(value):
        yield from _numbers(place, vars(value))
    elif isinstance(value, tuple | dict):
        parts = enumerate(value) if isinstance(value, tuple) else value.items()
        for key, held in parts:
            yield from _numbers(f"{place}.{key}", held)


def _is_possible(name: str, value: float) -> bool:
    if name == "largest_difference":
        return value >= 0
    is_finite = abs(value) <= sys.float_info.max
    if name.startswith("batches."):
        return is_finite and value >= 0
    return is_finite and (value > 0 if name in _POSITIVE else value >= 0 or name not in _NOT_NEGATIVE)


def _checked(name: str, kind: pydantic.TypeAdapter[Any], value: Any) -> Any:
    try:
        return kind.validate_python(value, extra="forbid")
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, (name, *problem["loc"])))
        raise FileError(
            f"{place} is {problem['input']!r:.60}: {problem['msg']}. Correct it, or save the result again."
        ) from None


def _with_callables_named(plan: Plan) -> Plan:
    """A measurement is worth keeping even if its plan holds code, which then is kept by name only."""

    def named(value: Any) -> Any:
        return f"<callable {literal(value)}>" if callable(value) else value

    def savable(settings: Settings | None) -> Settings | None:
        if settings is None:
            return None
        options = {key: named(value) for key, value in (settings.options or {}).items()} or None
        return settings.model_copy(update={"backend": named(settings.backend), "options": options})

    rules = tuple(replace(rule, settings=savable(rule.settings)) for rule in plan.rules)
    return replace(plan, rules=rules, function_settings=savable(plan.function_settings))
