"""Keeping an explorer's state in step with a recorder."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from compile_explorer.errors import ExplorerError, WorkloadError
from compile_explorer.files import FilePath
from compile_explorer.monitoring.own_compiles import function_statuses
from compile_explorer.monitoring.ranks import Ranks
from compile_explorer.monitoring.recorder import Recorder
from compile_explorer.plans.plan import Plan
from compile_explorer.plans.regions import resolve
from compile_explorer.structure.pipelines import Model
from compile_explorer.ui.editing.controls import Controls
from compile_explorer.ui.editing.editor import Editor
from compile_explorer.ui.model import marks
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.model.state import State
from compile_explorer.workloads.workload import Workload


class Following:
    def __init__(self, model: Model) -> None:
        self.recorder = recorder = Recorder(model)
        self.on_cell_end: Callable[[], None] = lambda: None
        self._ranks = Ranks(recorder)
        # The tree and the editor are the explorer's. It runs no job here, so its step is never called.
        self.controls = Controls(Workload(model, step=_no_step), Plan(), in_process=True)
        self.controls.jobs.close()
        self.controls.editor.before_change = self._request
        self._running = Activity("monitor", Plan(), {})
        self._reported = ""
        self._seen: object = None
        self._functions = function_statuses()
        recorder.before_closing.append(self._finish)
        if shell := _shell():
            shell.events.register("post_run_cell", self._end_cell)
            recorder.before_closing.append(lambda: shell.events.unregister("post_run_cell", self._end_cell))
        self.read()

    def read(self) -> State:
        """Brings the state up to date."""
        recorder, store = self.recorder, self.controls.store
        with store.lock:
            wanted, running = recorder.wanted, recorder.plan
            if running != self._running.plan:
                self._running = Activity("monitor", running, resolve(store.outline.tree, running))
            # The user has applied a plan themselves, or ours could not be.
            if wanted is None and store.state.plan != running and not recorder.is_closed:
                regions = self._running.regions
                store.update(plan=running, regions=regions, switches=marks.switches(store.outline, regions))
            if recorder.problems and recorder.problems[-1] is not self._reported:
                self._reported = recorder.problems[-1]
                store.update(error=ExplorerError(self._reported))
            now = {
                "running": recorder.is_stepping,
                "statuses": recorder.statuses(),
                "compiling": recorder.compiling,
            }
            if (seen := (running, recorder.timeline.count, now)) != self._seen:
                self._seen = seen
                store.update(activity=replace(self._running, **now))  # type: ignore[arg-type]
            return store.state

    def catch_up(self) -> State:
        """The same, with what the user has applied or compiled since the last step."""
        self.recorder.refresh()
        return self.read()

    def editor(self) -> Editor:
        self.catch_up()
        return self.controls.editor

    def functions(self) -> list[Any]:
        return list((self._functions if self.recorder.is_closed else function_statuses()).values())

    def workload(self) -> Workload:
        assert self.recorder.recent is not None
        return self.recorder.recent.workload(self.recorder.backwards.has_seen_one)

    def save_report(self, path: FilePath, *, overwrite: bool) -> None:
        from compile_explorer.ui.monitor.report import save_report

        title, own = f"A monitor of {self.recorder.name}", {self._ranks: self._ranks.publish()}
        save_report(path, title, own, self.functions(), overwrite=overwrite)

    def require_open(self) -> None:
        if self.recorder.is_closed:
            raise ExplorerError("This monitor is closed. Open another with ce.monitor, or use ce.apply.")

    def _request(self, plan: Plan) -> None:
        self.require_open()
        self.recorder.wanted, self.recorder.waited_steps = plan, 0

    def _end_cell(self, result: object) -> None:
        self.recorder.rest()
        self.recorder.refresh()
        self.on_cell_end()

    def _finish(self) -> None:
        self._functions = function_statuses()
        self._ranks.publish(is_final=True)


def _shell() -> Any:
    return ipython.get_ipython() if (ipython := sys.modules.get("IPython")) else None


def _no_step(model: Model, inputs: object) -> None:
    raise WorkloadError("A monitor's own steps are those of your loop. Measure monitor.workload().")
