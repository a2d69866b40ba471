"""The commands. Each one turns its arguments into a call of the library, and gives an `Answer`."""

import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

import compile_explorer as ce
from compile_explorer.cli import options as o
from compile_explorer.cli import running, tree_listing
from compile_explorer.cli.answers import Answer, Exit, answering, replaces, require_outputs
from compile_explorer.cli.diagnoses import blame_answer, check_answer, diff_answer
from compile_explorer.cli.doctor import run_checks
from compile_explorer.cli.models import (
    OWN,
    is_plan_file,
    load_plan,
    load_structure,
    load_workload,
    own_plan,
    plan_settings,
)
from compile_explorer.cli.save_compiled import CompiledCode
from compile_explorer.errors import FileError, SelectorError, TrialError
from compile_explorer.file_kinds import Kind
from compile_explorer.plans.file_format import plan_to_data
from compile_explorer.results.comparison_file import comparison_to_data
from compile_explorer.results.ranking import MOST_STEPS
from compile_explorer.results.result_file import result_to_data
from compile_explorer.results.text import one_line, text_table
from compile_explorer.sessions.executors import Executor
from compile_explorer.sessions.progress import shown_progress
from compile_explorer.sessions.ray_sessions import import_ray
from compile_explorer.sessions.session import TIME_LIMIT_S, Session
from compile_explorer.sessions.spare_worker import start_spare
from compile_explorer.structure.tree import ModuleTree
from compile_explorer.trials import nsys
from compile_explorer.trials.compare import CANCELLED
from compile_explorer.trials.nsys import require_nsys_folder
from compile_explorer.trials.tune import TUNE_BUDGET_S, TUNE_STEPS, as_bytes
from compile_explorer.worker.jobs.measure_job import SAMPLING_S, MeasureJob
from compile_explorer.worker.jobs.replay_job import REPEATS
from compile_explorer.workloads.named.quantisation import missing_quantisation

