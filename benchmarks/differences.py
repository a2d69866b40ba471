"""How often `ce.diff` is wrong: python -m benchmarks.differences

Each of N new processes measures a small Llama under Inductor with `ce.measure`'s default sampling, twice: as it is,
and with 10% added to each step of the plan. Every trial compiles anew. Pairs are taken across processes only.

With more busy processes than cores, a step's time is mostly its wait for a core. `--cpu-time` leaves that out.
"""

import argparse
import itertools
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import compile_explorer as ce
from compile_explorer.workloads import clocks

MOST_FALSE, FEWEST_FOUND = 0.05, 0.90
SLOWDOWNS = {"plain": 0.0, "slowed": 0.1}


def step(slowdown: float, model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """The slowdown is a share of the step's own work, not of its wait for a core."""
    is_planned, begin = "forward" in vars(model.model.layers[0]), time.thread_time()
    with torch.no_grad():
        logits: torch.Tensor = model(tokens, use_cache=False).logits
    end = begin + (time.thread_time() - begin) * (1 + slowdown * is_planned)
    while time.thread_time() < end:
        pass
    return logits


def measure_both(folder: Path, number: int, backend: str, cpu_time: bool) -> None:
    if cpu_time:
        vars(clocks)["time"] = SimpleNamespace(perf_counter=time.thread_time)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256, hidden_size=128, intermediate_size=256, num_hidden_layers=4, num_attention_heads=4
    )
    model, tokens = LlamaForCausalLM(config).eval(), torch.randint(256, (1, 32))
    for name in sorted(SLOWDOWNS, reverse=number % 2 == 1):
        workload = ce.Workload(model, tokens, step=partial(step, SLOWDOWNS[name]))
        result = ce.measure(workload, ce.Plan.regional(backend=backend), warm_compile=False, in_process=True)
        result.save(folder / f"{name}-{number}.json")


def report(folder: Path, trials: int) -> bool:
    plain, slowed = (
        [ce.Result.load(folder / f"{name}-{n}.json") for n in range(trials)] for name in SLOWDOWNS
    )
    pairs = list(itertools.permutations(range(trials), 2))
    alike = [ce.diff(kind[old], kind[new]) for kind in (plain, slowed) for old, new in pairs]
    planted = [ce.diff(plain[old], slowed[new]) for old, new in pairs]
    false = sum(found.regressed or found.speed == "faster" for found in alike) / len(alike)
    found = sum(found.speed == "slower" for found in planted) / len(planted)
    print("| Pairs | Number | Faster | Slower | Same | Unclear | Share | Target |\n" + "|---" * 8 + "|")
    for name, differences, share, is_met in (
        ("Of the same thing", alike, f"{false:.1%} different", false <= MOST_FALSE),
        ("10% slower", planted, f"{found:.1%} found", found >= FEWEST_FOUND),
    ):
        seen = Counter[str](difference.speed for difference in differences)
        counts = " | ".join(str(seen[speed]) for speed in ("faster", "slower", "same", "unclear"))
        print(f"| {name} | {len(differences)} | {counts} | {share} | {'met' if is_met else 'MISSED'} |")
    for name, results in zip(SLOWDOWNS, (plain, slowed), strict=True):
        speedups, counts_ = [r.speedup for r in results], [len(r.samples) for r in results]
        print(
            f"{name}: speed-ups {min(speedups):.3f} to {max(speedups):.3f}, with a standard deviation of "
            f"{statistics.stdev(map(math.log, speedups)):.1%}; {min(counts_)} to {max(counts_)} pairs of steps; "
            f"compiles of {min(r.compile_s for r in results):.1f} to {max(r.compile_s for r in results):.1f} s"
        )
    return false <= MOST_FALSE and found >= FEWEST_FOUND


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=12, help="of each kind")
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--cpu-time", action="store_true", help="time steps by their thread's CPU time")
    parser.add_argument("--folder", type=Path, help="keeps the results, and takes those that are there")
    parser.add_argument("--only", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only is not None:
        measure_both(options.folder, options.only, options.backend, options.cpu_time)
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(exist_ok=True)
        command = [sys.executable, "-m", "benchmarks.differences", *sys.argv[1:], "--folder", str(folder)]
        for number in range(options.trials):
            if not all((folder / f"{name}-{number}.json").exists() for name in SLOWDOWNS):
                subprocess.run([*command, "--only", str(number)], check=True)
        if hasattr(os, "getloadavg"):
            print(f"Load over the last 15 minutes: {os.getloadavg()[2]:.1f}, on {os.cpu_count()} cores")
        return 0 if report(folder, options.trials) else 1


if __name__ == "__main__":
    sys.exit(main())
