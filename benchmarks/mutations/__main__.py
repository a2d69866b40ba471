"""Whether planted faults are caught, and Inductor is not accused: python -m benchmarks.mutations [ARCHITECTURE ...]

A fault's size is its effect, as a multiple of eager's own error against float64. Where that error is below the
difference that always passes, as in float32, it is a multiple of that difference; --rtol 0 takes that floor away.
"""

import argparse
import sys
from itertools import product
from typing import Any

import transformers

from benchmarks.mutations.faults import FAULTS
from benchmarks.mutations.subjects import ARCHITECTURES, DTYPES, workload
from benchmarks.mutations.trials import SIZES, InductorJob, MutantsJob
from compile_explorer.sessions.session import Session

TARGET = 0.98


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(ARCHITECTURES)}")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--only", choices=("mutants", "inductor"))
    parser.add_argument("--rtol", type=float)
    parser.add_argument("--seed", type=int, default=0, help="of the inputs")
    options = parser.parse_args()
    if unknown := set(options.names) - set(ARCHITECTURES):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    transformers.logging.set_verbosity_error()

    caught: dict[tuple[str, str, str, int], bool] = {}
    cleared: list[bool] = []
    for name, dtype, kind in product(options.names or ARCHITECTURES, options.dtypes, ("forward", "train")):
        line = f"{name}, {dtype}, {kind}:"
        with Session(
            workload(name, DTYPES[dtype], kind, options.seed), in_process=True, warm=False
        ) as session:
            if options.only != "inductor":
                found = _run(session, MutantsJob(options.rtol))
                caught |= {(name, dtype, *key): matches is False for key, matches in found.items()}
                missed = [
                    f"{fault} at {size}×" for (fault, size), matches in found.items() if matches is not False
                ]
                line += f" missed {', '.join(missed) or 'nothing'}."
            if options.only != "mutants":
                agreement = _run(session, InductorJob(options.rtol))
                cleared.append(bool(agreement.matches))
                line += " Inductor matches." if agreement.matches else f" INDUCTOR: {agreement.note}"
        print(line, flush=True)

    if caught:
        print(f"\n| Fault | {' | '.join(f'{size}×' for size in SIZES)} | No size |\n|---|--:|--:|--:|--:|")
        for fault in FAULTS:
            cells = ([hit for key, hit in caught.items() if key[2:] == (fault, size)] for size in (*SIZES, 0))
            print(f"| {fault} | {' | '.join(f'{sum(c)} of {len(c)}' if c else '' for c in cells)} |")
        print(f"\nCaught {sum(caught.values())} of {len(caught)}; the target is {TARGET:.0%}.")
    if cleared:
        print(f"Inductor matches in {sum(cleared)} of {len(cleared)}.")
    return 0 if sum(caught.values()) >= TARGET * len(caught) and all(cleared) else 1


def _run(session: Session, job: Any) -> Any:
    return session.start(job).wait()


if __name__ == "__main__":
    sys.exit(main())
