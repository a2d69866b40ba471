"""Results as versioned JSON."""

import json
import math
from dataclasses import fields, replace
from typing import Any, cast

import pydantic

from compile_explorer.errors import FileError, PlanError
from compile_explorer.files import FilePath, header_problem, read_json, write_atomically
from compile_explorer.plans.file_format import plan_from_data, plan_to_data
from compile_explorer.plans.literals import literal
from compile_explorer.plans.plan import Plan
from compile_explorer.plans.settings import Settings
from compile_explorer.results.result import Result

FORMAT = "compile_explorer.result"
VERSION = 1
MAX_BYTES = 64 * 2**20

_POSITIVE = ("speedup", "step_ms", "step_p95_ms", "eager_step_ms", "eager_step_p95_ms")
_NOT_NEGATIVE = ("compile_s", "warm_compile_s", "toolchain_s", "break_even_steps")
_PLAIN_FIELDS: dict[str, pydantic.TypeAdapter[Any]] = {
    field.name: pydantic.TypeAdapter(cast(Any, field.type))
    for field in fields(Result)
    if field.name not in ("plan", "artifacts")
}


def save_result(result: Result, path: FilePath) -> None:
    write_atomically(path, json.dumps(result_to_data(result), indent=1, allow_nan=False) + "\n")


def load_result(path: FilePath) -> Result:
    data = read_json(path, max_bytes=MAX_BYTES)
    try:
        return result_from_data(data)
    except (FileError, PlanError) as error:
        raise FileError(f"Cannot load a result from {path}. {error}") from None


def result_to_data(result: Result) -> dict[str, Any]:
    data = {"format": FORMAT, "version": VERSION, "plan": plan_to_data(_with_callables_named(result.plan))}
    data |= {
        name: kind.dump_python(getattr(result, name), mode="json") for name, kind in _PLAIN_FIELDS.items()
    }
    # JSON has no infinity, which is the difference of a NaN output from eager's.
    if result.largest_difference == float("inf"):
        data["largest_difference"] = "Infinity"
    return data


def result_from_data(data: Any) -> Result:
    if problem := header_problem(data, FORMAT, VERSION, "ce.Plan.load reads plans."):
        raise FileError(problem)
    # Every field must be there, or a misspelt one would quietly take its default.
    if missing := [name for name in ("plan", *_PLAIN_FIELDS) if name not in data]:
        raise FileError(f"It lacks {', '.join(map(repr, missing))}. Save the result again.")
    values = {name: _checked(name, kind, data[name]) for name, kind in _PLAIN_FIELDS.items()}
    for name, value in values.items():
        if name in _POSITIVE + _NOT_NEGATIVE and not _is_possible(name, value):
            raise FileError(
                f"{name} is {value}, which no trial measures. Correct it, or save the result again."
            )
    if values["verdict"] is None and not values["reason"]:
        raise FileError("It has neither a verdict nor a reason for having none. Save the result again.")
    for path, status in data["regions"].items():
        if "state" not in status:  # It would read as "pending".
            raise FileError(f"It lacks regions.{path}.state. Save the result again.")
    return Result(plan=plan_from_data(data["plan"]), **values)


def _is_possible(name: str, value: float | None) -> bool:
    return value is None or (math.isfinite(value) and (value > 0 or (value == 0 and name in _NOT_NEGATIVE)))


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
    return Plan(rules, savable(plan.function_settings))
