"""Recording steps with torch.profiler, with a range around each module."""

import gzip
import json
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from torch.profiler import record_function

from compile_explorer.errors import TrialError
from compile_explorer.plans.regions import resolve
from compile_explorer.protocol.context import Context, PlanJob
from compile_explorer.results import trace
from compile_explorer.results.forecast import Findings, LibraryRate, advise
from compile_explorer.results.module_times import Alike, Cost, Profile, summed
from compile_explorer.results.trace import Reading, Span
from compile_explorer.results.work_kinds import KINDS, Parts, ceiling_of, removable_ms, total_ms
from compile_explorer.structure.repeats import find_repeats, repeated_nodes
from compile_explorer.structure.tree import ModuleTree, Node, join
from compile_explorer.torch_private.measuring.profiling import unrecorded
from compile_explorer.worker.stepping.intercept import intercepting
from compile_explorer.worker.stepping.pairing import Pairing, settings_in
from compile_explorer.worker.stepping.splitting import (
    large_product_gflops,
    record_step,
    recording,
    split_step,
    step_ranges,
)
from compile_explorer.worker.stepping.steps import Timing, prepared_steps
from compile_explorer.worker.stepping.toolchain import start_toolchains
from compile_explorer.workloads.environment import main_dtype

REPEATS, MOST_REPEATS = 3, 100
_FEWEST_PAIRS, _TIMING_S, _SPLITTING_MS = 5, 0.25, 300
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
        device = context.subject.device
        with context.exclusive(), prepared_steps(context) as steps, Pairing(steps) as pairing:
            start_toolchains(context, settings_in(steps, self.plan))
            pairing.use(self.plan)
            if pairing.statuses():
                context.progress("Compiling")
                pairing.warm_up()
            eager_ms, plan_ms, rounds = _step_times(pairing)
            dtype = steps.autocast or main_dtype(steps.model)
            large_product = large_product_gflops(device, dtype)
            context.progress("Profiling")
            before = pairing.compilations()
            with pairing.eager():
                parts = split_step(steps, eager_ms, _SPLITTING_MS)
            planned_parts = split_step(steps, plan_ms, _SPLITTING_MS) if plan_ms else None
            recorded = self._record(pairing, math.ceil(self.repeats / max(rounds, 1)))
            if pairing.compilations() != before:
                context.notice("Something compiled again while it was profiled, and that time is counted.")
            statuses, regions = pairing.statuses(), pairing.applied.status()

        context.progress("Reading the trace")
        readings = _read(recorded["traceEvents"], steps.tree)
        reading, shares = readings[_EAGER], readings[_EAGER].shares_of(parts)
        if device.type != "cpu" and not reading.on_device:
            context.notice(
                f"torch.profiler recorded no kernel on {device}, so these are the host's times only."
            )
        eager = _costs(reading, parts, steps.tree)
        planned = _costs(readings[_PLANNED], planned_parts, steps.tree) if planned_parts else {}
        first_token, optimizer = shares.get(Span.FIRST_TOKEN), shares.get(Span.OPTIMIZER)
        # No plan reaches the optimizer, or the loop of `generate`.
        saved_ms = removable_ms(shares[""] if first_token and "" in shares else parts)
        saved_ms -= removable_ms(optimizer) if optimizer else 0
        blocks = [eager[node.path] for node in repeated_nodes(steps.tree) if node.path in eager]
        findings = Findings(
            parts=parts,
            ceiling=ceiling_of(eager_ms, saved_ms),
            blocks=summed(blocks, eager_ms).parts if blocks else None,
            optimizer=optimizer,
            rate=_library_rate(reading, parts, large_product),
            device_type=device.type,
            is_full_precision=dtype is torch.float32,
            has_backward=reading.has_backward,
            generates=first_token is not None,
        )
        return Profile(
            plan=self.plan,
            workload=context.subject.describe(),
            parts=parts,
            planned_parts=planned_parts,
            first_token=first_token,
            later_token={kind: (parts[kind] - first_token[kind]) / (rounds - 1) for kind in KINDS}
            if first_token and rounds > 1
            else None,
            ceiling=findings.ceiling,
            library_rate=findings.rate,
            advice=advise(findings),
            eager=eager,
            planned=planned,
            layers=_rolled_up(steps.tree, eager, planned, eager_ms, plan_ms or eager_ms),
            eager_step_ms=eager_ms,
            step_ms=plan_ms,
            regions=regions,
            notes=tuple(dict.fromkeys([*context.notes, *(note for s in statuses for note in s.notes)])),
            packed_trace=gzip.compress(json.dumps(recorded).encode(), compresslevel=1),
        )

    def _record(self, pairing: Pairing, repeats: int) -> dict[str, Any]:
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
            if repeats > 1:  # Or the first module would be charged for waking idle threads.
                with unrecorded():
                    steps.run(0)
            with (
                intercepting(modules, lambda path, call: record_function(f"{_LABEL}{numbers[path]}")),
                record_function(_LABEL + name),
            ):
                for index in [*range(len(steps.batches))] * repeats:
                    record_step(steps, index)

        with recording(steps, shapes=True) as recorded:
            with pairing.eager():
                record(_EAGER, tree.nodes.values())
            if pairing.statuses():
                record(_PLANNED, (node for node in tree.nodes.values() if node not in inside))
        return recorded


