"""The commands that look for faults: `check`, `diff` and `blame`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import compile_explorer as ce
from compile_explorer.cli import options as o
from compile_explorer.cli.answers import Answer, Exit, Writer, as_data, replaces, require_outputs
from compile_explorer.cli.models import TrialOptions
from compile_explorer.cli.plan_options import OnePlanOptions
from compile_explorer.errors import FileError, TrialError
from compile_explorer.file_kinds import Kind
from compile_explorer.results.result_file import result_to_data
from compile_explorer.runtime.reproducer import require_reproducer_folder
from compile_explorer.worker.diagnosing.rehearsing import card_to_rehearse


def check(
    chosen: OnePlanOptions,
    trial: TrialOptions,
    baseline: o.Baseline = None,
    save: Annotated[Path | None, typer.Option(help="Write a baseline.")] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> Answer:
    """Trace a plan, and list breaks, recompiles and fallbacks. It needs no weights and no compiler.

    With --device cuda it rehearses the plan for a card, which need not be there.
    """
    require_outputs(overwrite, save=(save, Kind.BASELINE))
    card = trial.device if (trial.device or "").startswith("cuda") else None
    if card:
        card_to_rehearse(card, ce.Plan())  # Before a model is built or fetched.
        trial = replace(trial, device=None)
    found = ce.check(*chosen.load(trial), baseline=baseline, device=card, **trial.where)
    if not found.ok and replaces(save, baseline):
        print("The baseline stays as it was. To accept this check, leave out --baseline.", file=sys.stderr)
        save = None
    data = {"ok": found.ok, "problems": found.problems, "graphs": found.graphs} | as_data(found)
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
    save_reproducer: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write a script that shows the fault by itself.")
    ] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> Answer:
    """Name the regions whose own outputs or gradients are wrong."""
    require_outputs(overwrite, save_plan=(save_plan, Kind.PLAN))
    if save_reproducer:
        require_reproducer_folder(save_reproducer, overwrite)
    found = ce.blame(*chosen.load(trial), rtol=rtol, **trial.where)
    if save_reproducer and found.why_no_reproducer:
        print(f"There is no reproducer, since {found.why_no_reproducer.rstrip('.')}.", file=sys.stderr)
        save_reproducer = None
    data = {"culprits": found.culprits, "why_no_reproducer": found.why_no_reproducer} | as_data(found)
    del data["_reproducer"]
    files: dict[Writer, Path | None] = {found.plan.save: save_plan, found.save_reproducer: save_reproducer}
    return Answer(found.document(), data, Exit.OK if found.ok else Exit.UNFIT, files)
