"""The commands that time steps: `measure`, `compare`, `tune` and `profile`."""

from pathlib import Path
from typing import Annotated

import typer

import compile_explorer as ce
from compile_explorer.cli import options as o
from compile_explorer.cli.answers import Answer, Exit, Writer, as_data, require_outputs
from compile_explorer.cli.models import TrialOptions
from compile_explorer.cli.plan_options import (
    OWN,
    PLAN_HELP,
    OnePlanOptions,
    TracingOptions,
    load_plans,
    own_plan,
)
from compile_explorer.cli.save_compiled import CompiledCode
from compile_explorer.errors import TrialError
from compile_explorer.file_kinds import Kind
from compile_explorer.plans.file_format import plan_to_data
from compile_explorer.results.comparison_file import comparison_to_data
from compile_explorer.results.ranking import MOST_STEPS
from compile_explorer.results.result_file import result_to_data
from compile_explorer.sessions.executors import Executor
from compile_explorer.sessions.progress import shown_progress
from compile_explorer.sessions.ray_sessions import import_ray
from compile_explorer.sessions.session import Session
from compile_explorer.trials.compare import CANCELLED
from compile_explorer.trials.nsys import require_nsys_folder
from compile_explorer.trials.tune import TUNE_BUDGET_S, TUNE_STEPS, as_bytes
from compile_explorer.worker.jobs.measure_job import SAMPLING_S, MeasureJob


