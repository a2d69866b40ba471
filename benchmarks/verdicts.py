"""How often a verdict is wrong: python -m benchmarks.verdicts

Eager is timed against eager, and against eager made 10% slower, on an idle machine and beside a busy process.
"""

import argparse
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import compile_explorer as ce
from compile_explorer.protocol.context import Context
from compile_explorer.results.statistics import StoppingRule, paired_speedup
from compile_explorer.runtime.backends import default_device
from compile_explorer.sessions.session import Session
from compile_explorer.worker.stepping.pairing import Pairing
from compile_explorer.worker.stepping.steps import prepared_steps
from compile_explorer.workloads.clocks import synchronize

MOST_FALSE, FEWEST_FOUND = 0.05, 0.90


@dataclass(frozen=True)
class VerdictsJob:
    """Samples and judges as `ce.measure` does, without its compiling and its checks."""

    slowdown: float
    runs: int
    sampling_s: float
    plans = ()

    def run(self, context: Context) -> tuple[Counter[str], float]:
        @contextmanager
        def slowed() -> Iterator[None]:
            begin = time.perf_counter()
            yield
            synchronize(context.subject.device)
            end = begin + (time.perf_counter() - begin) * (1 + self.slowdown)
            while time.perf_counter() < end:
                pass

        verdicts: Counter[str] = Counter()
        pairs = 0
        with context.exclusive(), prepared_steps(context) as steps, Pairing(steps) as pairing:
            pairing.use(ce.Plan())
            if self.slowdown:
                steps.around_step = slowed
            for _ in range(self.runs):
                samples = [pair.sample for pair in pairing.sample(StoppingRule(self.sampling_s))]
                verdicts[paired_speedup(samples).verdict] += 1
                pairs += len(samples)
        return verdicts, pairs / self.runs


@contextmanager
def busy_core() -> Iterator[None]:
    """Streams through memory in bursts, which disturbs timings more than a steady loop does."""
    program = (
        "import os, random, time\n"
        "parent, data = os.getppid(), bytearray(64 << 20)\n"
        "while os.getppid() == parent:\n"
        "    end, copies = time.time() + random.random() / 5, random.random() < 0.5\n"
        "    while time.time() < end:\n"
        "        copies and bytes(data)\n"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as process:
        try:
            yield
        finally:
            process.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--sampling-s", type=float, default=0.6, help="ce.measure's default is 10")
    options = parser.parse_args()
    torch.set_num_threads(1)
    config = LlamaConfig(
        vocab_size=256, hidden_size=128, intermediate_size=256, num_hidden_layers=4, num_attention_heads=4
    )
    workload = ce.Workload(LlamaForCausalLM(config).to(default_device()).eval())

    print(
        "| Machine | Compared with eager | Faster | Slower | No clear difference | Pairs in a run | Target |"
    )
    print("|---|---|---|---|---|---|---|")
    all_met = True
    with Session(workload, warm=False) as session:
        for machine, load in (("idle", nullcontext), ("other core busy", busy_core)):
            for slowdown in (0.0, 0.1):
                with load():
                    seen, pairs = session.start(
                        VerdictsJob(slowdown, options.runs, options.sampling_s)
                    ).wait()
                if slowdown:
                    subject, met = "eager, 10% slower", seen["slower"] >= FEWEST_FOUND * options.runs
                else:
                    subject, met = "eager", seen["faster"] + seen["slower"] <= MOST_FALSE * options.runs
                all_met &= met
                counts = " | ".join(str(seen[name]) for name in ("faster", "slower", "no clear difference"))
                row = f"| {machine} | {subject} | {counts} | {pairs:.0f} | {'met' if met else 'MISSED'} |"
                print(row, flush=True)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
