"""The GPU tests and short trials, in three stages of at most nine minutes. It ends with a table for a bug report.

It needs no network, browser or ipywidgets. Without a GPU the same parts run on the CPU, at a small size.
"""

# Only the standard library, since the rest may have to come from the kit.
import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from benchmarks import gpu_kit

ROOT = Path(__file__).parents[1]
STAGE_LIMIT_S = 520
"""It leaves time to start, and to print the table."""
STAGES = {
    "1": [
        "cuda-graph-tests",
        "regional",
        "cuda-graphs",
        "linked-cuda-graphs",
        "monitor",
        "live",
        "tool-tests",
    ],
    "2": ["decoding", "linked-decoding", "training", "trial-tests"],
    "3": ["runtime-tests", "rehearsal-tests", "whole", "whole-cuda-graphs", "thunder", "eager"],
}
TESTS = {
    "cuda-graph-tests": [
        "tests/runtime/test_cuda_graphs.py",
        "tests/runtime/test_recorded_steps.py",
        "tests/monitoring/test_card_clock.py",
    ],
    "tool-tests": [
        "tests/diagnoses/test_check.py::test_a_linked_plan_that_its_backend_cannot_link_is_a_problem",
        "tests/trials/test_nsys.py::test_a_linked_plan_is_replayed_linked",
        "tests/diagnoses/test_blame.py::test_a_kernel_whose_rounding_varies_is_compared_in_training_mode",
        "tests/diagnoses/test_blame.py::test_a_cards_own_atomics_are_compared_and_not_blamed",
        "tests/diagnoses/test_blame.py::test_gradients_are_drawn_on_the_models_device_and_a_fault_in_them_is_found",
        "tests/worker/test_device.py::test_a_late_write_in_the_worker_misses_the_users_weights",
        "tests/worker/test_device.py::test_weights_that_do_not_fit_twice_on_the_card_are_refused_and_the_remedy_works",
        "tests/shipping/test_compiled_files.py::test_a_second_card_runs_from_the_file_if_it_is_the_only_one_shown",
        "tests/shipping/test_compiled_files.py::test_a_second_card_beside_the_first_takes_the_files_kernels",
    ],
    "rehearsal-tests": ["tests/rehearsal/test_on_a_card.py"],
    "runtime-tests": ["tests/runtime/test_nvtx.py", "tests/runtime/test_thunder.py"],
    "trial-tests": [
        "tests/worker/test_device.py",
        "tests/trials/test_profile.py",
        "tests/trials/test_nsys.py",
        "tests/shipping/test_compiled_files.py::test_a_new_process_trains_on_a_card_from_the_file",
    ],
}
PARTS = [part for parts in STAGES.values() for part in parts]
_LONGEST_CELL = 150

Found = dict[str, Any]


def run_part(part: str, environment: dict[str, str], limit_s: float) -> Found:
    """In a process of its own, so that a dead CUDA context or a hang costs one part."""
    if limit_s <= 0:
        return {"passed": False, "summary": f'not run, for lack of time: make gpu-check ARGS="{part}"'}
    with tempfile.TemporaryDirectory() as folder:
        output, errors, start = Path(folder, "output"), Path(folder, "errors"), time.monotonic()
        arguments = ["benchmarks.gpu_trials", part, str(output)]
        if part in TESTS:
            arguments = ["pytest", "-q", "--tb=short", f"--junitxml={output}", *TESTS[part]]
        try:
            with errors.open("wb") as stream:
                command = [sys.executable, "-m", *arguments]
                status = subprocess.call(command, cwd=ROOT, env=environment, stderr=stream, timeout=limit_s)
        except subprocess.TimeoutExpired:
            return {"passed": False, "summary": f"stopped after {limit_s:.0f} s"}
        finally:
            printed = errors.read_text(encoding="utf-8", errors="replace")
            print(printed, end="", file=sys.stderr)
        found = {"passed": status == 0, "seconds": round(time.monotonic() - start)}
        if not output.exists():
            return found | {"summary": f"exit code {status}: {_last_error(printed)}"}
        return found | (_test_report(output) if part in TESTS else json.loads(output.read_bytes()))


def table(report: dict[str, Found]) -> str:
    report = {part: found for part, found in report.items() if "summary" in found}
    machines = dict.fromkeys(found["machine"] for found in report.values())
    lines = [*machines, "", "| Part | Passed | Seconds | Found |", "|---|---|--:|---|"]
    for part in filter(report.__contains__, PARTS):
        found = report[part]
        summary = " ".join(found["summary"].replace("|", "/").split())[:_LONGEST_CELL]
        lines.append(
            f"| {part} | {'yes' if found['passed'] else 'NO'} | {found.get('seconds', '')} | {summary} |"
        )
    return "\n".join(lines)


def _last_error(printed: str) -> str:
    lines = printed.strip().splitlines() or [""]
    return next((line for line in lines if "Fatal Python error" in line), lines[-1])


def _test_report(path: Path) -> Found:
    cases = ElementTree.parse(path).iter("testcase")
    ends = {case.get("name"): [(end.tag, end.get("message")) for end in case] for case in cases}
    counts = Counter(end[0][0] if end else "passed" for end in ends.values())
    failed = [name for name, end in ends.items() if end and end[0][0] != "skipped"]
    summary = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    return {"summary": f"{summary}: {failed[0]}" if failed else summary, "tests": ends}


def _earlier(path: Path) -> dict[str, Found]:
    """What other stages have found."""
    try:
        report = json.loads(path.read_bytes()) if path.exists() else {}
        table(report)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise SystemExit(
            f"{path} is no report of this check ({error!r}). Remove it, or give --output."
        ) from None
    return report


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"stages (1, 2, 3) or parts ({', '.join(PARTS)}); by default all"
    )
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu-check.json")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - {*STAGES, *PARTS}:
        parser.error(f"no such stage or part: {', '.join(sorted(unknown))}")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    report, passed, start = _earlier(options.output), True, time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        if unpacked := gpu_kit.unpack(Path(folder)):
            print(f"From the kit: {', '.join(unpacked)}", flush=True)
        paths = filter(None, [str(gpu_kit.site_in(Path(folder))), str(ROOT), os.environ.get("PYTHONPATH")])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        if "machine" not in (found := run_part("machine", environment, STAGE_LIMIT_S)):
            remedy = (
                "Where a package is missing, run make gpu-kit for this Python, and copy build/gpu-kit here."
            )
            raise SystemExit(f"The check cannot start ({found['summary']}). {remedy}")
        for name in options.names or STAGES:
            for part in STAGES.get(name, [name]):
                left_s = start + STAGE_LIMIT_S - time.monotonic()
                report[part] = {"machine": found["machine"]} | run_part(part, environment, left_s)
                passed &= report[part]["passed"]
                partial = options.output.with_suffix(".partial")
                partial.write_text(json.dumps(report, indent=1), encoding="utf-8")
                partial.replace(options.output)
            start = time.monotonic()
    print(f"\n{table(report)}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
