"""The wait for a verdict: python -m benchmarks.first_verdict

Each kernel is a new process that uses the public API with its defaults, on the built-in model. Then eager is timed
against eager, to count false verdicts.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import compile_explorer as ce
from benchmarks.verdicts import MOST_FALSE, VerdictsJob
from compile_explorer.runtime.backends import default_device
from compile_explorer.sessions.session import Session

_KERNEL = """
import json, sys, time
began = time.perf_counter()
import compile_explorer as ce

def record(result):
    assert result.matches_eager and all(status.ran_compiled for status in result.regions.values()), result
    figures.append(
        {"wait_s": time.perf_counter() - began, "pairs": len(result.samples)}
        | {name: getattr(result, name) for name in ("toolchain_s", "compile_s", "verdict", "speedup")}
    )

figures = []
with ce.explore(plan=ce.Plan.regional()) as ex:
    ex.run()
    record(ex.wait())
for _ in range(int(sys.argv[1])):
    began = time.perf_counter()
    record(ce.measure(ex.workload, ex.plan))
print(json.dumps(figures))
"""


def kernel(cache: str, calls: int) -> list[dict[str, Any]]:
    """The figures of an explorer's first verdict, and of each call of `ce.measure` after it."""
    environment = os.environ | {"COMPILE_EXPLORER_CACHE_DIR": cache}
    command = [sys.executable, "-c", _KERNEL, str(calls)]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return list(json.loads(output.splitlines()[-1]))


def waits() -> None:
    with tempfile.TemporaryDirectory() as cache:
        figures = kernel(cache, calls=0) + kernel(cache, calls=2)
    names = (
        "From `ce.explore()` to a verdict, in the first kernel ever",
        "The same in a later kernel",
        "A kernel's first `ce.measure`",
        "A repeated `ce.measure`",
    )
    print("| | Wait | `toolchain_s` | `compile_s` | Pairs |\n|---|--:|--:|--:|--:|")
    for name, row in zip(names, figures, strict=True):
        seconds = " | ".join(f"{row[key]:.1f} s" for key in ("wait_s", "toolchain_s", "compile_s"))
        print(f"| {name} | {seconds} | {row['pairs']} |", flush=True)


def false_verdicts(runs: int) -> bool:
    """The steps are short, so that many runs fit. The rule counts pairs, and knows time only as a share."""
    torch.set_num_threads(1)
    config = LlamaConfig(
        vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=4
    )
    print("\n| Eager against eager | Runs | False verdicts | Pairs in a run | Target |")
    print("|---|--:|--:|--:|---|")
    all_met = True
    with Session(ce.Workload(LlamaForCausalLM(config).to(default_device()).eval()), warm=False) as session:
        for name, sampling_s in (("Many pairs fit into the time", 0.3), ("Few fit, so it goes on", 0.04)):
            seen, pairs = session.start(VerdictsJob(0.0, runs, sampling_s)).wait()
            false = seen["faster"] + seen["slower"]
            is_met = false <= MOST_FALSE * runs
            all_met &= is_met
            target = f"{MOST_FALSE:.0%}, {'met' if is_met else 'MISSED'}"
            print(f"| {name} | {runs} | {false} ({false / runs:.1%}) | {pairs:.0f} | {target} |", flush=True)
    return all_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200, help="of eager against eager, in each row")
    options = parser.parse_args()
    waits()
    return 0 if false_verdicts(options.runs) else 1


if __name__ == "__main__":
    sys.exit(main())