app = typer.Typer(
    help="Which parts of a model should be compiled, with what, and is it worth it?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"compile-explorer {ce.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> None:
    # On Windows a redirected stream has a code page that lacks the tree's lines.
    if sys.argv[1:2] != ["run"]:
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        app(prog_name="compile-explorer")
    except running.Interrupted:
        sys.excepthook = lambda *printed_already: None
        raise KeyboardInterrupt from None


@app.command()
@answering
def tree(
    model: o.Model,
    select: Annotated[str | None, typer.Option(help="List what this selector matches.")] = None,
    depth: Annotated[int, typer.Option(min=0, help="How many levels to draw.")] = 4,
    as_json: o.Json = False,
) -> Answer:
    """Show the model's modules and repeated blocks. No weights are downloaded."""
    module = load_structure(model)
    modules, paths = ModuleTree(module), None if select is None else ce.select(module, select)
    if method := missing_quantisation(module):
        print(f"warning: Plain layers are shown in place of quantised ones ({method}).", file=sys.stderr)
    if paths == []:
        raise SelectorError(f"The selector {select!r} matches nothing. Leave it out to see the tree.")
    text = tree_listing.matches_text(modules, paths) if paths else tree_listing.tree_text(modules, depth)
    return Answer(text, tree_listing.tree_data(modules, paths))


@app.command()
@answering
def measure(
    model: o.Model,
    plan: o.OnePlan = "regional",
    backend: o.Backend = None,
    mode: o.Mode = None,
    dynamic: o.Dynamic = None,
    dimensions: o.Dimensions = None,
    fullgraph: o.Fullgraph = False,
    kind: o.Kind = None,
    dtype: o.Dtype = None,
    device: o.Device = None,
    autocast: o.Autocast = None,
    batch_size: o.BatchSize = None,
    sequence_length: o.SequenceLength = None,
    layers: o.Layers = None,
    sampling_s: o.Sampling = SAMPLING_S,
    warm_compile: o.WarmCompile = True,
    rtol: o.Rtol = None,
    time_limit_s: o.TimeLimit = TIME_LIMIT_S,
    in_process: o.InProcess = False,
    save: Annotated[Path | None, typer.Option(help="Write the result as JSON.")] = None,
    save_compiled: Annotated[
        Path | None, typer.Option(help="Write the code, for ce.apply(compiled=).")
    ] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> Answer:
    """Time one plan against eager."""
    require_outputs(overwrite, save=(save, Kind.RESULT), save_compiled=(save_compiled, Kind.COMPILED))
    job = MeasureJob(
        load_plan(plan, plan_settings(backend, mode, dynamic, dimensions, fullgraph)),
        sampling_s,
        warm_compile,
        for_ranking=save is not None,  # A saved result will be held against another.
        rtol=rtol,
        sends_compiled=save_compiled is not None,
    )
    workload = _workload(
        model, kind, dtype, device, autocast, batch_size, sequence_length, layers, not in_process
    )
    job = replace(job, plan=own_plan(workload)) if plan == OWN else job
    with (
        shown_progress(True) as show,
        Session(workload, in_process, warm=False, time_limit_s=time_limit_s) as session,
    ):
        compiled = CompiledCode(show)
        result = session.start(job, compiled.listen).wait()
    files = {result.save: save, compiled.save: save_compiled if result.matches_eager is not False else None}
    return Answer(repr(result), result_to_data(result), _fitness(result), {**files})


@app.command()
@answering
def compare(
    model: o.Model,
    plan: Annotated[
        list[str] | None, typer.Option(help=f"{o.PLAN_HELP} Repeat it. The default is regional and full.")
    ] = None,
    backend: Annotated[list[str] | None, typer.Option(help="Repeat it to try each plan with each.")] = None,
    mode: o.Mode = None,
    dynamic: o.Dynamic = None,
    dimensions: o.Dimensions = None,
    fullgraph: o.Fullgraph = False,
    kind: o.Kind = None,
    dtype: o.Dtype = None,
    device: o.Device = None,
    autocast: o.Autocast = None,
    batch_size: o.BatchSize = None,
    sequence_length: o.SequenceLength = None,
    layers: o.Layers = None,
    sampling_s: o.Sampling = SAMPLING_S,
    warm_compile: o.WarmCompile = True,
    time_limit_s: o.TimeLimit = TIME_LIMIT_S,
    in_process: o.InProcess = False,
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
    plans = _plans(
        plan or ["regional", "full"], backend or [], plan_settings(None, mode, dynamic, dimensions, fullgraph)
    )
    workload = _workload(
        model, kind, dtype, device, autocast, batch_size, sequence_length, layers, not (in_process or ray)
    )
    found = ce.compare(
        workload,
        plans | ({OWN: own_plan(workload)} if OWN in plans else {}),
        sampling_s=sampling_s,
        warm_compile=warm_compile,
        executor=_executor(ray),
        in_process=in_process,
        time_limit_s=time_limit_s,
    )
    code = Exit.TRIAL_FAILED if found.failures else max(map(_fitness, found.values()))
    code = Exit.INTERRUPTED if CANCELLED in found.failures.values() else code
    data = comparison_to_data(found, found.failures)
    return Answer(repr(found), data, code, {found.save: save, found.save_csv: csv, found.save_html: html})


def _size(text: str | None) -> str | None:
    try:
        return text and str(as_bytes(text))
    except TrialError as error:
        raise typer.BadParameter(str(error)) from None


@app.command()
@answering
def tune(
    model: o.Model,
    steps: Annotated[int, typer.Option(min=1, max=MOST_STEPS, help="The length of the job.")] = TUNE_STEPS,
    budget_s: Annotated[
        float, typer.Option(min=0, help="The longest that the search may take.")
    ] = TUNE_BUDGET_S,
    max_memory: Annotated[
        str | None, typer.Option(help="The most for a step, such as 24GiB.", callback=_size)
    ] = None,
    backend: Annotated[list[str] | None, typer.Option(help="Try these backends only. Repeat it.")] = None,
    mode: Annotated[list[str] | None, typer.Option(help="Try these modes only. Repeat it.")] = None,
    dynamic: o.Dynamic = None,
    dimensions: o.Dimensions = None,
    fullgraph: o.Fullgraph = False,
    kind: o.Kind = None,
    dtype: o.Dtype = None,
    device: o.Device = None,
    autocast: o.Autocast = None,
    batch_size: o.BatchSize = None,
    sequence_length: o.SequenceLength = None,
    layers: o.Layers = None,
    time_limit_s: o.TimeLimit = TIME_LIMIT_S,
    in_process: o.InProcess = False,
    ray: o.Ray = None,
    save_plan: Annotated[Path | None, typer.Option(help="Write the best plan as JSON.")] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> Answer:
    """Find the best plan for a job of a given length. Ctrl-C gives the best so far."""
    require_outputs(overwrite, save_plan=(save_plan, Kind.PLAN))
    is_narrowed = backend or mode or dynamic is not None or dimensions or fullgraph
    modes: list[str | None] = [*(mode or [])] or [None]
    candidates = [
        plan_settings(b, m, dynamic, dimensions, fullgraph) for b in backend or ["auto"] for m in modes
    ]
    found = ce.tune(
        _workload(
            model, kind, dtype, device, autocast, batch_size, sequence_length, layers, not (in_process or ray)
        ),
        steps,
        budget_s,
        max_memory,
        candidates=candidates if is_narrowed else None,
        executor=_executor(ray),
        in_process=in_process,
        time_limit_s=time_limit_s,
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
    return Answer(repr(found), data, code, {found.plan.save: save_plan if found.confirmed else None})


@app.command()
@answering
def profile(
    model: o.Model,
    plan: o.OnePlan = "regional",
    backend: o.Backend = None,
    mode: o.Mode = None,
    dynamic: o.Dynamic = None,
    dimensions: o.Dimensions = None,
    fullgraph: o.Fullgraph = False,
    kind: o.Kind = None,
    dtype: o.Dtype = None,
    device: o.Device = None,
    autocast: o.Autocast = None,
    batch_size: o.BatchSize = None,
    sequence_length: o.SequenceLength = None,
    layers: o.Layers = None,
    time_limit_s: o.TimeLimit = TIME_LIMIT_S,
    in_process: o.InProcess = False,
    rows: Annotated[int, typer.Option(min=1, help="How many modules to list.")] = 20,
    trace: Annotated[Path | None, typer.Option(help="Write the trace for Perfetto.")] = None,
    nsys: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Run nothing: fill this folder, and print the nsys command."),
    ] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> Answer:
    """Show the time of each module, eager beside compiled."""
    require_outputs(overwrite, trace=(trace, Kind.TRACE))
    if nsys:
        require_nsys_folder(nsys, overwrite)
    if nsys and trace:
        raise typer.BadParameter("--nsys runs nothing, so there is no --trace to write.")
    chosen = load_plan(plan, plan_settings(backend, mode, dynamic, dimensions, fullgraph))
    workload = _workload(
        model, kind, dtype, device, autocast, batch_size, sequence_length, layers, not (in_process or nsys)
    )
    chosen = own_plan(workload) if plan == OWN else chosen
    if nsys:
        command = ce.nsys_command(workload, chosen, nsys, overwrite=overwrite)
        return Answer(command, {"command": command})
    found = ce.profile(workload, chosen, in_process=in_process, time_limit_s=time_limit_s)
    data = {name: value for name, value in vars(found).items() if name != "packed_trace"}
    data |= {
        name: {path: asdict(value) for path, value in data[name].items()}
        for name in ("eager", "planned", "regions")
    }
    is_eager = found.regions and not any(status.ran_compiled for status in found.regions.values())
    code = Exit.UNFIT if is_eager else Exit.OK
    return Answer(found.table(rows), data | {"plan": plan_to_data(chosen)}, code, {found.save_trace: trace})


app.command(context_settings=running.SETTINGS)(running.run)


@app.command()
@answering
def check(
    model: o.Model,
    plan: o.OnePlan = "regional",
    backend: o.Backend = None,
    mode: o.Mode = None,
    dynamic: o.Dynamic = None,
    dimensions: o.Dimensions = None,
    fullgraph: o.Fullgraph = False,
    kind: o.Kind = None,
    dtype: o.Dtype = None,
    device: o.Device = None,
    autocast: o.Autocast = None,
    batch_size: o.BatchSize = None,
    sequence_length: o.SequenceLength = None,
    layers: o.Layers = None,
    time_limit_s: o.TimeLimit = TIME_LIMIT_S,
    in_process: o.InProcess = False,
    baseline: o.Baseline = None,
    save: Annotated[Path | None, typer.Option(help="Write a baseline.")] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> Answer:
    """Trace a plan, and list breaks, recompiles and fallbacks. It needs no weights and no compiler."""
    require_outputs(overwrite, save=(save, Kind.BASELINE))
    chosen = load_plan(plan, plan_settings(backend, mode, dynamic, dimensions, fullgraph))
    workload = _workload(
        model, kind, dtype, device, autocast, batch_size, sequence_length, layers, not in_process
    )
    chosen = own_plan(workload) if plan == OWN else chosen
    found = ce.check(workload, chosen, baseline=baseline, in_process=in_process, time_limit_s=time_limit_s)
    if not found.ok and replaces(save, baseline):
        print("The baseline stays as it was. To accept this check, leave out --baseline.", file=sys.stderr)
        save = None
    return check_answer(found, save)


@app.command()
@answering
def diff(
    old: Annotated[Path, typer.Argument(help="What measure --save wrote.", show_default=False)],
    new: Annotated[Path, typer.Argument(help="A later result of the same workload.", show_default=False)],
    as_json: o.Json = False,
) -> Answer:
    """Set two saved results side by side. It exits 3 for a regression."""
    try:
        return diff_answer(ce.diff(old, new))
    except TrialError as error:  # No trial has failed.
        raise FileError(f"Cannot compare {old} with {new}. {error}") from None


@app.command()
@answering
def blame(
    model: o.Model,
    plan: o.OnePlan = "regional",
    backend: o.Backend = None,
    mode: o.Mode = None,
    dynamic: o.Dynamic = None,
    dimensions: o.Dimensions = None,
    fullgraph: o.Fullgraph = False,
    kind: o.Kind = None,
    dtype: o.Dtype = None,
    device: o.Device = None,
    autocast: o.Autocast = None,
    batch_size: o.BatchSize = None,
    sequence_length: o.SequenceLength = None,
    layers: o.Layers = None,
    time_limit_s: o.TimeLimit = TIME_LIMIT_S,
    in_process: o.InProcess = False,
    rtol: o.Rtol = None,
    save_plan: Annotated[Path | None, typer.Option(help="Write the plan with the culprits eager.")] = None,
    overwrite: o.Overwrite = False,
    as_json: o.Json = False,
) -> Answer:
    """Name the regions whose own outputs or gradients are wrong."""
    require_outputs(overwrite, save_plan=(save_plan, Kind.PLAN))
    chosen = load_plan(plan, plan_settings(backend, mode, dynamic, dimensions, fullgraph))
    workload = _workload(
        model, kind, dtype, device, autocast, batch_size, sequence_length, layers, not in_process
    )
    chosen = own_plan(workload) if plan == OWN else chosen
    found = ce.blame(workload, chosen, rtol=rtol, in_process=in_process, time_limit_s=time_limit_s)
    return blame_answer(found, save_plan)


@app.command()
@answering
def doctor(as_json: o.Json = False) -> Answer:
    """Check the compiler, CUDA, Triton, Thunder and the widget's front end."""
    checks = run_checks()
    rows: list[tuple[str, str, str]] = []
    for check in checks:
        rows += [(check.state, check.name, one_line(check.detail))]
        rows += [("", "", f"Remedy: {check.remedy}")] if check.remedy else []
    code = Exit.UNFIT if any(check.state == "problem" for check in checks) else Exit.OK
    return Answer(text_table(rows), {"checks": list(map(asdict, checks))}, code)


@app.command(hidden=True)
@answering
def replay(folder: Path, as_json: o.Json = False) -> Answer:
    """Run the steps that an nsys command records. It unpickles the folder, so use only your own."""
    with shown_progress(False) as show:
        regions = nsys.replay(folder, show)
    compiled = sum(status.ran_compiled for status in regions.values())
    text = f"Ran {REPEATS} steps on each batch; {compiled} of {len(regions)} regions ran compiled."
    data = {"regions": {path: asdict(status) for path, status in regions.items()}}
    return Answer(text, data, Exit.UNFIT if regions and not compiled else Exit.OK)


def _workload(
    model: str,
    kind: o.StepKind | None,
    dtype: str | None,
    device: str | None,
    autocast: str | None,
    batch_size: int | None,
    sequence_length: int | None,
    layers: int | None,
    needs_worker: bool,
) -> ce.Workload:
    if needs_worker and ":" not in model:
        start_spare()
    sizes = {"batch_size": batch_size, "sequence_length": sequence_length, "layers": layers}
    return load_workload(
        model, kind=kind and kind.value, dtype=dtype, device=device, autocast=autocast, **sizes
    )


def _plans(words: list[str], backends: list[str], settings: dict[str, Any]) -> dict[str, ce.Plan]:
    """--backend and the other settings are for the plans that have none of their own."""
    fixed = [word for word in words if word in ("eager", OWN) or is_plan_file(word)]
    plans = {}
    for word in words:
        if word in fixed and fixed != words:
            plans[word] = load_plan(word, {})
        elif backends:
            plans |= {f"{word} {name}": load_plan(word, {"backend": name} | settings) for name in backends}
        else:
            plans[word] = load_plan(word, settings)
    return plans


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
