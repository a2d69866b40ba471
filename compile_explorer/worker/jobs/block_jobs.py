"""Measuring one block of each variant alone, on the arguments that the whole model gives it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from statistics import median
from typing import Any

import torch
from torch import nn

from compile_explorer.errors import WorkloadError
from compile_explorer.plans.plan import Plan, Rule
from compile_explorer.plans.regions import resolve
from compile_explorer.plans.settings import Settings
from compile_explorer.protocol.context import Context
from compile_explorer.results.events import Event, Notice, RegionUpdate, Sample
from compile_explorer.results.result import Result
from compile_explorer.runtime.backends import backends
from compile_explorer.structure.repeats import repeated_nodes, rest_nodes
from compile_explorer.structure.tree import ModuleTree
from compile_explorer.torch_private.measuring.profiling import is_profiling
from compile_explorer.worker.jobs.measure_job import MeasureJob
from compile_explorer.worker.jobs.profile_job import ProfileJob
from compile_explorer.worker.stepping.cache_growth import cache_grows
from compile_explorer.worker.stepping.intercept import intercepting
from compile_explorer.worker.stepping.memory import peak_memory_bytes
from compile_explorer.worker.stepping.steps import Steps, prepared_steps
from compile_explorer.workloads.environment import Environment, describe_environment
from compile_explorer.workloads.inputs import Call, autocast_dtype, fresh_copy, tensors_in
from compile_explorer.workloads.model_identity import ModelIdentity, identify_model
from compile_explorer.workloads.subject import Subject
from compile_explorer.workloads.workload import Workload

_KEPT_CALLS = 4
_EAGER_PASSES = 5


@dataclass(frozen=True)
class Variant:
    paths: tuple[str, ...]
    """The alike blocks that a step calls. The first stands for all."""
    calls: float
    """Of all of them, in one step."""
    first_calls: int
    """Of the first, in one pass over the batches."""


@dataclass(frozen=True)
class Survey:
    eager_step_ms: float
    eager_peak_memory_bytes: int | None
    device: str
    backends: tuple[str, ...]
    """Those that work where the trials run, which under Ray is another machine."""
    scopes: tuple[str, ...]
    """The keys of `SCOPES` that make sense for this model."""
    variants: tuple[Variant, ...]
    """Empty if the blocks cannot be measured alone."""
    has_nvfuser: bool = True
    workload: str = ""
    """As a result describes it."""
    environment: Environment | None = None
    cache_grows: bool = False
    model: ModelIdentity | None = None
    packing_can_pay: bool = False
    """By the profile's advice."""


@dataclass(frozen=True)
class SurveyJob:
    """Runs the workload eager, and compiles nothing."""

    profiles: bool = False
    plans = ()

    def run(self, context: Context) -> Survey:
        packing_can_pay = self.profiles and _packing_can_pay(context)
        with context.exclusive(), prepared_steps(context) as steps:
            step_ms = median(steps.timed_pass().step_ms for _ in range(_EAGER_PASSES))
            variants = _called_variants(steps)
            device = steps.subject.device
            usable = [name for name, info in backends(device).items() if info.available]
            survey = Survey(
                step_ms,
                peak_memory_bytes(steps),
                str(device),
                tuple(usable),
                _scopes(steps.tree, variants),
                variants,
                device.type == "cuda" and any(map(find_spec, ("nvfuser_direct", "nvfuser"))),
                steps.subject.describe(),
                describe_environment(steps.model, device, steps.autocast, context.worker.in_process),
                device.type == "cuda" and cache_grows(steps),
                identify_model(steps.model),
                packing_can_pay,
            )
            try:
                for alone in _alone(steps, variants):
                    with prepared_steps(alone):
                        pass
            except WorkloadError as error:
                context.notice(
                    f"A block cannot run outside its model ({error.__cause__ or error!r:.200}), so every "
                    "candidate is measured on the whole model."
                )
                return replace(survey, variants=())
        return survey


