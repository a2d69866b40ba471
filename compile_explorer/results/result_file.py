"""Results as versioned JSON."""

import json
import math
from dataclasses import fields
from typing import Any, Self

import pydantic

from compile_explorer.errors import FileError
from compile_explorer.file_kinds import Kind, save
from compile_explorer.files import FilePath
from compile_explorer.formats.saved_file import SavedFile
from compile_explorer.formats.validation import brief, place_of
from compile_explorer.plans.file_format import SavedPlan, record_of
from compile_explorer.results.result import Result

_ADDED_LATER: dict[str, Any] = {"batches": []} | dict.fromkeys(
    ("eager_mean_step_ms", "parts", "eager_parts", "compile_phases", "warm_up_batches")
)
"""Fields that the first release did not write."""
_TYPES: dict[str, Any] = {
    field.name: field.type
    for field in fields(Result)
    if field.name not in ("plan", "suggested_plan", "artifacts", "kernels")
}
# No field has a default, or one that a file lacks would take it in silence.
_Findings: Any = pydantic.create_model(
    "_Findings",
    __config__={"allow_inf_nan": False, "revalidate_instances": "always", "defer_build": True},
    **_TYPES,
)


class SavedResult(SavedFile, _Findings):
    FORMAT = "compile_explorer.result"
    VERSION = 2
    MAX_BYTES = 64 * 2**20
    NOUN = "result"
    HINT = "ce.Plan.load reads plans."

    plan: SavedPlan
    suggested_plan: SavedPlan | None = None

    def result(self) -> Result:
        suggested = self.suggested_plan.plan() if self.suggested_plan else None
        findings = {name: getattr(self, name) for name in _TYPES}
        return Result(plan=self.plan.plan(), suggested_plan=suggested, **findings)

    @classmethod
    def upgraded(cls, data: dict[str, Any], version: int) -> dict[str, Any]:
        own = {key: data[key] for key in data if key in cls.model_fields}  # A user may have added remarks.
        return _ADDED_LATER | ({"model": None} if version == 1 else {}) | own

    @pydantic.field_validator("regions", mode="wrap")
    @classmethod
    def _each_with_its_state(cls, saved: Any, validate: pydantic.ValidatorFunctionWrapHandler) -> Any:
        for path in (regions := validate(saved)):
            if "state" not in saved[path]:  # It would read as "pending".
                raise ValueError(f"{path!r:.200} lacks 'state'.")
        return regions

    @pydantic.model_validator(mode="after")
    def _verdict_or_reason(self) -> Self:
        if self.verdict is None and not self.reason:
            raise ValueError("It has neither a verdict nor a reason for having none. Save the result again.")
        return self


def save_result(result: Result, path: FilePath, overwrite: bool) -> None:
    save(path, json.dumps(result_to_data(result), indent=1, allow_nan=False) + "\n", Kind.RESULT, overwrite)


def result_to_data(result: Result) -> dict[str, Any]:
    if problem := why_impossible(result):
        raise FileError(f"This result cannot be saved: {problem}. Measure again.")
    data = SavedResult.header()
    for name, plan in {"plan": result.plan, "suggested_plan": result.suggested_plan}.items():
        data[name] = plan and record_of(plan)
    data |= _Findings.model_validate(result, from_attributes=True).model_dump(mode="json")
    data["why"] = result.why  # For whoever reads the file. Loading works it out again.
    # JSON has no infinity, which is the difference of a NaN output from eager's.
    if result.largest_difference == math.inf:
        data["largest_difference"] = "Infinity"
    return data


def why_impossible(result: Result) -> str | None:
    """Names a figure, such as a NaN, that ranking and plots could not work with and JSON could not hold."""
    try:
        _Findings.model_validate(result, from_attributes=True)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        return f"{place_of(problem)} is {brief(problem['input'])}, which no trial measures"
    return None
