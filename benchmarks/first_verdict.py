"""The wait for a verdict, beside an earlier release: python -m benchmarks.first_verdict CHECKOUT

CHECKOUT holds that release, as after `git worktree add CHECKOUT de117fd`. Each kernel is a new process that uses
the public API with its defaults, on the built-in model. Then eager is timed against eager, to count false verdicts.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import compile_explorer as ce
from benchmarks.verdicts import MOST_FALSE, VerdictsJob
from compile_explorer.runtime.backends import default_device
from compile_explorer.sessions.session import Session

FIRST_VERDICT_TARGET, REPEATED_TARGET = 0.5, 0.25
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
print(json.dumps({"package": ce.__file__, "figures": figures}))
"""


def kernel(checkout: Path, cache: str, calls: int) -> list[dict[str, Any]]:
    """The figures of an explorer's first verdict, and of each call of `ce.measure` after it."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "COMPILE_EXPLORER_CACHE_DIR": cache}
    command = [sys.executable, "-P", "-c", _KERNEL, str(calls)]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    report = json.loads(output.splitlines()[-1])
    if not Path(report["package"]).is_relative_to(checkout):
        raise SystemExit(f"The kernel imported {report['package']}, which is not in {checkout}.")
    return list(report["figures"])


def waits(released: Path) -> bool:
    ours = Path(ce.__file__).parents[1]
    with tempfile.TemporaryDirectory() as cache:
        [first] = kernel(ours, cache, calls=0)
        old, new = kernel(released, cache, calls=2), kernel(ours, cache, calls=2)
    rows = [
        ("First verdict, in the first kernel ever", old[0], first, None),
        ("First verdict, in a later kernel", old[0], new[0], FIRST_VERDICT_TARGET),
        ("A kernel's first `ce.measure`", old[1], new[1], None),
        ("A repeated `ce.measure`", old[2], new[2], REPEATED_TARGET),
    ]
    print("| | Earlier release | Now | Ratio | Target | `compile_s` | Pairs | Speed-up |")
    print("|---|--:|--:|--:|---|---|---|---|")
    all_met = True
    for name, before, now, target in rows:
        ratio = now["wait_s"] / before["wait_s"]
        is_met = target is None or ratio <= target
        all_met &= is_met
        cells = [
            name,
            *(f"{side['wait_s']:.1f} s" for side in (before, now)),
            f"{ratio:.2f}",
            f"{target}, {'met' if is_met else 'MISSED'}" if target else "",
            " and ".join(f"{side['compile_s']:.1f} s" for side in (before, now)),
            " and ".join(str(side["pairs"]) for side in (before, now)),
            " and ".join(f"{side['speedup']:.2f}× ({side['verdict']})" for side in (before, now)),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    return all_met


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
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--runs", type=int, default=200, help="of eager against eager, in each row")
    options = parser.parse_args()
    if not (options.checkout / "compile_explorer").is_dir():
        parser.error(f"{options.checkout} holds no compile_explorer folder.")
    return 0 if all([waits(options.checkout.resolve()), false_verdicts(options.runs)]) else 1


if __name__ == "__main__":
    sys.exit(main())
