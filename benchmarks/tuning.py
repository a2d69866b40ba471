"""`ce.tune` against an exhaustive search, on three small architectures.

The exhaustive search measures every candidate in every scope that tune considers. Both run in one
worker whose toolchains have started, and take equally many samples for a plan.
"""

import argparse
import time
from dataclasses import dataclass

import torch

import compile_explorer as ce
from compile_explorer.plans.plan import named_plan
from compile_explorer.plans.settings import Settings
from compile_explorer.protocol.context import Context
from compile_explorer.results import ranking
from compile_explorer.results.tuning import EAGER
from compile_explorer.sessions.session import Session
from compile_explorer.trials.tune import start_tune
from compile_explorer.trials.tuner.candidates import by_name, default_candidates, given_candidates
from compile_explorer.trials.tuner.search import MODEL_SAMPLING_S
from compile_explorer.worker.jobs.block_jobs import SurveyJob
from compile_explorer.worker.jobs.measure_job import MeasureJob
from compile_explorer.worker.stepping.toolchain import start_toolchains
from tests.models import build, tokens


@dataclass(frozen=True)
class StartJob:
    candidates: list[Settings]
    plans = ()

    def run(self, context: Context) -> float:
        return start_toolchains(context, self.candidates)


def contest(session: Session, steps: int, backends: list[str]) -> list[str]:
    given = [{"backend": backend} for backend in backends] or None
    survey = session.start(SurveyJob(profiles=not given)).wait()
    candidates = given_candidates(given) if given else default_candidates(survey)
    session.start(StartJob(candidates)).wait()

    began = time.monotonic()
    tuning = start_tune(session, steps=steps, budget_s=3600, candidates=given).wait()
    tune_s, began = time.monotonic() - began, time.monotonic()
    plans = {
        f"{scope} {name}": named_plan(scope, settings)
        for scope in survey.scopes
        for name, settings in by_name(candidates).items()
    }
    results = {
        name: session.start(MeasureJob(p, MODEL_SAMPLING_S, False)).wait() for name, p in plans.items()
    }
    exhaustive_s = time.monotonic() - began
    print(tuning, ce.Comparison(results), sep="\n", flush=True)

    best = ranking.best(results, steps) or EAGER
    # The exhaustive search's figures judge both picks. They favour its own, which they chose.
    judged = {tuning.name: tuning.result} | results if tuning.result else results
    lines = {EAGER: ranking.eager_line(judged)} | ranking.lines(judged)
    excess = lines[tuning.name].total_s(steps) / lines[best].total_s(steps) - 1
    times = [f"{tune_s:.0f} s", f"{exhaustive_s:.0f} s", f"{tune_s / exhaustive_s:.2f}"]
    return [tuning.name, best, f"{excess:+.1%}", *times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["llama", "bert", "vit"], metavar="MODEL")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--backend", action="append", default=[], help="in place of the default candidates")
    arguments = parser.parse_args()

    def workload(name: str) -> ce.Workload:
        torch.manual_seed(0)
        inputs = torch.randn(1, 3, 32, 32) if name == "vit" else tokens()
        return ce.Workload(build(name, num_hidden_layers=arguments.layers), inputs)

    rows = [
        ["Model", "tune's pick", "Exhaustive best", "Job time over the best", "tune", "Exhaustive", "Ratio"]
    ]
    rows.append(["---"] * len(rows[0]))
    with Session(workload(arguments.models[0]), warm=False) as session:
        for name in arguments.models:
            session.workload = workload(name)
            rows.append([name, *contest(session, arguments.steps, arguments.backend)])
    print(
        f"\nA job of {arguments.steps:,} steps. Targets: within 5% of the best, at a ratio of 0.33 or less.\n"
    )
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()
