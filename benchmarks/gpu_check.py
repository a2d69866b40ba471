"""The GPU tests and a short benchmark, in parts of under ten minutes. It writes one JSON file.

It needs no network, no browser and no ipywidgets. Without a GPU the same parts run on the CPU, at a small size.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import psutil
import torch
import transformers

import compile_explorer as ce
from compile_explorer.files import write_atomically
from compile_explorer.results.result_file import result_to_data

ROOT = Path(__file__).parents[1]
PART_LIMIT_S = 560
TESTS = {
    "runtime-tests": [f"tests/runtime/test_{name}.py" for name in ("cuda_graphs", "nvtx", "thunder")],
    "trial-tests": [
        "tests/worker/test_device.py",
        "tests/trials/test_profile.py",
        "tests/trials/test_nsys.py",
    ],
}
PLANS = {
    "eager": ce.Plan(),
    "regional": ce.Plan.regional(backend="inductor"),
    "cuda-graphs": ce.Plan.regional(backend="inductor", mode="reduce-overhead"),
    "whole": ce.Plan.full(backend="inductor"),
    "thunder": ce.Plan.regional(backend="thunder"),
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_SIZE_NAMES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# Those of Llama 3.2 1B, on a GPU.
_SIZES = {"cuda": (128256, 2048, 8192, 16, 32), "cpu": (256, 128, 256, 3, 8)}


def measure(part: str) -> dict[str, Any]:
    sizes = dict(zip(_SIZE_NAMES, _SIZES[DEVICE], strict=True))
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=8, tie_word_embeddings=True)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        inputs = {"input_ids": torch.randint(config.vocab_size, (1, 128))}
    result = ce.measure(ce.Workload(model, inputs), PLANS[part], sampling_s=5, warm_compile=False)
    print(result)
    is_right = result.matches_eager and all(status.ran_compiled for status in result.regions.values())
    return {"passed": bool(is_right), "result": result_to_data(result)}


def run_part(part: str) -> dict[str, Any]:
    """In a process of its own, so that a dead CUDA context or a hang costs one part."""
    with tempfile.TemporaryDirectory() as folder:
        output, start = Path(folder, "output"), time.monotonic()
        if part in TESTS:
            arguments = ["pytest", "-q", f"--junitxml={output}", *TESTS[part]]
        else:
            arguments = ["benchmarks.gpu_check", "--in-this-process", "--output", str(output), part]
        process = psutil.Popen([sys.executable, "-m", *arguments], cwd=ROOT)
        try:
            status = process.wait(PART_LIMIT_S)
        except psutil.TimeoutExpired:
            for each in [*process.children(recursive=True), process]:
                each.kill()
            return {"passed": False, "error": f"not done after {PART_LIMIT_S} s"}
        found = {"passed": status == 0, "exit_status": status, "seconds": round(time.monotonic() - start)}
        if not output.exists():
            return found
        return found | (_test_report(output) if part in TESTS else json.loads(output.read_text()))


def _test_report(path: Path) -> dict[str, Any]:
    cases = ElementTree.parse(path).iter("testcase")
    ends = {case.get("name"): [f"{end.tag}: {end.get('message')}" for end in case] for case in cases}
    return {"tests": {name: "; ".join(end) or "passed" for name, end in ends.items()}}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(TESTS | PLANS)}; by default all")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu-check.json")
    parser.add_argument("--in-this-process", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    parts = options.parts or [*TESTS, *PLANS]
    if unknown := set(parts) - {*TESTS, *PLANS}:
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if options.in_this_process:
        options.output.write_text(json.dumps(measure(*parts)))
        return 0
    options.output.parent.mkdir(parents=True, exist_ok=True)
    report = json.loads(options.output.read_text()) if options.output.exists() else {}
    machine = {
        "device": torch.cuda.get_device_name() if DEVICE == "cuda" else "cpu",
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    for part in parts:
        report[part] = machine | run_part(part)
        write_atomically(options.output, json.dumps(report, indent=1))
        print(
            f"{part} on {machine['device']}: {'passed' if report[part]['passed'] else 'FAILED'}", flush=True
        )
    return 0 if all(report[part]["passed"] for part in parts) else 1


if __name__ == "__main__":
    sys.exit(main())