@dataclass(frozen=True)
class BlocksJob:
    """Gives one result for each variant."""

    settings: Settings
    variants: tuple[Variant, ...]
    sampling_s: float

    @property
    def plans(self) -> tuple[Plan, ...]:
        return (Plan((Rule("@root", self.settings),)),)

    def run(self, context: Context) -> tuple[Result, ...]:
        job = MeasureJob(
            self.plans[0],
            self.sampling_s / len(self.variants),
            False,
            for_ranking=True,
            patience=1,
            splits_step=False,
        )
        with context.exclusive(), prepared_steps(context) as steps:
            return tuple(
                replace(job.run(alone), artifacts={}, kernels={}) for alone in _alone(steps, self.variants)
            )


def _packing_can_pay(context: Context) -> bool:
    if context.subject.device.type != "cpu" or context.subject.workload.kind == "train":
        return False
    if is_profiling():  # torch runs one profiler at a time, and only trials can tell.
        return True
    return any(advice.kind == "pack_weights" for advice in ProfileJob(Plan()).run(context).advice)


def _called_variants(steps: Steps) -> tuple[Variant, ...]:
    regions = resolve(steps.tree, Plan.regional()) if repeated_nodes(steps.tree) else {}
    calls: Counter[str] = Counter()
    blocks = {path: region.node.module for path, region in regions.items()}
    with intercepting(blocks, lambda path, call: calls.update([path])):
        steps.timed_pass()
    alike = defaultdict(list)
    for path in filter(calls.__contains__, regions):
        alike[regions[path].node.variant].append(path)
    return tuple(
        Variant(tuple(paths), sum(calls[path] for path in paths) / len(steps.batches), calls[paths[0]])
        for paths in alike.values()
    )


def _scopes(tree: ModuleTree, variants: Sequence[Variant]) -> tuple[str, ...]:
    if not variants:
        return ("full",)
    has_rest = any(node.has_forward for top in rest_nodes(tree) for node in top.walk())
    return ("regional", "regional+rest", "linked", "full") if has_rest else ("regional", "linked", "full")


def _alone(steps: Steps, variants: Sequence[Variant]) -> Iterator[Context]:
    """For each variant, a context whose workload is its first block."""
    context, device = steps.context, steps.subject.device
    # Spread over the pass, so that `generate` gives its prompt and some later tokens.
    wanted = {v.paths[0]: {v.first_calls * n // _KEPT_CALLS for n in range(_KEPT_CALLS)} for v in variants}
    seen: Counter[str] = Counter()
    kept: dict[str, list[tuple[Call, bool]]] = defaultdict(list)
    autocast: dict[str, torch.dtype | None] = {}

    def keep(path: str, call: Call) -> None:
        if seen[path] in wanted[path]:
            kept[path].append((fresh_copy(call), torch.is_grad_enabled()))
            autocast[path] = autocast_dtype(device) or autocast.get(path)
        seen[path] += 1

    def emit(event: Event) -> None:
        if not isinstance(event, Sample | RegionUpdate | Notice):
            context.emit(event)

    nodes = steps.tree.nodes
    with intercepting({path: nodes[path].module for path in wanted}, keep):
        steps.timed_pass()
    for path in wanted:
        if not kept[path]:
            raise WorkloadError(f"{path} is called in some steps only.")
        workload = Workload(
            nodes[path].module, step=_block_step, batches=kept.pop(path), autocast=autocast.get(path)
        )
        subject = Subject(workload, nodes[path].module, workload.batches, (), device)
        yield replace(context, worker=replace(context.worker, subject=subject), emit=emit, notes=[])


def _block_step(block: nn.Module, batch: tuple[Call, bool]) -> Any:
    call, with_gradients = batch
    # A block may write to its argument, which autograd forbids for a leaf.
    args = [a.clone() if isinstance(a, torch.Tensor) and a.requires_grad else a for a in call.args]
    with torch.set_grad_enabled(with_gradients):
        output = block.forward(*args, **call.kwargs)
    if ends := [tensor for _, tensor in tensors_in(output) if tensor.requires_grad and tensor.ndim]:
        block.zero_grad()
        # A gradient of ones would vanish in a final norm, and leave only rounding to compare.
        torch.autograd.backward(ends, [end.detach().flip(-1) for end in ends])
    return output
