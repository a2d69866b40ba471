"""Runs the pretrained models named, or all, and rewrites their figures in docs/performance.md."""

import argparse
import json
import sys
from importlib.metadata import version

import torch
import transformers

import compile_explorer as ce
from benchmarks.pretrained import page, turns
from benchmarks.pretrained.cases import CASES
from benchmarks.pretrained.contenders import CONTENDERS, USUAL
from benchmarks.side_by_side.page import ROOT, rewrite
from benchmarks.side_by_side.trial import machine
from compile_explorer.worker.stepping.toolchain import compile_a_block

RESULTS = ROOT / "docs" / "pretrained.json"
BATCHES = (1, 8)
BORDERS = {"resnet-50 1": ["regional", "linked", "full"]}
"""Where convolutional blocks could lose to memory formats."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; the others keep their last figures")
    parser.add_argument("--batches", nargs="+", type=int, choices=BATCHES, default=BATCHES)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, help="only these, and only print")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    compile_a_block(ce.Plan.full(), torch.device("cpu"))

    measured: page.Results = {}
    for batch in options.batches:
        for case in options.cases or CASES:
            key = f"{case} {batch}"
            names = options.contenders or USUAL + BORDERS.get(key, [])
            measured[key] = found = turns.run(CASES[case], batch, names, threads)
            print(
                key,
                {name: round(figures.get("speedup", 0), 2) for name, figures in found.items()},
                flush=True,
            )
            if not options.contenders:
                record(key, found)
    print(page.speeds(measured), page.targets_table(measured), sep="\n\n")
    return int(any(ratio < least for *_, ratio, least in page.targets(measured)))


def record(key: str, found: dict[str, turns.Figures]) -> None:
    found["eager"]["machine"] = f"{machine()}, onnxruntime {version('onnxruntime')}"
    known = (json.loads(RESULTS.read_text()) if RESULTS.exists() else {}) | {key: found}
    keys = (f"{case} {batch}" for batch in BATCHES for case in CASES)
    results = {key: known[key] for key in keys if key in known}
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    machines = " and on ".join(dict.fromkeys(each["eager"]["machine"] for each in results.values()))
    tables = f"{page.speeds(results)}\n\nMeasured on {machines}.\n\n{page.targets_table(results)}"
    rewrite("performance.md", pretrained=tables)


sys.exit(main())