def measure(
    chosen: OnePlanOptions,
    trial: TrialOptions,
    sampling_s: o.Sampling = SAMPLING_S,
    warm_compile: o.WarmCompile = True,
    rtol: o.Rtol = None,
    save: Annotated[Path | None, typer.Option(help="Write the result as JSON.")] = None,
    save_compiled: Annotated[
        Path | None, typer.Option(help="Write the code, for ce.apply(compiled=).")
    ] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> Answer:
    """Time one plan against eager."""
    require_outputs(overwrite, save=(save, Kind.RESULT), save_compiled=(save_compiled, Kind.COMPILED))
    workload, plan = chosen.load(trial)
    job = MeasureJob(
        plan,
        sampling_s,
        warm_compile,
        for_ranking=save is not None,  # A saved result will be held against another.
        rtol=rtol,
        sends_compiled=save_compiled is not None,
        is_last=True,
    )
    with shown_progress(True) as show, Session(workload, warm=False, **trial.where) as session:
        compiled = CompiledCode(show)
        result = session.start(job, compiled.listen).wait()
    files: dict[Writer, Path | None] = {
        result.save: save,
        compiled.save: save_compiled if result.matches_eager is not False else None,
    }
    return Answer(result.document(), result_to_data(result), _fitness(result), files)


def compare(
    *,
    plan: Annotated[
        list[str] | None, typer.Option(help=f"{PLAN_HELP} Repeat it. The default is regional and full.")
    ] = None,
    backend: Annotated[list[str] | None, typer.Option(help="Repeat it to try each plan with each.")] = None,
    mode: o.Mode = None,
    tracing: TracingOptions,
    trial: TrialOptions,
    sampling_s: o.Sampling = SAMPLING_S,
    warm_compile: o.WarmCompile = True,
    ray: o.Ray = None,
    save: Annotated[Path | None, typer.Option(help="Write the comparison as JSON.")] = None,
    csv: Annotated[Path | None, typer.Option(help="Write it as CSV.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write a report with the plot.")] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> Answer:
    """Time several plans, and tell which is best for how many steps."""
    require_outputs(
        overwrite, save=(save, Kind.COMPARISON), csv=(csv, Kind.TABLE), html=(html, Kind.COMPARISON_REPORT)
    )
    plans = load_plans(plan or ["regional", "full"], backend or [], tracing.settings(mode=mode))
    workload = trial.workload(runs_here=not ray)
    if OWN in plans:
        plans[OWN] = own_plan(workload)
    found = ce.compare(
        workload,
        plans,
        sampling_s=sampling_s,
        warm_compile=warm_compile,
        executor=_executor(ray),
        **trial.where,
    )
    code = Exit.TRIAL_FAILED if found.failures else max(map(_fitness, found.values()))
    code = Exit.INTERRUPTED if CANCELLED in found.failures.values() else code
    data = comparison_to_data(found, found.failures)
    return Answer(
        found.document(), data, code, {found.save: save, found.save_csv: csv, found.save_html: html}
    )


def _size(text: str | None) -> str | None:
    try:
        return text and str(as_bytes(text))
    except TrialError as error:
        raise typer.BadParameter(str(error)) from None


def tune(
    *,
    steps: Annotated[int, typer.Option(min=1, max=MOST_STEPS, help="The length of the job.")] = TUNE_STEPS,
    budget_s: Annotated[
        float, typer.Option(min=0, help="The longest that the search may take.")
    ] = TUNE_BUDGET_S,
    max_memory: Annotated[
        str | None, typer.Option(help="The most for a step, such as 24GiB.", callback=_size)
    ] = None,
    backend: Annotated[list[str] | None, typer.Option(help="Try these backends only. Repeat it.")] = None,
    mode: Annotated[list[str] | None, typer.Option(help="Try these modes only. Repeat it.")] = None,
    tracing: TracingOptions,
    trial: TrialOptions,
    ray: o.Ray = None,
    save_plan: Annotated[Path | None, typer.Option(help="Write the best plan as JSON.")] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> Answer:
    """Find the best plan for a job of a given length. Ctrl-C gives the best so far."""
    require_outputs(overwrite, save_plan=(save_plan, Kind.PLAN))
    is_narrowed = backend or mode or tracing.settings()
    modes: list[str | None] = [*(mode or [])] or [None]
    candidates = [tracing.settings(b, m) for b in backend or ["auto"] for m in modes] if is_narrowed else None
    workload = trial.workload(runs_here=not ray)
    found = ce.tune(
        workload, steps, budget_s, max_memory, candidates=candidates, executor=_executor(ray), **trial.where
    )
    data = {name: value for name, value in vars(found).items() if name != "blocks"}
    data |= {
        "plan": plan_to_data(found.plan),
        "results": {n: result_to_data(r) for n, r in found.results.items()},
    }
    code = Exit.OK if found.within_memory and found.confirmed else Exit.UNFIT
    code = Exit.TRIAL_FAILED if found.failures and not (found.results or found.blocks) else code
    code = Exit.INTERRUPTED if found.stopped == "cancelled" else code
    # The file may hold a plan that was measured.
    return Answer(found.document(), data, code, {found.plan.save: save_plan if found.confirmed else None})


def profile(
    chosen: OnePlanOptions,
    trial: TrialOptions,
    rows: Annotated[int, typer.Option(min=1, help="How many modules to list.")] = 20,
    trace: Annotated[Path | None, typer.Option(help="Write the trace for Perfetto.")] = None,
    nsys: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Run nothing: fill this folder, and print the nsys command."),
    ] = None,
    save_plan: Annotated[Path | None, typer.Option(help="Write the best advice's plan as JSON.")] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> Answer:
    """Show where the time goes, and what to try. With --plan eager, nothing compiles."""
    require_outputs(overwrite, trace=(trace, Kind.TRACE), save_plan=(save_plan, Kind.PLAN))
    if nsys:
        require_nsys_folder(nsys, overwrite)
    if nsys and (trace or save_plan):
        raise typer.BadParameter("--nsys runs nothing, so there is no --trace or --save-plan to write.")
    workload, plan = chosen.load(trial, runs_here=not nsys)
    if nsys:
        command = ce.nsys_command(workload, plan, nsys, overwrite=overwrite)
        return Answer(command, {"command": command})
    found = ce.profile(workload, plan, **trial.where)
    data = {name: as_data(value) for name, value in vars(found).items() if name != "packed_trace"}
    advised = next(entry.plan for entry in found.advice if entry.plan)
    is_eager = found.regions and not any(status.ran_compiled for status in found.regions.values())
    code = Exit.UNFIT if is_eager else Exit.OK
    return Answer(found.document(rows), data, code, {found.save_trace: trace, advised.save: save_plan})


def _fitness(result: ce.Result) -> Exit:
    return Exit.OK if result.matches_eager and result.verdict else Exit.UNFIT


def _executor(address: str | None) -> Executor:
    if address is None:
        return "local"
    try:
        import_ray().init(address=address, ignore_reinit_error=True)
    except (OSError, ValueError, RuntimeError) as error:
        raise TrialError(
            f"Cannot join the Ray cluster at {address}: {error} Start one with ray start --head."
        ) from error
    return "ray"
