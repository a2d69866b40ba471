"""Whether the profile's ceiling forecasts what Inductor gains: python -m benchmarks.forecast [--only NAME ...]

Each workload is profiled, and then measured with every default. It exits with 1 if a target is missed.
Both waits are counted from the first eager step, so neither holds the worker's start or the model's loading.
"""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import compile_explorer as ce
from compile_explorer.protocol.context import Job
from compile_explorer.results.events import Event, Progress
from compile_explorer.runtime.backends import default_device
from compile_explorer.sessions.session import Session
from compile_explorer.worker.jobs.measure_job import SPLITTING, MeasureJob
from compile_explorer.worker.jobs.profile_job import ProfileJob
from compile_explorer.worker.stepping.steps import RUNNING_EAGER
from compile_explorer.worker.stepping.toolchain import STARTING
from compile_explorer.workloads.demo import demo_workload


class Gated(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        hidden: Tensor = self.linear(self.norm(x))
        return x + hidden.relu() * (0.5 * x + 1).clamp(0, 1)


def gated(width: int, rows: int) -> ce.Workload:
    model = nn.Sequential(*(Gated(width) for _ in range(4)))
    return ce.Workload(model, torch.randn(rows, width), device=default_device())


def llama(width: int, **keywords: Any) -> ce.Workload:
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=1024, num_hidden_layers=4, **sizes))
    return ce.Workload(model.eval(), device=default_device(), **keywords)


WORKLOADS: dict[str, Callable[[], ce.Workload]] = {
    "small-llama": demo_workload,
    "generate": lambda: llama(64, kind="generate", sequence_length=8),
    "train": lambda: llama(128, kind="train", batch_size=4),
    "elementwise": lambda: gated(32, 16384),
    "products": lambda: gated(1024, 256),
    "minilm": lambda: ce.Workload("sentence-transformers/all-MiniLM-L6-v2", sequence_length=24),
    "distilgpt2": lambda: ce.Workload("distilbert/distilgpt2", sequence_length=22),
    "distilbert": lambda: ce.Workload("distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "smollm2": lambda: ce.Workload("HuggingFaceTB/SmolLM2-135M-Instruct", sequence_length=8),
    "resnet-50": lambda: ce.Workload("microsoft/resnet-50"),
}
# Linking gains what one graph does, and compiles sooner, which makes the targets on time harder. Linked
# convolutional blocks lose to memory formats, which would make the ceiling too easy to stay under.
WHOLE = ("resnet-50",)


@dataclass(frozen=True)
class Row:
    name: str
    ceiling: float
    speedup: float
    profile_share: float
    """Of the wait for a first verdict, which includes the toolchain's start."""
    reason_share: float
    """What splitting the step added to the wait for this verdict."""


def timed(session: Session, job: Job[Any]) -> tuple[Any, dict[str, float]]:
    """The job's outcome, and the seconds in each of its stages."""
    stages: list[tuple[str, float]] = []

    def listen(event: Event) -> None:
        if isinstance(event, Progress) and (stages or event.stage == RUNNING_EAGER):
            stages.append((event.stage, time.perf_counter()))

    outcome = session.start(job, listen).wait()
    ends = [*(began for _, began in stages[1:]), time.perf_counter()]
    seconds = dict.fromkeys((stage for stage, _ in stages), 0.0)
    for (stage, began), end in zip(stages, ends, strict=True):
        seconds[stage] += end - began
    return outcome, seconds


def forecast(session: Session, name: str) -> Row:
    torch.manual_seed(0)
    session.workload = WORKLOADS[name]()
    plan = (ce.Plan.full if name in WHOLE else ce.Plan.linked)(backend="inductor")
    profile, profiling = timed(session, ProfileJob(ce.Plan()))
    result, stages = timed(session, MeasureJob(plan, is_last=True))
    if not (result.verdict and result.matches_eager and result.parts):
        sys.exit(f"{name} has no verdict with a reason:\n{result}")
    profile_s, verdict_s = sum(profiling.values()), sum(stages.values())
    first_s = verdict_s - stages.get(STARTING, 0) + result.toolchain_s
    row = Row(
        name,
        profile.ceiling,
        result.speedup,
        profile_s / first_s,
        stages[SPLITTING] / (verdict_s - stages.get(STARTING, 0) - stages[SPLITTING]),
    )
    rate = f"{profile.library_rate.share:.0%}" if profile.library_rate else "–"
    print(
        f"| {name} | {row.ceiling:.2f}× | {row.speedup:.2f}× | {rate} | {profile.advice[0].kind} | {profile_s:.1f} s "
        f"({row.profile_share:.0%}) | {first_s:.1f} s | {row.reason_share:.1%} |",
        flush=True,
    )
    return row


def targets(rows: list[Row]) -> list[tuple[str, str, bool]]:
    """Each target, what was found, and whether that meets it."""
    above = [row.name for row in rows if row.speedup > 1.1 * row.ceiling]
    excess = median([row.ceiling / row.speedup - 1 for row in rows if row.ceiling < 2] or [0])
    apart = [(high, low) for high, low in permutations(rows, 2) if high.ceiling > 1.3 * low.ceiling]
    swapped = [f"{high.name} and {low.name}" for high, low in apart if high.speedup <= low.speedup]
    profile, reason = max(row.profile_share for row in rows), max(row.reason_share for row in rows)
    return [
        ("At most one speed-up is over 10% above its ceiling", ", ".join(above) or "none", len(above) <= 1),
        ("Ceilings under 2 exceed the speed-up by a median under 25%", f"{excess:.0%}", excess < 0.25),
        (
            "Where ceilings differ by over 30%, the speed-ups are in the same order",
            "; ".join([f"{len(apart) - len(swapped)} of {len(apart)} pairs", *swapped]),
            not swapped,
        ),
        ("A profile takes under a fifth of a first verdict's time", f"at most {profile:.0%}", profile < 0.2),
        ("The reason adds at most a tenth to the wait", f"at most {reason:.1%}", reason <= 0.1),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="NAME")
    names = parser.parse_args().only
    print("| Workload | Ceiling | Inductor | Library rate | Advice | Profile | First verdict | Reason |")
    print("|---|--:|--:|--:|---|--:|--:|--:|")
    with Session(gated(8, 1), warm=False) as session:
        found = targets([forecast(session, name) for name in names])
    print("\n| Target | Found | |\n|---|---|---|")
    for target, figure, is_met in found:
        print(f"| {target} | {figure} | {'met' if is_met else 'MISSED'} |")
    return 0 if all(is_met for *_, is_met in found) else 1


if __name__ == "__main__":
    sys.exit(main())
