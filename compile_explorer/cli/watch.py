"""What `compile-explorer run` records of a script, and what it says and writes at the end."""

import os
import shlex
import sys
from collections.abc import Collection
from pathlib import Path

from compile_explorer.cli.answers import Exit
from compile_explorer.cli.run_gate import RunGate
from compile_explorer.errors import ExplorerError
from compile_explorer.monitoring.digest import Digest
from compile_explorer.monitoring.discovery import Discovery
from compile_explorer.monitoring.own_compiles import function_statuses
from compile_explorer.monitoring.run_baseline import finished_run
from compile_explorer.plans.plan import Plan
from compile_explorer.present.document import Document
from compile_explorer.present.shown import as_text
from compile_explorer.runtime.status import RegionStatus

_WAIT_FOR_RANKS_S = 5


class Watch:
    def __init__(
        self,
        plan: Plan | None,
        report: Path | None,
        overwrite: bool,
        program: list[str],
        gate: RunGate | None,
    ) -> None:
        self.discovery = Discovery(plan)
        self._report = report and report.absolute()  # The script may change its folder.
        self._overwrite, self._title, self._process = overwrite, shlex.join(program), os.getpid()
        self._gate, self._script = gate, Path(program[0]).name

    def finish(self, failure: BaseException | None, strict: bool) -> Exit:
        """Prints the summary, and writes the report and the baseline."""
        if os.getpid() != self._process:  # A fork of the script's.
            return Exit.OK
        from compile_explorer.ui.monitor import words

        own = {found.ranks: found.ranks.publish(is_final=True) for found in self.discovery.found}
        functions = list(function_statuses().values())
        errors, remarks = self.discovery.errors(), self.discovery.remarks()
        verdict, code = self._judge(own.values(), is_complete=failure is None and not errors)
        if failure is not None:
            remarks.insert(0, f"The script ended early: {type(failure).__name__}: {failure}"[:500])
        said: Document = []
        if not any(digest.rank for digest in own.values()):
            wait_s = 0 if failure else _WAIT_FOR_RANKS_S
            models = [ranks.gather(digest, wait_s) for ranks, digest in own.items()]
            said = [*words.run_document(models, functions), *remarks[failure is not None :]]
        try:
            if self._report:
                from compile_explorer.ui.monitor.report import save_report

                save_report(
                    self._report, self._title, own, functions, [*errors, *remarks], overwrite=self._overwrite
                )
                said += [f"The report is in {self._report}."] * bool(said)
        except ExplorerError as error:
            errors.append(str(error))
        statuses = [*(status for digest in own.values() for status in digest.regions), *functions]
        unfit = [status.path or "@root" for status in statuses if strict and _ran_eager(status)]
        lines = [*as_text(said).splitlines(), *(f"error: {error}" for error in errors), *verdict]
        lines += [f"--strict: fell back or ran eager: {', '.join(unfit):.300}"] * bool(unfit)
        if stream := sys.__stderr__:
            print("".join(f"[compile-explorer] {line}\n" for line in lines), end="", file=stream, flush=True)
        return Exit.BAD_INPUT if errors else Exit.UNFIT if unfit else code

    def _judge(self, digests: Collection[Digest], is_complete: bool) -> tuple[list[str], Exit]:
        if self._gate is None:
            return [], Exit.OK
        models = [
            (digest, found.modules) for digest, found in zip(digests, self.discovery.found, strict=False)
        ]
        run = finished_run(self._script, models, function_statuses()) if is_complete else None
        # Without a model, no monitor has asked the process group.
        rank = str(max(each.rank for each in digests)) if digests else os.getenv("RANK", "0")
        verdict, code = self._gate.judge(run, is_first_rank=rank == "0")
        is_shared = rank != "0" or any(each.ranks > 1 for each in digests)
        return [f"rank {rank}: {line}" if is_shared else line for line in as_text(verdict).splitlines()], code


def _ran_eager(status: RegionStatus) -> bool:
    return status.state in ("fell_back", "no_graph") or status.eager_calls > 0
