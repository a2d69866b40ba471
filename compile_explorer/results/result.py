"""What one trial found."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from compile_explorer.files import FilePath
from compile_explorer.plans.plan import Plan
from compile_explorer.present.document import Document, Fact, Facts, Section, Stacks
from compile_explorer.present.shown import Shown
from compile_explorer.present.wording import count, duration, duration_ms, memory, one_line
from compile_explorer.results.batches import Batch, advice, batch_table, batches_in_words
from compile_explorer.results.events import Sample
from compile_explorer.results.findings import cuda_graphs_in_words, findings, regions_in_words
from compile_explorer.results.reasons import what_to_try, where_the_time_went
from compile_explorer.results.work_kinds import KINDS, WorkKind, stacks_of
from compile_explorer.runtime.kernels.listing import Kernels
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.torch_private.measuring.profiling import Phase
from compile_explorer.workloads.environment import Environment, settings_in_words
from compile_explorer.workloads.model_identity import ModelIdentity

Verdict = Literal["faster", "slower", "no clear difference"]
WRONG_OUTPUTS = "wrong outputs"
OUTPUTS = {True: "match eager", False: "DIFFER FROM EAGER", None: "not compared"}
_SHOWN_BATCHES = 5
_PHASES: dict[Phase, str] = {
    "tracing": "tracing (Dynamo)",
    "autograd": "autograd (AOTAutograd)",
    "lowering": "lowering (the backend)",
    "compiler": "the C++ or Triton compiler",
    "other": "first runs and the rest",
}
_Parts = Annotated[dict[WorkKind, NonNegativeFloat], Field(min_length=len(KINDS))]
_Amount = Annotated[int, Field(ge=0, lt=2**128)]


@dataclass(frozen=True)
class Generation:
    """Medians of a `generate` workload."""

    first_token_ms: float
    tokens_per_s: float
    """New tokens of the whole batch, over the time of the whole call."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Result(Shown):
    """A plan measured against eager. Fields that start with `eager_` are the baseline's."""

    plan: Plan
    workload: str
    """The model, the kind of step and the inputs' shapes, in words."""
    model: ModelIdentity | None = None
    """None means unknown, as in an earlier release's file."""

    verdict: Verdict | None
    """On speed alone. Look at `matches_eager` first."""
    reason: str = ""
    """Why there is no verdict."""
    speedup: PositiveFloat
    """Eager's step time over the plan's, from paired steps."""
    speedup_interval: tuple[PositiveFloat, PositiveFloat]
    """Its 99.7% confidence interval."""
    step_ms: PositiveFloat
    """The median, or p50, over the steps on every batch."""
    step_p95_ms: PositiveFloat
    eager_step_ms: PositiveFloat
    eager_step_p95_ms: PositiveFloat
    eager_mean_step_ms: PositiveFloat | None = None
    """With several batches: the mean over them, which is what a long job adds up."""
    parts: _Parts | None = None
    """`step_ms` by kind of work. None where it was not recorded, as in an earlier release's file."""
    eager_parts: _Parts | None = None
    samples: tuple[Sample, ...]
    batches: tuple[Batch, ...] = ()
    """In the workload's order."""
    warm_up_batches: tuple[_Amount, ...] | None = None
    """Steps on these batches, in this order, build every graph."""
    suggested_plan: Plan | None = None
    """Where changing sizes caused recompiles: `plan`, with the dimensions that changed as its `dynamic=`."""

    compile_s: NonNegativeFloat
    """With empty caches and a started toolchain."""
    compile_phases: dict[Phase, NonNegativeFloat] | None = None
    """They add up to `compile_s`."""
    warm_compile_s: NonNegativeFloat | None = None
    """With the disk cache filled; None if it was not measured."""
    toolchain_s: NonNegativeFloat = 0.0
    """What starting the compiler took. It is paid once in a process, and is no part of `compile_s`."""
    break_even_steps: _Amount | None
    """The steps after which compiling has paid for itself; None unless the verdict is "faster"."""

    matches_eager: bool | None
    """None if the outputs could not be compared; `notes` says why."""
    largest_difference: Annotated[float, Field(ge=0, allow_inf_nan=True)] | None
    """The largest absolute difference from eager, over outputs and gradients."""

    peak_memory_bytes: _Amount | None = None
    """Weights and any copy of them, optimizer state, and the most that one step allocates through torch."""
    eager_peak_memory_bytes: _Amount | None = None
    generation: Generation | None = None
    eager_generation: Generation | None = None

    regions: dict[str, RegionStatus]
    loss: RegionStatus | None = None
    """The status of the workload's loss, where the plan compiles functions."""
    nvtx: bool = False
    """NVTX ranges were on, which slows steps down."""
    notes: tuple[str, ...] = ()
    environment: Environment
    kernels: dict[str, Kernels] = field(default_factory=dict, compare=False)
    """By region, as `applied.kernels` gives them. A saved result has none."""
    artifacts: dict[str, dict[str, str]] = field(default_factory=dict, compare=False)
    """For each region, its graphs and generated code by title. They are not saved."""

    @property
    def why(self) -> str:
        """Where the time went before and after, and what to try next."""
        if not (self.parts and self.eager_parts):
            where = f"The step went from {duration_ms(self.eager_step_ms)} to {duration_ms(self.step_ms)}."
            then = "It was not split by kind of work, so pass this plan to ce.profile for that."
        else:
            where = where_the_time_went(self.eager_parts, self.parts, self.plan)
            then = what_to_try(
                self.eager_parts, self.parts, self.plan, _statuses(self), self.environment.device
            )
        if self.matches_eager is False:
            then = "The outputs differ from eager's, so find the wrong layer with ce.blame first."
        return f"{where} {then}"

    def save(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write the result as versioned JSON."""
        from compile_explorer.results.result_file import save_result

        save_result(self, path, overwrite)

    @classmethod
    def load(cls, path: FilePath) -> "Result":
        """Read what `save` wrote. Nothing in the file is imported or run."""
        from compile_explorer.results.result_file import SavedResult

        return SavedResult.load(path).result()

    def document(self) -> Document:
        return [
            Section(f"Result for {self.workload}", [result_facts(self), *step_bars(self), *compile_bar(self)])
        ]


def step_bars(result: Result) -> Document:
    return [stacks_of({"eager": result.eager_parts, "plan": result.parts})] if result.parts else []


def compile_bar(result: Result) -> Document:
    if not (result.compile_s and result.compile_phases):
        return []
    seconds = [result.compile_phases.get(phase, 0.0) for phase in _PHASES]
    return [Stacks(list(_PHASES.values()), {"compile": seconds}, duration)]


def _statuses(result: Result) -> list[RegionStatus]:
    return [*result.regions.values(), *([result.loss] if result.loss else ())]


def result_facts(result: Result) -> Facts:
    statuses = _statuses(result)
    rows = [
        *_speed(result),
        ("why", result.why),
        ("regions", regions_in_words(statuses)),
        *findings(statuses, ".regions"),
        *_batches(result),
        *_cuda_graphs(statuses),
        *_memory(result),
        ("outputs", OUTPUTS[result.matches_eager]),
        *(("setting", setting) for setting in settings_in_words(result.environment)),
        *(("note", note) for note in result.notes),
    ]
    return Facts(rows)


def _speed(result: Result) -> Iterator[Fact]:
    low, high = result.speedup_interval
    if result.matches_eager is False:
        yield "verdict", f"{WRONG_OUTPUTS}. Do not use this plan, whatever its speed."
    else:
        yield "verdict", result.verdict or f"none. {result.reason}"
        yield "speed-up", f"{result.speedup:.2f}× ({low:.2f} to {high:.2f})"
    yield "step", f"{duration_ms(result.step_ms)} (eager: {duration_ms(result.eager_step_ms)})"
    if (plan := result.generation) and (eager := result.eager_generation):
        yield (
            "first token",
            f"{duration_ms(plan.first_token_ms)} (eager: {duration_ms(eager.first_token_ms)})",
        )
        yield "tokens/s", f"{plan.tokens_per_s:,.1f} (eager: {eager.tokens_per_s:,.1f})"
    yield "compile", duration(result.compile_s)
    yield "break-even", break_even_in_words(result) or "none"


def _batches(result: Result) -> Iterator[Fact]:
    if len(result.batches) > 1:
        yield "batches", batches_in_words(result.batches)
        for number, shapes, step, eager, _, caused in batch_table(result.batches, _SHOWN_BATCHES).rows:
            details = f"{shapes}, {step} (eager: {eager}){caused and f'; {caused}'}"
            yield "", f"{number}: {details}" if shapes else f"and {number}; see .batches"
        if result.warm_up_batches:
            yield "warm-up", f"batches {list(result.warm_up_batches)} build every graph"
    if result.suggested_plan:
        yield "suggested", advice(result.plan, result.suggested_plan)


def _cuda_graphs(statuses: list[RegionStatus]) -> list[Fact]:
    why_not = next((s.cuda_graphs.why_not for s in statuses if s.cuda_graphs and s.cuda_graphs.why_not), "")
    words = cuda_graphs_in_words(statuses)
    return [("CUDA graphs", f"{words}. {why_not}")] if words else []


def _memory(result: Result) -> list[Fact]:
    planned, eager = result.peak_memory_bytes, result.eager_peak_memory_bytes
    if not (planned and eager and any(status.weight_copy_bytes for status in result.regions.values())):
        return []
    return [("memory", f"{memory(planned)}, with a copy of the weights (eager: {memory(eager)})")]


def headline(result: Result) -> str:
    if result.matches_eager is False:
        return "its outputs differ from eager"
    if result.verdict is None:
        return one_line(result.reason)
    unchecked = ", outputs not compared" * (result.matches_eager is None)
    return f"{result.verdict} ({result.speedup:.2f}×), {duration(result.compile_s)} to compile{unchecked}"


def break_even_in_words(result: Result) -> str | None:
    """None unless the outputs matched, whatever a file of an earlier release says."""
    steps = result.break_even_steps
    return count(steps, "step") if steps is not None and result.matches_eager else None


def shown_verdict(result: Result) -> str | None:
    """The verdict for a table or a tile, where wrong outputs come before any speed."""
    return WRONG_OUTPUTS if result.matches_eager is False else result.verdict


def eager_pace_ms(result: Result) -> float:
    """What each step adds to a long eager job."""
    return result.eager_mean_step_ms or result.eager_step_ms
