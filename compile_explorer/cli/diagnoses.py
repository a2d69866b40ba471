"""The commands that look for faults: `check`, `diff` and `blame`."""

import math
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import compile_explorer as ce
from compile_explorer.cli import options as o
from compile_explorer.cli.answers import Answer, Exit, replaces, require_outputs
from compile_explorer.cli.models import TrialOptions
from compile_explorer.cli.plan_options import OnePlanOptions
from compile_explorer.errors import FileError, TrialError
from compile_explorer.file_kinds import Kind
from compile_explorer.plans.file_format import plan_to_data
from compile_explorer.results.diagnoses.blame_report import Blame
from compile_explorer.results.diagnoses.check_report import Check
from compile_explorer.results.result_file import result_to_data


def check(
    chosen: OnePlanOptions,
    trial: TrialOptions,
    baseline: o.Baseline = None,
    save: Annotated[Path | None, typer.Option(help="Write a baseline.")] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> Answer:
    """Trace a plan, and list breaks, recompiles and fallbacks. It needs no weights and no compiler."""
    require_outputs(overwrite, save=(save, Kind.BASELINE))
    found = ce.check(*chosen.load(trial), baseline=baseline, **trial.where)
    if not found.ok and replaces(save, baseline):
        print("The baseline stays as it was. To accept this check, leave out --baseline.", file=sys.stderr)
        save = None
    data = {"ok": found.ok, "problems": found.problems, "graphs": found.graphs} | _fields(found)
    del data["regressions"], data["_layout"]
    # One that stopped early makes no baseline, and its answer says why.
    save = None if found.needs_values else save
    return Answer(found.document(), data, Exit.OK if found.ok else Exit.UNFIT, {found.save: save})


def diff(
    old: Annotated[Path, typer.Argument(help="What measure --save wrote.", show_default=False)],
    new: Annotated[Path, typer.Argument(help="A later result of the same workload.", show_default=False)],
    as_json: o.Json = False,
) -> Answer:
    """Set two saved results side by side. It exits 3 for a regression."""
    try:
        found = ce.diff(old, new)
    except TrialError as error:  # No trial has failed.
        raise FileError(f"Cannot compare {old} with {new}. {error}") from None
    members = ("regressed", "regressions", "speed", "fastest_steps", "typical_steps", "environment")
    data = {name: getattr(found, name) for name in members}
    data |= {"old": result_to_data(found.old), "new": result_to_data(found.new)}
    return Answer(found.document(), data, Exit.UNFIT if found.regressed else Exit.OK)


def blame(
    chosen: OnePlanOptions,
    trial: TrialOptions,
    rtol: o.Rtol = None,
    save_plan: Annotated[Path | None, typer.Option(help="Write the plan with the culprits eager.")] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> Answer:
    """Name the regions whose own outputs or gradients are wrong."""
    require_outputs(overwrite, save_plan=(save_plan, Kind.PLAN))
    found = ce.blame(*chosen.load(trial), rtol=rtol, **trial.where)
    data = {"culprits": found.culprits} | _fields(found)
    return Answer(found.document(), data, Exit.OK if found.ok else Exit.UNFIT, {found.plan.save: save_plan})


def _fields(found: Check | Blame) -> dict[str, Any]:
    fields: dict[str, Any] = _spelling_infinity(asdict(found) | {"plan": None})
    return fields | {"plan": plan_to_data(found.plan)}


def _spelling_infinity(value: Any) -> Any:
    """JSON has no such number."""
    if isinstance(value, dict):
        return {name: _spelling_infinity(held) for name, held in value.items()}
    return "Infinity" if value == math.inf else value
