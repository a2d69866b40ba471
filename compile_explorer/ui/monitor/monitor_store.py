"""What a monitor shows, which it reads from its recorder."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn

from compile_explorer.errors import ExplorerError
from compile_explorer.files import FilePath
from compile_explorer.monitoring.own_compiles import function_statuses
from compile_explorer.monitoring.ranks import Ranks
from compile_explorer.monitoring.recorder import Recorder
from compile_explorer.monitoring.totals import KEPT_PLANS
from compile_explorer.plans.plan import Plan
from compile_explorer.results.result import Result
from compile_explorer.runtime.backends import default_device
from compile_explorer.runtime.kernels.listing import Kernels
from compile_explorer.structure.pipelines import Model
from compile_explorer.torch_private.modules import own_tensors
from compile_explorer.ui.editing.store import Store
from compile_explorer.ui.model import marks
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.model.state import State
from compile_explorer.ui.plots.summary import short_plan
from compile_explorer.workloads.workload import Workload


class MonitorStore(Store):
    """The plan is read from the recorder's `PlanKeeper`, since the user's own `ce.apply` changes it too."""

    def __init__(self, model: Model) -> None:
        self.recorder = recorder = Recorder(model)
        super().__init__(recorder.name, recorder.tree, _device_of(recorder.model))
        self.is_trial_asked = False
        self.trials: Store | None = None
        """Of the explorer that runs this monitor's trials."""
        self.on_cell_end: Callable[[], None] = lambda: None
        self._ranks = Ranks(recorder)
        self._plan_fields = lru_cache(2)(partial(marks.plan_fields, self.outline))
        self._short_plan = lru_cache(KEPT_PLANS)(lambda change: short_plan(change.plan))
        self._reported = ""
        self._seen: object = None
        self._functions = function_statuses()
        recorder.before_closing.append(self._finish)
        if shell := _shell():
            shell.events.register("post_run_cell", self._end_cell)
            recorder.before_closing.append(lambda: shell.events.unregister("post_run_cell", self._end_cell))

    @property
    def state(self) -> State:
        return replace(self._state, **self._plan_fields(self.recorder.keeper.chosen))

    @property
    def results(self) -> tuple[Result, ...]:
        return self.trials.state.results if self.trials else ()

    def rules_by_plan(self) -> dict[int, str]:
        """Each plan in words, by its number."""
        return {each.number: self._short_plan(each) for each in tuple(self.recorder.keeper.changes)}

    def put_plan(self, plan: Plan, **history: tuple[Plan, ...]) -> None:
        self.require_open()
        self.recorder.keeper.request(plan)
        self.update(**history)

    def read_recorder(self) -> None:
        """Bring what ran, and the recorder's latest problem, into the state."""
        recorder, plan = self.recorder, self.recorder.keeper.plan
        with self.lock:
            if recorder.problems and recorder.problems[-1] is not self._reported:
                self._reported = recorder.problems[-1]
                self.update(error=ExplorerError(self._reported))
            now: dict[str, Any] = {
                "running": recorder.is_stepping or self.is_trial_asked,
                "statuses": recorder.statuses(),
                "compiling": recorder.compiling,
            }
            if (seen := (plan, recorder.timeline.count, len(self.results), now)) != self._seen:
                self._seen = seen
                self.update(activity=Activity("monitor", plan, self._plan_fields(plan)["regions"], **now))

    def kernels(self, path: str) -> Kernels | None:
        return self.recorder.keeper.kernels(path)

    def functions(self) -> list[Any]:
        return list((self._functions if self.recorder.is_closed else function_statuses()).values())

    def workload(self) -> Workload:
        assert self.recorder.recent is not None
        return self.recorder.recent.workload(self.recorder.backwards.has_seen_one)

    def save_report(self, path: FilePath, *, overwrite: bool = False) -> None:
        from compile_explorer.ui.monitor.report import save_report

        title, own = f"A monitor of {self.name}", {self._ranks: self._ranks.publish()}
        save_report(path, title, own, self.functions(), trials=self.results, overwrite=overwrite)
        self.update(notices=(f"Saved the report as {path}.",))

    def require_open(self) -> None:
        if self.recorder.is_closed:
            raise ExplorerError("This monitor is closed. Open another with ce.monitor, or use ce.apply.")

    def _end_cell(self, result: object) -> None:
        self.recorder.rest()
        self.recorder.refresh()
        self.on_cell_end()

    def _finish(self) -> None:
        self._functions = function_statuses()
        self._ranks.publish(is_final=True)


def _shell() -> Any:
    return ipython.get_ipython() if (ipython := sys.modules.get("IPython")) else None


def _device_of(model: nn.Module) -> torch.device:
    """The accelerator that holds a weight, or else the CPU. Without weights yet, where they would likely go."""
    devices = [tensor.device for module in model.modules() for _, tensor in own_tensors(module)]
    if devices and all(device.type == "meta" for device in devices):
        return default_device()
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))
