"""Runs every contender on the cases named, or on all, and rewrites the figures in docs/performance.md."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.side_by_side import page
from benchmarks.side_by_side.cases import CASES
from benchmarks.side_by_side.contenders import CONTENDERS, NESTED, OURS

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


def run_case(case: str) -> dict[str, dict[str, Any]]:
    results = {}
    for contender in CONTENDERS:
        if contender == NESTED and case.endswith("generate"):
            continue  # Generating without a cache is another job.
        with tempfile.TemporaryDirectory() as cache:
            results[contender] = figures = trial(case, contender, cache)
            if (case, contender) == (page.TARGET_CASE, OURS) and "error" not in figures:
                figures["warm_first_call_s"] = trial(case, contender, cache)["first_call_s"]
        print(case, page.row(contender, figures), flush=True)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; the others keep their last figures")
    parser.add_argument("--quick", action="store_true", help="the 24-layer Llama alone, and only print")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    results = json.loads(RESULTS.read_text()) if options.cases and RESULTS.exists() else {}
    for case in [page.TARGET_CASE] if options.quick else options.cases or CASES:
        results[case] = run_case(case)
        if not options.quick:
            RESULTS.write_text(json.dumps(results, indent=1) + "\n")
            page.write(results)
    print(page.targets(results))
    return 0 if all(figures[OURS].get("is_equal") for figures in results.values()) else 1


sys.exit(main())
