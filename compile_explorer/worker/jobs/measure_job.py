"""One trial: a plan compiled cold, then timed against eager."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import get_args

from compile_explorer.errors import CompileError, FileError
from compile_explorer.plans.plan import Plan
from compile_explorer.protocol.context import Context, PlanJob
from compile_explorer.protocol.limits import require_seconds, require_tolerance
from compile_explorer.results.events import Compiled
from compile_explorer.results.result import Generation, Result
from compile_explorer.results.statistics import (
    PATIENCE,
    TELLING_PAIRS,
    StoppingRule,
    break_even_steps,
    paired_speedup,
    percentile,
)
from compile_explorer.runtime.apply import kernels_by_region, packed
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.torch_private.measuring.profiling import Phase, is_profiling, timing_phases
from compile_explorer.torch_private.measuring.trials import empty_compile_caches
from compile_explorer.worker.stepping.agreement import compare_with_eager, compare_with_eagers_draws
from compile_explorer.worker.stepping.batch_log import BatchLog
from compile_explorer.worker.stepping.cache_growth import RECORDS_EACH_LENGTH, cache_grows
from compile_explorer.worker.stepping.changing_sizes import suggested_plan
from compile_explorer.worker.stepping.memory import cuda_graph_bytes, peak_memory_bytes
from compile_explorer.worker.stepping.pairing import Pairing, forget_compiled, settings_in
from compile_explorer.worker.stepping.splitting import split_step
from compile_explorer.worker.stepping.steps import Steps, Timing, prepared_steps
from compile_explorer.worker.stepping.toolchain import start_toolchains
from compile_explorer.workloads.environment import describe_environment
from compile_explorer.workloads.model_identity import identify_model

SAMPLING_S = 10.0
SPLITTING = "Splitting the step by kind of work"
_PROFILED = (
    "CUDA was profiled in this process, which slows each launch from then on, and eager has more of those. "
    "Measure in the worker, or restart the kernel, for a verdict."
)


@dataclass(frozen=True)
class MeasureJob(PlanJob):
    """See `ce.measure`. Another job may call `run` with its own context, as often as it likes."""

    sampling_s: float = SAMPLING_S
    warm_compile: bool = True
    for_ranking: bool = False
    patience: float = PATIENCE
    """`patience` and `for_ranking` are passed to `StoppingRule`."""
    rtol: float | None = None
    sends_compiled: bool = False
    """Whether to send the compiled code back, as a `Compiled` event, so that the explorer can save it."""
    splits_step: bool = True
    is_last: bool = False
    """No trial follows in this worker. Only then is a CUDA step split, since the profiler slows later launches."""

    def __post_init__(self) -> None:
        require_seconds("sampling_s", self.sampling_s)
        require_tolerance(self.rtol)

    def run(self, context: Context) -> Result:
        earlier_notes = list(context.notes)
        try:
            with context.exclusive(), prepared_steps(context) as steps:
                toolchain_s = start_toolchains(context, settings_in(steps, self.plan))
                with empty_compile_caches():
                    forget_compiled(context)
                    result = self._measure(steps)
            return replace(result, toolchain_s=toolchain_s, notes=(*context.notes, *result.notes))
        finally:
            context.notes[:] = earlier_notes  # They are about this plan, not about the job's next one.

    def _measure(self, steps: Steps) -> Result:
        context, warm_compile_s = steps.context, None
        with Pairing(steps) as pairing:
            result, has_own_draws = self._time(pairing)
            result = self._with_parts(result, pairing) if self.splits_step else result
        if self.warm_compile and result.compile_s:
            context.progress("Compiling again from the disk cache")
            forget_compiled(context)
            with Pairing(steps, report=False) as pairing:
                pairing.use(self.plan)
                warm_compile_s = _compile_s(pairing, pairing.warm_up())
        if has_own_draws:
            context.progress("Comparing outputs with eager's random numbers")
            compiled = {s.path for s in (*result.regions.values(), result.loss) if s and s.graphs}
            agreement = compare_with_eagers_draws(steps, self.plan, compiled, self.rtol)
            result = replace(
                result,
                matches_eager=agreement.matches,
                largest_difference=agreement.largest_difference,
                notes=(*result.notes, agreement.note),
            )
        if not result.matches_eager:
            result = replace(result, break_even_steps=None)
        return replace(result, warm_compile_s=warm_compile_s)

    def _with_parts(self, result: Result, pairing: Pairing) -> Result:
        """It comes after everything that is timed or compared. Without the parts, `result.why` says so."""
        steps, context, before = pairing.steps, pairing.steps.context, pairing.compilations()
        may_slow_launches = self.is_last and not context.worker.in_process
        if is_profiling() or (steps.subject.device.type == "cuda" and not may_slow_launches):
            return result
        context.progress(SPLITTING)
        with pairing.eager():
            eager_parts = split_step(steps, result.eager_step_ms)
        parts = split_step(steps, result.step_ms)
        is_steady = pairing.compilations() == before
        return replace(result, parts=parts, eager_parts=eager_parts) if is_steady else result

    def _time(self, pairing: Pairing) -> tuple[Result, bool]:
        steps, context, subject = pairing.steps, pairing.steps.context, pairing.steps.subject
        steps.timed_pass()  # Lazy set-up, such as an optimizer's state, is no part of a step's peak.
        eager_memory = peak_memory_bytes(steps)
        pools = cuda_graph_bytes(subject.devices)
        steps.state.mark()

        context.progress("Compiling")
        pairing.use(self.plan)
        rule, log = StoppingRule(self.sampling_s, self.for_ranking, self.patience), BatchLog(pairing)
        with log.recording(), timing_phases() as phases:
            first_steps_s = pairing.warm_up()
            context.progress("Timing")
            pairs = pairing.sample(rule)
        samples = tuple(pair.sample for pair in pairs)
        steady = [pair for pair in pairs if not pair.sample.recompiled]
        eager_ms, plan_ms = [p.eager.step_ms for p in steady], [p.planned.step_ms for p in steady]
        # A sample is a mean over the batches, which would hide a slow one among quick ones.
        each_eager_ms = [ms for pair in steady for ms in pair.eager.each_ms]
        each_plan_ms = [ms for pair in steady for ms in pair.planned.each_ms]
        speedup = paired_speedup(samples)
        late_s = sum(s.plan_ms - median(plan_ms) for s in samples if s.recompiled) * len(steps.batches) / 1000
        compile_s = _compile_s(pairing, first_steps_s + late_s)
        # Taken now, so that they tell what was timed and not what the checks below did.
        statuses, regions, loss = pairing.statuses(), pairing.applied.status(), pairing.loss_status()
        artifacts = {path: pairing.applied.artifacts(path) for path in regions}
        kernels = kernels_by_region(pairing.applied)

        if self.sends_compiled:
            _send_compiled(pairing)

        context.progress("Comparing outputs")
        agreement = compare_with_eager(pairing, self.rtol)
        if (
            pairing.applied.weight_copy_bytes
        ):  # Comparing has rewound the weights, so this step copies them anew.
            steps.timed_pass()
        memory = peak_memory_bytes(steps)
        held = pairing.applied.weight_copy_bytes + max(0, cuda_graph_bytes(subject.devices) - pools)

        nvtx = any(settings.nvtx for settings in settings_in(steps, self.plan))
        reason = _why_no_verdict(self.plan, statuses, nvtx)
        if not reason and context.worker.has_profiled_cuda and subject.device.type == "cuda":
            reason = _PROFILED
        notes = [note for status in statuses for note in status.notes]
        notes += _partly_eager_note(statuses) if not reason else []
        with pairing.eager():
            if any(status.cuda_graphs for status in statuses) and cache_grows(steps):
                notes.append(RECORDS_EACH_LENGTH)
        notes += [agreement.note] if agreement.note and not agreement.has_own_draws else []
        if (
            rule.is_extended
            and not reason
            and speedup.verdict == "no clear difference"
            and len(steady) < TELLING_PAIRS
        ):
            notes.append(
                f"Only {len(steady)} pairs fit into {rule.limit_s:g} s. A larger sampling_s may tell more."
            )
        result = Result(
            plan=self.plan,
            workload=subject.describe(),
            model=identify_model(subject.model),
            verdict=None if reason else speedup.verdict,
            reason=reason,
            speedup=speedup.estimate,
            speedup_interval=(speedup.low, speedup.high),
            step_ms=percentile(each_plan_ms, 50),
            step_p95_ms=percentile(each_plan_ms, 95),
            eager_step_ms=percentile(each_eager_ms, 50),
            eager_step_p95_ms=percentile(each_eager_ms, 95),
            eager_mean_step_ms=median(eager_ms) if len(steps.batches) > 1 else None,
            samples=samples,
            batches=log.batches(steady),
            warm_up_batches=tuple(log.warm_up_batches),
            suggested_plan=suggested_plan(pairing, self.plan, regions),
            compile_s=compile_s,
            compile_phases=_adding_up(phases, compile_s),
            break_even_steps=None if reason else break_even_steps(compile_s, median(eager_ms), speedup),
            matches_eager=agreement.matches,
            largest_difference=agreement.largest_difference,
            peak_memory_bytes=memory and memory + held,
            eager_peak_memory_bytes=eager_memory,
            generation=_generation([pair.planned for pair in steady]),
            eager_generation=_generation([pair.eager for pair in steady]),
            regions=regions,
            loss=loss,
            nvtx=nvtx,
            notes=tuple(dict.fromkeys(notes)),
            environment=describe_environment(
                subject.model, subject.device, steps.autocast, context.worker.in_process
            ),
            artifacts=artifacts,
            kernels=kernels,
        )
        return result, agreement.has_own_draws


def _send_compiled(pairing: Pairing) -> None:
    context, caveats = pairing.steps.context, list[str]()
    if any(status.graphs and status.backend == "inductor" for status in pairing.applied.status().values()):
        try:
            context.emit(Compiled(packed(pairing.applied, caveats.append), tuple(caveats)))
        except (CompileError, FileError) as error:
            context.notice(f"What this trial compiled cannot be saved. {error}")


def _compile_s(pairing: Pairing, extra_step_s: float) -> float:
    """Compile time. Some of it is spent only when a graph first runs: autotuning, recording CUDA graphs, Thunder."""
    in_regions_s = pairing.compile_s()
    return max(in_regions_s, extra_step_s) if in_regions_s else 0.0


def _adding_up(phases: Mapping[Phase, float], compile_s: float) -> dict[Phase, float]:
    known_s = sum(phases.values())
    scale = min(1.0, compile_s / (known_s or 1))
    found = {phase: phases.get(phase, 0.0) * scale for phase in get_args(Phase)}
    return found | {"other": max(0.0, compile_s - known_s)}


def _why_no_verdict(plan: Plan, statuses: list[RegionStatus], nvtx: bool) -> str:
    if plan.function_settings and not statuses:
        return "Nothing ran compiled. The plan compiles only functions, and the workload has no loss=."
    if statuses and not any(status.ran_compiled for status in statuses):
        causes = (f"{s.path or 'The model'}: {s.reason or s.state}" for s in statuses if s.state != "pending")
        return f"Nothing ran compiled. {next(causes, 'The step never calls what the plan selects.')}"
    if nvtx:
        return "NVTX ranges were on, and they slow steps down. Measure without nvtx=True for a verdict."
    return ""


def _partly_eager_note(statuses: list[RegionStatus]) -> list[str]:
    """A verdict on a plan of which a part ran eager has to say so."""
    eager = [status for status in statuses if not status.ran_compiled]
    if not eager:
        return []
    cause = f"{eager[0].path or 'The model'}: {eager[0].reason or 'the step never calls it.'}"
    always = " in every call" if any(status.graphs for status in eager) else ""
    return [f"{len(eager)} of {len(statuses)} regions did not run compiled{always}. {cause}"]


def _generation(timings: Sequence[Timing]) -> Generation | None:
    if not timings[0].tokens:
        return None
    return Generation(
        median(timing.first_token_ms for timing in timings),
        median(1000 * timing.tokens / timing.step_ms for timing in timings),
    )
