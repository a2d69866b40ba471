"""What the commands `check`, `blame` and `diff` answer."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from compile_explorer.cli.answers import Answer, Exit
from compile_explorer.plans.file_format import plan_to_data
from compile_explorer.results.diagnoses.blame_report import Blame
from compile_explorer.results.diagnoses.check_report import Check
from compile_explorer.results.difference import Difference
from compile_explorer.results.result_file import result_to_data


def check_answer(found: Check, save: Path | None) -> Answer:
    data = {"ok": found.ok, "problems": found.problems, "graphs": found.graphs} | _fields(found)
    del data["regressions"], data["_layout"]
    # One that stopped early makes no baseline, and its answer says why.
    save = None if found.needs_values else save
    return Answer(repr(found), data, Exit.OK if found.ok else Exit.UNFIT, {found.save: save})


def blame_answer(found: Blame, save_plan: Path | None) -> Answer:
    data = {"culprits": found.culprits} | _fields(found)
    return Answer(repr(found), data, Exit.OK if found.ok else Exit.UNFIT, {found.plan.save: save_plan})


def diff_answer(found: Difference) -> Answer:
    members = ("regressed", "regressions", "speed", "speedup_ratio", "speedup_ratio_interval", "environment")
    data = {name: getattr(found, name) for name in members}
    data |= {"old": result_to_data(found.old), "new": result_to_data(found.new)}
    return Answer(repr(found), data, Exit.UNFIT if found.regressed else Exit.OK)


def _fields(found: Check | Blame) -> dict[str, Any]:
    fields: dict[str, Any] = _spelling_infinity(asdict(found) | {"plan": None})
    return fields | {"plan": plan_to_data(found.plan)}


def _spelling_infinity(value: Any) -> Any:
    """JSON has no such number."""
    if isinstance(value, dict):
        return {name: _spelling_infinity(held) for name, held in value.items()}
    return "Infinity" if value == math.inf else value
