"""Recording steps with torch.profiler, with a range around each module."""

import gzip
import json
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.profiler import ProfilerActivity, record_function, supported_activities

from compile_explorer.errors import TrialError
from compile_explorer.plans.regions import resolve
from compile_explorer.protocol.context import Context, PlanJob, WorkerState
from compile_explorer.results import trace
from compile_explorer.results.events import Sample
from compile_explorer.results.module_times import Profile
from compile_explorer.structure.tree import ModuleTree, Node
from compile_explorer.worker.stepping.intercept import intercepting
from compile_explorer.worker.stepping.pairing import Pairing, settings_in
from compile_explorer.worker.stepping.steps import Steps, prepared_steps
from compile_explorer.worker.stepping.toolchain import start_toolchains
from compile_explorer.workloads.clocks import synchronize

REPEATS, MOST_REPEATS = 3, 100
_FEWEST_PAIRS, _TIMING_S = 5, 0.5
_EAGER, _PLANNED = "eager", "with the plan"
# The profiler writes names into JSON unescaped, so ranges get numbers, and their names afterwards.
_LABEL = "compile_explorer#"


@dataclass(frozen=True)
class ProfileJob(PlanJob):
    repeats: int = REPEATS

    def __post_init__(self) -> None:
        if type(self.repeats) is not int or not 1 <= self.repeats <= MOST_REPEATS:
            raise TrialError(f"repeats is a whole number from 1 to {MOST_REPEATS}, not {self.repeats!r:.40}.")

    def run(self, context: Context) -> Profile:
        with context.exclusive(), prepared_steps(context) as steps, Pairing(steps) as pairing:
            start_toolchains(context, settings_in(steps, self.plan))
            context.progress("Compiling")
            pairing.use(self.plan)
            pairing.warm_up()
            eager_ms, plan_ms = _step_times(pairing)
            context.progress("Profiling")
            before = pairing.compilations()
            retire_after_profiling(context, context.subject.device)
            recorded = self._record(pairing)
            if pairing.compilations() != before:
                context.notice("Something compiled again while it was profiled, and that time is counted.")
            statuses, regions = pairing.statuses(), pairing.applied.status()

        context.progress("Reading the trace")
        events, device = recorded["traceEvents"], context.subject.device
        windows = _name_ranges(events, list(steps.tree.nodes))
        ancestors, costs = _ancestors(steps.tree), {}
        for name, window in windows.items():
            count = self.repeats * len(steps.batches)
            found, ranges = trace.costs(events, window, count, ancestors)
            # The profiler slows eager's many small calls far more than compiled code, so a plan would look better.
            scale = (eager_ms if name == _EAGER else plan_ms) * 1000 * count / window["dur"]
            costs[name] = {path: replace(cost, host_ms=cost.host_ms * scale) for path, cost in found.items()}
            events += ranges
        if device.type != "cpu" and not trace.has_kernels(events):
            context.notice(
                f"torch.profiler recorded no kernel on {device}, so these are the host's times only."
            )
        return Profile(
            plan=self.plan,
            workload=context.subject.describe(),
            eager=costs[_EAGER],
            planned=costs.get(_PLANNED, {}),
            eager_step_ms=eager_ms,
            step_ms=plan_ms if statuses else None,
            regions=regions,
            notes=tuple(dict.fromkeys([*context.notes, *(note for s in statuses for note in s.notes)])),
            packed_trace=gzip.compress(json.dumps(recorded).encode(), compresslevel=1),
        )

    def _record(self, pairing: Pairing) -> dict[str, Any]:
        steps, tree = pairing.steps, pairing.steps.tree
        numbers = {path: number for number, path in enumerate(tree.nodes)}
        units = {region.node for region in resolve(tree, self.plan).values()}
        if self.plan.is_linked:
            units = {model for model in tree.components if not units.isdisjoint(model.walk())}
            steps.context.notice(
                "A linked model is one graph, so only its whole time is known under the plan."
            )
        # A range inside a region would break its graph.
        inside = {node for unit in units for node in unit.walk()} - units

        def record(name: str, nodes: Iterable[Node]) -> None:
            modules = {node.path: node.module for node in nodes if node.has_forward}
            with intercepting(modules, lambda path, call: record_function(f"{_LABEL}{numbers[path]}")):
                _run_steps(steps, 1)  # The profiler's own start would be charged to the first module.
                with record_function(_LABEL + name):
                    _run_steps(steps, self.repeats)

        device_type = steps.subject.device.type.upper()
        activities = [a for a in supported_activities() if a is ProfilerActivity.CPU or a.name == device_type]
        with torch.profiler.profile(activities=activities) as profiler:
            with pairing.eager():
                record(_EAGER, tree.nodes.values())
            if pairing.statuses():
                record(_PLANNED, (node for node in tree.nodes.values() if node not in inside))
        with tempfile.TemporaryDirectory(prefix="compile-explorer-") as folder:
            file = Path(folder, "trace.json")
            profiler.export_chrome_trace(str(file))
            recorded: dict[str, Any] = json.loads(file.read_bytes(), strict=False)
        recorded.pop("traceName", None)
        return recorded


def retire_after_profiling(context: Context, device: torch.device) -> None:
    """CUPTI stays attached and slows each launch. Eager has more of those, so later plans would look better."""
    if device.type != "cuda":
        return
    if context.worker.in_process:
        WorkerState.has_profiled_cuda = True
    else:
        context.worker.is_unfit = True


def _step_times(pairing: Pairing) -> tuple[float, float]:
    """Of eager and of the plan, with the profiler off."""
    samples: list[Sample] = []
    deadline = time.monotonic() + _TIMING_S
    while len(samples) < _FEWEST_PAIRS or time.monotonic() < deadline:
        samples.append(pairing.pair(len(samples)).sample)
    return median(s.eager_ms for s in samples), median(s.plan_ms for s in samples)


def _run_steps(steps: Steps, repeats: int) -> None:
    for index in [*range(len(steps.batches))] * repeats:
        steps.context.check_cancelled()
        with record_function("step"):
            steps.run(index)
            synchronize(*steps.subject.devices)


def _name_ranges(events: list[trace.TraceEvent], paths: list[str]) -> dict[str, trace.TraceEvent]:
    """Puts names in place of numbers, and gives the ranges that hold the eager and the planned steps."""
    windows = {}
    for event in events:
        if str(event.get("name")).startswith(_LABEL):
            label = event["name"].removeprefix(_LABEL)
            event["name"] = (paths[int(label)] or "@root") if label.isdigit() else label
            # The GPU's timeline has a copy of each range.
            if event["cat"] == "user_annotation" and label.isdigit():
                event.update(cat=trace.MODULE, args={"path": paths[int(label)]})
            elif event["cat"] == "user_annotation":
                windows[label] = event
    return windows


def _ancestors(tree: ModuleTree) -> dict[str, tuple[str, ...]]:
    found: dict[str, tuple[str, ...]] = {"": ()}
    for path, node in tree.nodes.items():
        for child in node.children.values():
            found.setdefault(child.path, (*found[path], path))
    return {path: found[path] for path in tree.nodes}
