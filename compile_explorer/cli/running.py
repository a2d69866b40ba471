"""`compile-explorer run`: an unedited program under a monitor."""

import os
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from compile_explorer.cli import options as o
from compile_explorer.cli import script
from compile_explorer.cli.answers import Exit, require_outputs
from compile_explorer.cli.models import load_plan, plan_settings
from compile_explorer.cli.termination import Termination
from compile_explorer.errors import ExplorerError, PlanError
from compile_explorer.file_kinds import Kind
from compile_explorer.plans.plan import Plan

SETTINGS = {"allow_interspersed_args": False}
_WAIT_FOR_RANKS_S = 5


class Interrupted(BaseException):
    """Carries the program's Ctrl-C past typer, which would turn it into an exit code of its own."""


def run(
    program: Annotated[
        list[str], typer.Argument(metavar="SCRIPT [ARGS]...", help="All that follows it is the script's.")
    ],
    is_module: Annotated[bool, typer.Option("-m", help="SCRIPT names a module, as in python -m.")] = False,
    plan: Annotated[
        str | None, typer.Option(help=f"{o.PLAN_HELP} Without one, the script's own compiles are reported.")
    ] = None,
    backend: o.Backend = None,
    mode: o.Mode = None,
    dynamic: o.Dynamic = None,
    dimensions: o.Dimensions = None,
    fullgraph: o.Fullgraph = False,
    report: Annotated[
        Path | None, typer.Option(help="Write a page with the plots, after a crash too.")
    ] = None,
    overwrite: o.Overwrite = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit 3 if a layer fell back or ran eager.")
    ] = False,
) -> None:
    """Run a script as it is, under a plan or without, and report on its models."""
    settings, (target, *arguments) = plan_settings(backend, mode, dynamic, dimensions, fullgraph), program
    with ExitStack() as stack:
        try:
            require_outputs(overwrite, report=(report, Kind.RUN_REPORT))
            if plan is None and settings:
                raise PlanError(f"--{next(iter(settings))} is a setting of a plan. Add --plan.")
            watch = _Watch(
                None if plan is None else load_plan(plan, settings), report, overwrite, shlex.join(program)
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


class _Watch:
    def __init__(self, plan: Plan | None, report: Path | None, overwrite: bool, title: str) -> None:
        from compile_explorer.monitoring.discovery import Discovery

        self.discovery = Discovery(plan)
        self._report = report and report.absolute()  # The script may change its folder.
        self._overwrite, self._title, self._process = overwrite, title, os.getpid()

    def finish(self, failure: BaseException | None, strict: bool) -> Exit:
        """Prints the summary, and writes the report."""
        if os.getpid() != self._process:  # A fork of the script's.
            return Exit.OK
        from compile_explorer.monitoring.own_compiles import function_statuses
        from compile_explorer.ui.monitoring import report, words

        own = {found.ranks: found.ranks.publish(is_final=True) for found in self.discovery.found}
        functions = list(function_statuses().values())
        errors, remarks = self.discovery.errors(), self.discovery.remarks()
        if failure is not None:
            remarks.insert(0, f"The script ended early: {type(failure).__name__}: {failure}"[:500])
        lines = []
        if not any(digest.rank for digest in own.values()):
            wait_s = 0 if failure else _WAIT_FOR_RANKS_S
            models = [ranks.gather(digest, wait_s) for ranks, digest in own.items()]
            lines = [*report.text(models, functions).splitlines(), *remarks[failure is not None :]]
        try:
            if self._report:
                report.save_report(
                    self._report, self._title, own, functions, [*errors, *remarks], overwrite=self._overwrite
                )
                lines += [f"The report is in {self._report}."] * bool(lines)
        except ExplorerError as error:
            errors.append(str(error))
        statuses = [*(status for digest in own.values() for status in digest.regions), *functions]
        unfit = [status.path or "@root" for status in statuses if strict and words.ran_eager(status)]
        lines += [f"error: {error}" for error in errors]
        lines += [f"--strict: fell back or ran eager: {', '.join(unfit):.300}"] * bool(unfit)
        if stream := sys.__stderr__:
            print("".join(f"[compile-explorer] {line}\n" for line in lines), end="", file=stream, flush=True)
        return Exit.BAD_INPUT if errors else Exit.UNFIT if unfit else Exit.OK
