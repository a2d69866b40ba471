"""What one trial found."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from compile_explorer.files import FilePath
from compile_explorer.plans.plan import Plan
from compile_explorer.results import wording
from compile_explorer.results.batches import Batch, advice, batch_rows, batches_in_words
from compile_explorer.results.events import Sample
from compile_explorer.results.findings import cuda_graphs_in_words, findings, regions_in_words
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.workloads.environment import Environment, settings_in_words
from compile_explorer.workloads.model_identity import ModelIdentity

Verdict = Literal["faster", "slower", "no clear difference"]
WRONG_OUTPUTS = "wrong outputs"
_SHOWN_BATCHES = 5
_Amount = Annotated[int, Field(ge=0, lt=2**128)]


@dataclass(frozen=True)
class Generation:
    """Medians of a `generate` workload."""

    first_token_ms: float
    tokens_per_s: float
    """New tokens of the whole batch, over the time of the whole call."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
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
    samples: tuple[Sample, ...]
    batches: tuple[Batch, ...] = ()
    """In the workload's order."""
    suggested_plan: Plan | None = None
    """Where changing sizes caused recompiles: `plan`, with the dimensions that changed as its `dynamic=`."""

    compile_s: NonNegativeFloat
    """With empty caches and a started toolchain."""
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
    """Weights, optimizer state and the most that one step allocates."""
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
    artifacts: dict[str, dict[str, str]] = field(default_factory=dict, compare=False)
    """For each region, its graphs and generated code by title. They are not saved."""

    def save(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write the result as versioned JSON."""
        from compile_explorer.results.result_file import save_result

        save_result(self, path, overwrite)

    @classmethod
    def load(cls, path: FilePath) -> "Result":
        """Read what `save` wrote. Nothing in the file is imported or run."""
        from compile_explorer.results.result_file import SavedResult

        return SavedResult.load(path).result()

    def __repr__(self) -> str:
        statuses = [*self.regions.values(), *([self.loss] if self.loss else ())]
        outputs = {True: "match eager", False: "DIFFER FROM EAGER", None: "not compared"}
        rows = [
            *self._verdict_rows(),
            ("step", f"{self.step_ms:.2f} ms (eager: {self.eager_step_ms:.2f} ms)"),
            *self._generation_rows(),
            ("compile", f"{self.compile_s:.1f} s"),
            ("break-even", "none" if self.break_even_steps is None else f"{self.break_even_steps:,} steps"),
            ("regions", regions_in_words(statuses)),
            *findings(statuses),
            *self._batch_rows(),
            *_cuda_graph_rows(statuses),
            ("outputs", outputs[self.matches_eager]),
            *(("setting", setting) for setting in settings_in_words(self.environment)),
            *(("note", note) for note in self.notes),
        ]
        lines = [f"Result for {self.workload}", *(f"  {a:<13}{wording.one_line(b)}" for a, b in rows)]
        return "\n".join(map(wording.printable, lines))

    def _verdict_rows(self) -> list[tuple[str, str]]:
        if self.matches_eager is False:
            return [("verdict", f"{WRONG_OUTPUTS}. Do not use this plan, whatever its speed.")]
        low, high = self.speedup_interval
        return [
            ("verdict", self.verdict or f"none. {self.reason}"),
            ("speed-up", f"{self.speedup:.2f}× ({low:.2f} to {high:.2f})"),
        ]

    def _batch_rows(self) -> list[tuple[str, str]]:
        rows = []
        if len(self.batches) > 1:
            rows.append(("batches", batches_in_words(self.batches)))
            for number, shapes, step, eager, _, caused in batch_rows(self.batches, _SHOWN_BATCHES):
                details = f"{shapes}, {step} (eager: {eager}){caused and f'; {caused}'}"
                rows.append(("", f"{number}: {details}" if shapes else f"and {number}; see .batches"))
        if self.suggested_plan:
            rows.append(("suggested", advice(self.plan, self.suggested_plan)))
        return rows

    def _generation_rows(self) -> list[tuple[str, str]]:
        plan, eager = self.generation, self.eager_generation
        if not (plan and eager):
            return []
        return [
            ("first token", f"{plan.first_token_ms:.2f} ms (eager: {eager.first_token_ms:.2f} ms)"),
            ("tokens/s", f"{plan.tokens_per_s:,.1f} (eager: {eager.tokens_per_s:,.1f})"),
        ]


def _cuda_graph_rows(statuses: list[RegionStatus]) -> list[tuple[str, str]]:
    why_not = next((s.cuda_graphs.why_not for s in statuses if s.cuda_graphs and s.cuda_graphs.why_not), "")
    words = cuda_graphs_in_words(statuses)
    return [("CUDA graphs", f"{words}. {why_not}".strip())] if words else []


def shown_verdict(result: Result) -> str | None:
    """The verdict for a table or a tile, where wrong outputs come before any speed."""
    return WRONG_OUTPUTS if result.matches_eager is False else result.verdict


def eager_pace_ms(result: Result) -> float:
    """What each step adds to a long eager job."""
    return result.eager_mean_step_ms or result.eager_step_ms
