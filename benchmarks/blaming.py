"""Whether `ce.blame` names what was planted, and nothing else: python -m benchmarks.blaming [ARCHITECTURE ...]

Faults are planted in a Llama of 12 layers. Then healthy models train under Inductor, in float32 and bfloat16.
"""

import argparse
import sys
import time
from typing import Any

import torch
import transformers

import compile_explorer as ce
from benchmarks.sweep.architectures import ARCHITECTURES
from tests.diagnoses import faults
from tests.models import build, tokens

HEALTHY = ("llama", "mixtral", "bert", "vit", "resnet")
PLANTED = {
    "One layer, by 0.1%": ([5], "forward", faults.scaled(1.001), {}),
    "Two layers": ([2, 9], "forward", faults.scaled(1.01), {}),
    "The backward only": ([7], "train", faults.with_doubled_gradient, {}),
    "Decoding only": ([3], "generate", faults.scaled(1.01), {"when": faults.is_decoding}),
    "A NaN": ([0], "forward", faults.with_a_nan, {}),
}


def row(title: str, workload: ce.Workload, plan: ce.Plan, planted: dict[str, str]) -> bool:
    """`planted` has each wrong region's wrong submodule."""
    began = time.perf_counter()
    found = ce.blame(workload, plan, progress=False)
    named = {path: fault.submodule for path, fault in found.faults.items()}
    is_right = named == planted and not found.not_compared
    largest = max(error for path, error in found.errors.items() if path not in named)
    cells = [title, ", ".join(named.values()) or "nothing", "yes" if is_right else "NO", f"{largest:.1e}"]
    print(f"| {' | '.join(cells)} | {time.perf_counter() - began:.0f} s |", flush=True)
    return is_right


def planted_row(title: str) -> bool:
    model, (layers, kind, change, more) = build("llama"), PLANTED[title]
    planted = {f"model.layers.{n}": f"model.layers.{n}.mlp.down_proj" for n in layers}
    backend = faults.wrong_with(model, planted.values(), change, **more)
    return row(title, ce.Workload(model, tokens(), kind), ce.Plan.regional(backend=backend), planted)


def healthy_row(name: str, dtype: torch.dtype) -> bool:
    torch.manual_seed(0)
    architecture = ARCHITECTURES[name]
    inputs: dict[str, Any] = {
        key: value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value
        for key, value in architecture.inputs().items()
    }
    workload = ce.Workload(architecture.model().to(dtype), inputs, "train")
    title = f"Healthy {name}, {str(dtype).removeprefix('torch.')}"
    return row(title, workload, ce.Plan.regional(backend="inductor"), {})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these healthy architectures")
    names = parser.parse_args().names
    if unknown := set(names) - set(ARCHITECTURES):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    transformers.logging.set_verbosity_error()
    print("| Case | Named | Right | Largest error of a sound region | Time |\n|---|---|---|--:|--:|")
    right = [planted_row(title) for title in ([] if names else PLANTED)]
    right += [
        healthy_row(name, dtype) for name in names or HEALTHY for dtype in (torch.float32, torch.bfloat16)
    ]
    return 0 if all(right) else 1


if __name__ == "__main__":
    sys.exit(main())