def _step_times(pairing: Pairing) -> tuple[float, float | None, float]:
    """Of eager and of the plan, with the profiler off, and how many tokens a step generates for each row."""
    eager: list[Timing] = []
    planned: list[Timing] = []
    has_plan, deadline = bool(pairing.statuses()), time.monotonic() + _TIMING_S
    while len(eager) < (_FEWEST_PAIRS if has_plan else 2) or time.monotonic() < deadline:
        pair = pairing.pair(len(eager)) if has_plan else None
        eager.append(pair.eager if pair else pairing.steps.timed_pass())
        planned += [pair.planned] if pair else []
    plan_ms = median(timing.step_ms for timing in planned) if planned else None
    return median(timing.step_ms for timing in eager), plan_ms, eager[-1].rounds


def _read(events: list[trace.TraceEvent], tree: ModuleTree) -> dict[str, Reading]:
    """Reads the eager and the planned steps. In `events`, it puts names in place of numbers, and adds ranges."""
    paths, windows = list(tree.nodes), {}
    for event in events:
        if str(event.get("name")).startswith(_LABEL):
            label = event["name"].removeprefix(_LABEL)
            event["name"] = (paths[int(label)] or "@root") if label.isdigit() else label
            # The GPU's timeline has a copy of each range.
            if event["cat"] == trace.RANGE and label.isdigit():
                event.update(cat=trace.MODULE, args={"path": paths[int(label)]})
            elif event["cat"] == trace.RANGE:
                windows[label] = event
    ancestors: dict[str, tuple[str, ...]] = {"": ()}
    for path, node in tree.nodes.items():
        for child in node.children.values():
            ancestors.setdefault(child.path, (*ancestors[path], path))
    readings, ranges = {}, step_ranges(events)
    for name, window in windows.items():
        own = [step for step in ranges if 0 <= step["ts"] - window["ts"] <= window["dur"]]
        readings[name] = trace.read(events, own, ancestors)
        events += readings[name].backward_ranges
    return readings


def _costs(reading: Reading, parts: Parts, tree: ModuleTree) -> dict[str, Cost]:
    shares, step_ms, costs = reading.shares_of(parts), total_ms(parts), {}
    # The profiler slows eager's many small calls far more than compiled code, so a plan would look better.
    host_scale = step_ms / reading.recorded_ms
    for path in filter(shares.__contains__, tree.nodes):
        own, tally = shares[path], reading.tallies[path]
        costs[path] = Cost(
            host_ms=total_ms(tally.host_ms) * host_scale if reading.on_device else total_ms(own),
            device_ms=total_ms(tally.device_ms) / reading.steps if reading.on_device else None,
            kernels=tally.kernels / reading.steps if reading.on_device else None,
            calls=reading.calls[path] / reading.steps,
            parts=own,
            share=total_ms(own) / step_ms,
            ceiling=ceiling_of(step_ms, removable_ms(own)),
        )
    return costs


def _library_rate(reading: Reading, parts: Parts, large_product: float) -> LibraryRate | None:
    spent_ms = parts["products"] + parts["convolutions"]
    if not spent_ms or not reading.flops or None in reading.flops:
        return None
    return LibraryRate(sum(filter(None, reading.flops)) / reading.steps / spent_ms / 1e6, large_product)


def _rolled_up(
    tree: ModuleTree, eager: dict[str, Cost], planned: dict[str, Cost], eager_ms: float, plan_ms: float
) -> dict[str, Alike]:
    stand_for: dict[str, str] = {}
    for group in find_repeats(tree):
        first, last = (path.rpartition(".")[2] for path in (group.paths[0], group.paths[-1]))
        is_all = len(group.paths) == len(tree.nodes[group.parent].children)
        stand_for |= dict.fromkeys(group.paths, "*" if is_all else f"{first}…{last}")
    names, groups = {"": ""}, defaultdict(list)
    for path, node in tree.nodes.items():
        for name, child in node.children.items():
            names.setdefault(child.path, join(names[path], stand_for.get(child.path, name)))
        if node.has_forward and path in eager:
            groups[names[path], node.class_name].append(path)
    classes = Counter(name for name, _ in groups)
    return {
        f"{name}:{class_name}" if classes[name] > 1 else name: Alike(
            class_name,
            tuple(paths),
            summed([eager[path] for path in paths], eager_ms),
            summed([planned[path] for path in paths], plan_ms) if planned.keys() >= set(paths) else None,
        )
        for (name, class_name), paths in groups.items()
    }
