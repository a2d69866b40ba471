"""Runs the cases and contenders named, or all, and rewrites the figures in docs/performance.md."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.side_by_side import page
from benchmarks.side_by_side.cases import CASES, GPU_CASES
from benchmarks.side_by_side.contenders import CONTENDERS, LINKED, NESTED, ON_GPU, OURS, REST, TURNS
from benchmarks.side_by_side.targets import TARGET_CASE, targets

RESULTS = page.ROOT / "docs" / "performance.json"


def trial(case: str, contender: str, cache: str) -> dict[str, Any]:
    output = Path(cache, "figures.json")
    command = [sys.executable, "-m", "benchmarks.side_by_side.trial", case, contender, cache, str(output)]
    done = subprocess.run(command, cwd=page.ROOT, capture_output=True, text=True, check=False)
    if done.returncode:
        print(done.stderr, file=sys.stderr)
        errors = [line for line in done.stderr.splitlines() if line.startswith("torch.") or "Error" in line]
        return {"error": errors[-1][:160] if errors else f"exit status {done.returncode}"}
    return json.loads(output.read_text())


def run_case(case: str, contenders: list[str], jobs: int) -> dict[str, dict[str, Any]]:
    def run(contender: str) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as cache:
            figures = trial(case, contender, cache)
            if (case, contender) == (TARGET_CASE, OURS) and "error" not in figures:
                figures["warm_first_call_s"] = trial(case, contender, cache)["first_call_s"]
        print(case, page.row(contender, figures), flush=True)
        return figures

    # Generating without a cache is another job.
    names = [name for name in contenders if not (name == NESTED and case.endswith("generate"))]
    with tempfile.NamedTemporaryFile() as turns, ThreadPoolExecutor(jobs) as pool:
        os.environ[TURNS] = turns.name
        return dict(zip(names, pool.map(run, names), strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; the others keep their last figures")
    parser.add_argument(
        "--contenders", nargs="+", choices=CONTENDERS, help="only these; the others keep their last figures"
    )
    parser.add_argument(
        "--quick", action="store_true", help="only print; by default the 24-layer Llama alone"
    )
    parser.add_argument(
        "--gpu", action="store_true", help=f"the cases of docs/gpu.md: {', '.join(GPU_CASES)}"
    )
    parser.add_argument("--jobs", type=int, default=1, help="contenders that compile at once")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    usual = [TARGET_CASE] if options.quick else [case for case in CASES if case not in GPU_CASES]
    cases = options.cases or (GPU_CASES if options.gpu else usual)
    if not torch.cuda.is_available() and not GPU_CASES.keys().isdisjoint(cases):
        parser.error("those cases need a CUDA device")
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    measured = {}
    for case in cases:
        contenders = options.contenders or (ON_GPU if case in GPU_CASES else list(CONTENDERS))
        measured[case] = run_case(case, contenders, options.jobs)
        found = results.get(case, {}) | measured[case]
        results[case] = {name: found[name] for name in CONTENDERS if name in found}
        if not options.quick:
            RESULTS.write_text(json.dumps(results, indent=1) + "\n")
            (page.write_gpu if case in GPU_CASES else page.write)(results)
    print(*targets(measured), sep="\n")
    ours = [
        figures[name] for figures in measured.values() for name in (OURS, REST, LINKED) if name in figures
    ]
    return 0 if all(figures.get("is_equal") for figures in ours) else 1


sys.exit(main())
