"""The course of a search: survey eager, rank candidates on single blocks, confirm the leaders."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from compile_explorer.errors import Cancelled, ExplorerError, TrialError
from compile_explorer.plans.plan import Plan, named_plan
from compile_explorer.plans.settings import Settings
from compile_explorer.present.wording import count, duration, duration_ms, memory, one_line
from compile_explorer.results import ranking
from compile_explorer.results.events import Notice
from compile_explorer.results.result import Result, headline
from compile_explorer.results.tuning import EAGER, YOURS, Stopped, Tuning
from compile_explorer.sessions.pool import Advance, Pool
from compile_explorer.trials.tuner.candidates import (
    WHOLE_IN_ONNX_RUNTIME,
    Forecast,
    by_name,
    default_candidates,
    forecasts,
    left_out,
)
from compile_explorer.worker.jobs.block_jobs import BlocksJob, Survey, SurveyJob
from compile_explorer.worker.jobs.measure_job import MeasureJob

QUICKEST_COMPILE_S = 0.1
"""Tracing alone takes longer, so a job that is shorter than this needs no trial."""
_SCREENING_SHARE = 0.6
"""Of the budget. No candidate is started after that, and the rest is kept for confirming."""
_LONG_COMPILE_SHARE = 0.25
"""Of the budget. A plan that may compile for longer comes last, so that it keeps no other from its trial."""
_LEADERS = {"regional": 2, "regional+rest": 1, "linked": 1, "full": 1, WHOLE_IN_ONNX_RUNTIME: 1}
BLOCK_SAMPLING_S, MODEL_SAMPLING_S = 1.0, 3.0


@dataclass(frozen=True)
class Goal:
    steps: int
    budget_s: float
    max_memory: int | None
    candidates: Sequence[Settings] | None
    own_plan: Plan
    """What the user has now. Only evidence replaces it."""
    earlier: Mapping[str, Result]
    """Trials that need not be repeated, by name."""


def _trial(plan: Plan) -> MeasureJob:
    return MeasureJob(plan, MODEL_SAMPLING_S, warm_compile=False, for_ranking=True)


class Search:
    def __init__(self, goal: Goal, pool: Pool) -> None:
        self._goal, self._pool, self._began = goal, pool, time.monotonic()
        self._survey: Survey | None = None
        self._candidates: dict[str, Settings] = {}
        self._screened: dict[str, tuple[Result, ...]] = {}
        self._results: dict[str, Result] = {}
        self._failures: dict[str, str] = {}
        self._done, self._total = 0, 1
        self._was_cut_short = False
        self._started: list[Forecast] = []

    def run(self) -> Tuning:
        self._take_survey()
        if (survey := self._survey) and self._candidates:
            if self._is_own_plan_untried():
                self._confirm(iter([(YOURS, _trial(self._goal.own_plan))]))
            if survey.variants:
                # The first promising candidate is confirmed at once, so that there is an answer if time runs out.
                waiting = iter(self._candidates.items())
                self._screen(survey, waiting, until_a_leader=True)
                self._confirm(self._leaders(self._first_leader(survey)))
                self._confirm(self._with_dimensions())
                self._screen(survey, waiting)
                self._confirm(self._leaders(self._forecasts(survey)))
                self._confirm(self._last_resort(survey))
            else:
                self._confirm(self._everything(survey))
            self._confirm(self._with_dimensions())
        return self._tuning()

    def _take_survey(self) -> None:
        job = SurveyJob(profiles=not self._goal.candidates)
        for _, outcome in self._pool.run([(EAGER, job)], self._is_out_of_time):
            if isinstance(outcome, Survey):
                if self._goal.max_memory is not None and outcome.eager_peak_memory_bytes is None:
                    raise TrialError(
                        f"torch does not count memory on {outcome.device}. Leave max_memory out."
                    )
                self._survey = outcome
                self._results = {
                    name: result
                    for name, result in self._goal.earlier.items()
                    if result.regions
                    and result.model == outcome.model
                    and (result.workload, result.environment) == (outcome.workload, outcome.environment)
                }
                if (
                    self._goal.steps * outcome.eager_step_ms / 1000 > QUICKEST_COMPILE_S
                    or not self._eager_fits()
                ):
                    self._candidates = by_name(self._goal.candidates or default_candidates(outcome))
                    for note in () if self._goal.candidates else left_out(outcome):
                        self._pool.emit(Notice(note))
                    trials = len(self._candidates)
                    self._total += (
                        trials + len(outcome.scopes) if outcome.variants else trials * len(outcome.scopes)
                    )
                self._advance(EAGER, f"{duration_ms(outcome.eager_step_ms)} a step")
            elif not isinstance(outcome, Cancelled):
                raise outcome

    def _screen(
        self, survey: Survey, waiting: Iterator[tuple[str, Settings]], until_a_leader: bool = False
    ) -> None:
        def jobs() -> Iterator[tuple[str, BlocksJob]]:
            while not (until_a_leader and self._first_leader(survey)) and (candidate := next(waiting, None)):
                compiles_s = [
                    b.compile_s for bs in self._screened.values() for b in bs if ranking.is_sound(b)
                ]
                # The defaults come in order of compile time, so none of the others can pay either.
                if not self._goal.candidates and min(compiles_s, default=0) > 2 * self._best_total_s():
                    return
                # One that is under way is left to end: stopping a compile costs the worker and its toolchain.
                if compiles_s and self._is_out_of_time(_SCREENING_SHARE):
                    return
                yield candidate[0], BlocksJob(candidate[1], survey.variants, BLOCK_SAMPLING_S)

        for name, outcome in self._pool.run(jobs(), self._is_out_of_time):
            if isinstance(outcome, ExplorerError):
                self._fail(f"{name} on one block", outcome)
                continue
            self._screened[name] = outcome
            worst = min(outcome, key=lambda block: (ranking.is_sound(block), block.speedup))
            where = "one block" if len(outcome) == 1 else f"the worst of {len(outcome)} blocks"
            self._advance(f"{name} on {where}", headline(worst))
            for note in {
                note for block in outcome for status in block.regions.values() for note in status.notes
            }:
                self._pool.emit(Notice(note))

    def _forecasts(self, survey: Survey) -> list[Forecast]:
        """Of the plans that have had no trial, the likeliest first."""
        tried = [*(forecast.plan for forecast in self._started), *(r.plan for r in self._results.values())]
        found = forecasts(survey, self._candidates, self._screened, self._goal.steps)
        found.sort(key=lambda forecast: forecast.expected.start_s > _LONG_COMPILE_SHARE * self._goal.budget_s)
        return [forecast for forecast in found if forecast.plan not in tried]

    def _first_leader(self, survey: Survey) -> list[Forecast]:
        """A regional plan, since that is quick to measure."""
        regional = (forecast for forecast in self._forecasts(survey) if forecast.scope == "regional")
        return list(filter(self._is_worth_confirming, regional))[:1]

    def _last_resort(self, survey: Survey) -> Iterator[tuple[str, MeasureJob]]:
        """Forecasts alone may rule for eager only where no compile would end before the eager job does."""
        possible = [f for f in self._forecasts(survey) if f.expected.start_s < self._best_total_s()]
        if possible and not self._results:
            quickest = min(possible, key=lambda forecast: forecast.expected.start_s)
            yield quickest.name, _trial(quickest.plan)

    def _leaders(self, waiting: list[Forecast]) -> Iterator[tuple[str, MeasureJob] | None]:
        # Asked anew after each trial: a leader that fails frees its place.
        while waiting:
            chosen = next((f for f in waiting if self._is_worth_confirming(f)), None)
            if chosen is None:
                yield None
                continue
            waiting.remove(chosen)
            if chosen.hoped.start_s > self._goal.budget_s - self._elapsed_s():
                self._was_cut_short = True
            else:
                self._started.append(chosen)
                yield chosen.name, _trial(chosen.plan)

    def _is_worth_confirming(self, forecast: Forecast) -> bool:
        rivals = [f for f in self._started if f.scope == forecast.scope and not self._is_ruled_out(f.name)]
        places = max(_LEADERS[forecast.scope], len(self._pool.sessions) // len(_LEADERS))
        return len(rivals) < places and forecast.hoped.total_s(self._goal.steps) < self._best_total_s()

    def _is_ruled_out(self, name: str) -> bool:
        result = self._results.get(name)
        if result is None:
            return name in self._failures
        return not (
            ranking.is_sound(result) and ranking.fits(result.peak_memory_bytes, self._goal.max_memory)
        )

    def _everything(self, survey: Survey) -> Iterator[tuple[str, MeasureJob]]:
        for scope in survey.scopes:
            for name, settings in self._candidates.items():
                if not self._has_tried(plan := named_plan(scope, settings)):
                    yield f"{scope} {name}", _trial(plan)

    def _with_dimensions(self) -> Iterator[tuple[str, MeasureJob]]:
        """Where batches differ: the quickest plan so far again, with the sizes that changed dynamic at once."""
        totals = self._totals_s()
        sound = [name for name, result in self._results.items() if ranking.is_sound(result)]
        if not (name := min(sound, key=totals.__getitem__, default="")):
            return
        result, title = self._results[name], f"{name}, dynamic dimensions"
        differ = any(batch.shapes != result.batches[0].shapes for batch in result.batches)
        plan = result.suggested_plan
        if plan and differ and not self._has_tried(plan) and title not in self._failures:
            yield title, _trial(plan)

    def _has_tried(self, plan: Plan) -> bool:
        return any(result.plan == plan for result in self._results.values())

    def _is_own_plan_untried(self) -> bool:
        return bool(self._goal.own_plan.rules) and not self._has_tried(self._goal.own_plan)

    def _is_confirmed(self, name: str, stopped: Stopped) -> bool:
        """A plan wins by its own trial. Eager needs a rival that lost, or a search that found none to try."""
        if self._survey is None:
            return False
        if name != EAGER or not self._candidates:
            return True
        if self._not_compared():
            return False
        has_rival = any(map(ranking.is_sound, self._results.values()))
        return not self._is_own_plan_untried() and (
            has_rival or (stopped == "finished" and not self._failures)
        )

    def _not_compared(self) -> dict[str, Result]:
        """The trials that might have won, had their outputs been compared."""
        screened = ((name, block) for name, blocks in self._screened.items() for block in blocks)
        blocks = {f"{name} on one block": block for name, block in screened if block.matches_eager is None}
        trials = self._results | blocks
        return {name: trials[name] for name in ranking.faster_but_not_compared(trials)}

    def _confirm(self, jobs: Iterator[tuple[str, MeasureJob] | None]) -> None:
        for name, outcome in self._pool.run(jobs, self._is_out_of_time):
            if isinstance(outcome, ExplorerError):
                self._fail(name, outcome)
                continue
            self._results[name] = outcome
            self._advance(name, headline(outcome))

    def _fail(self, name: str, error: ExplorerError) -> None:
        if not isinstance(error, Cancelled):
            self._failures[name] = "\n".join([str(error), *getattr(error, "__notes__", ())])
            self._advance(name, one_line(error))

    def _advance(self, name: str, text: str) -> None:
        self._done += 1
        self._pool.emit(Advance(self._done, max(self._done, self._total), f"{name}: {text}"))

    def _elapsed_s(self) -> float:
        return time.monotonic() - self._began

    def _is_out_of_time(self, share: float = 1.0) -> bool:
        is_late = self._elapsed_s() >= share * self._goal.budget_s
        self._was_cut_short |= is_late
        return is_late

    def _eager_fits(self) -> bool:
        return self._survey is None or ranking.fits(
            self._survey.eager_peak_memory_bytes, self._goal.max_memory
        )

    def _best(self) -> str:
        return (
            ranking.best(self._results, self._goal.steps, self._goal.max_memory, self._eager_fits()) or EAGER
        )

    def _best_total_s(self) -> float:
        """On the scale of the survey's eager step, as forecasts are."""
        assert self._survey is not None
        name, totals = self._best(), self._totals_s()
        if name == EAGER and not self._eager_fits():
            return math.inf
        return totals[name] / totals[EAGER] * self._goal.steps * self._survey.eager_step_ms / 1000

    def _totals_s(self) -> dict[str, float]:
        if not self._results:
            return {EAGER: self._goal.steps * self._survey.eager_step_ms / 1000} if self._survey else {}
        lines = {EAGER: ranking.eager_line(self._results)} | ranking.lines(self._results)
        return {name: line.total_s(self._goal.steps) for name, line in lines.items()}

    def _tuning(self) -> Tuning:
        name = self._best()
        stopped: Stopped = "budget" if self._was_cut_short else "finished"
        stopped = "cancelled" if self._pool.cancelled.is_set() else stopped
        confirmed, own = self._is_confirmed(name, stopped), self._goal.own_plan
        caveats = {
            "budget": f" The budget of {self._goal.budget_s:g} s cut the search short; a larger one may find better.",
            "cancelled": " The search was cancelled, so this is the best so far.",
        }
        reason = (
            self._reason(name) + caveats.get(stopped, "") if confirmed else self._why_unconfirmed(stopped)
        )
        plan = self._results[name].plan if name != EAGER else Plan() if confirmed else own
        paths = [variant.paths[0] for variant in self._survey.variants] if self._survey else []
        return Tuning(
            name=YOURS if own.rules and not confirmed else name,
            reason=reason,
            confirmed=confirmed,
            plan=plan,
            steps=self._goal.steps,
            stopped=stopped,
            within_memory=name != EAGER or self._eager_fits(),
            results=self._results,
            total_s=self._totals_s(),
            blocks={name: dict(zip(paths, found, strict=True)) for name, found in self._screened.items()},
            failures=self._failures,
            elapsed_s=self._elapsed_s(),
        )

    def _why_unconfirmed(self, stopped: Stopped) -> str:
        for name, result in self._not_compared().items():
            notes = " ".join(map(one_line, result.notes))
            return f"Nothing was confirmed: {name} is faster, but may be wrong. {notes} Your plan stays as it is."
        causes = {
            "budget": f"the budget of {self._goal.budget_s:g} s ran out first. A larger one may find a plan",
            "cancelled": "the search was cancelled first",
            "finished": f"{', '.join(self._failures)} failed",
        }
        return f"Nothing was confirmed on the whole model: {causes[stopped]}. Your plan stays as it is."

    def _reason(self, name: str) -> str:
        assert self._survey is not None
        totals, limit = self._totals_s(), self._goal.max_memory
        job, eager = f"a job of {count(self._goal.steps, 'step')}", duration(totals[EAGER])
        within = "" if limit is None else f" within {memory(limit)}"
        if name != EAGER:
            return (
                f"Best for {job}{within}: {name}, which takes {duration(totals[name])} with compiling. "
                f"Eager takes {eager}."
            )
        if not self._eager_fits():
            needed = memory(self._survey.eager_peak_memory_bytes or 0)
            return f"Nothing that was measured stays{within}; eager needs {needed}. Use a smaller batch or dtype."
        trials = [*self._results.values(), *(block for blocks in self._screened.values() for block in blocks)]
        if (trials or self._failures) and not any(map(ranking.is_sound, trials)):
            return f"No candidate ran compiled with eager's outputs, so the plan is eager. It takes {eager} for {job}."
        return f"Best for {job}{within}: eager, which takes {eager}. No plan was found to pay for its compile time."
