"""`compile-explorer run`: an unedited program under a monitor."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from compile_explorer.cli import options as o
from compile_explorer.cli import script
from compile_explorer.cli.answers import Exit, require_outputs
from compile_explorer.cli.plan_options import PLAN_HELP, TracingOptions, load_plan
from compile_explorer.cli.run_gate import RunGate
from compile_explorer.cli.termination import Termination
from compile_explorer.cli.watch import Watch
from compile_explorer.errors import ExplorerError, PlanError
from compile_explorer.file_kinds import Kind, run_report_kind

SETTINGS = {"allow_interspersed_args": False}


class Interrupted(BaseException):
    """Carries the program's Ctrl-C past typer, which would turn it into an exit code of its own."""


def run(
    *,
    program: Annotated[
        list[str], typer.Argument(metavar="SCRIPT [ARGS]...", help="All that follows it is the script's.")
    ],
    is_module: Annotated[bool, typer.Option("-m", help="SCRIPT names a module, as in python -m.")] = False,
    plan: Annotated[
        str | None, typer.Option(help=f"{PLAN_HELP} Without one, the script's own compiles are reported.")
    ] = None,
    backend: o.Backend = None,
    mode: o.Mode = None,
    tracing: TracingOptions,
    report: Annotated[
        Path | None, typer.Option(help="Write a page with the plots, after a crash too.")
    ] = None,
    baseline: o.Baseline = None,
    save: Annotated[Path | None, typer.Option(help="Write a baseline, if the script succeeds.")] = None,
    overwrite: o.Overwrite = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit 3 if a layer fell back or ran eager.")
    ] = False,
) -> None:
    """Run a script as it is, under a plan or without, and report on its models."""
    target, *arguments = program
    with ExitStack() as stack:
        try:
            report_kind = run_report_kind(report, overwrite) if report else Kind.RUN_REPORT
            require_outputs(overwrite, report=(report, report_kind), save=(save, Kind.RUN_BASELINE))
            settings = tracing.settings(backend, mode)
            if plan is None and settings:
                raise PlanError(f"--{next(iter(settings))} is a setting of a plan. Add --plan.")
            gate = RunGate(save, baseline, overwrite) if save or baseline else None
            watch = Watch(
                None if plan is None else load_plan(plan, settings), report, overwrite, program, gate
            )
            stack.enter_context(watch.discovery.watching())
            script.prepare(target, is_module, arguments)
        except ExplorerError as error:
            print(f"error: {error}", file=sys.stderr)
            raise typer.Exit(Exit.BAD_INPUT) from None
        script.become_main()
        termination = stack.enter_context(Termination(lambda: watch.finish(SystemExit("SIGTERM"), False)))
        ending = script.run(target, is_module)
        is_clean = ending is None or (isinstance(ending, SystemExit) and ending.code in (None, 0))
        with termination.postponed():
            code = watch.finish(None if is_clean else ending, strict)
    if is_clean:
        raise typer.Exit(code)
    if isinstance(ending, SystemExit):
        raise ending
    raise Interrupted if isinstance(ending, KeyboardInterrupt) else typer.Exit(1)
