"""The first call of a new process, with a compiled file and without: python -m benchmarks.shipping

Every process has empty caches and a temporary folder of its own, so the toolchain's start is included.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

LEAST_RATIO = 3
_PROCESS = """
import json, sys, time, torch, transformers
import compile_explorer as ce

preset, layers, kind, role, file = sys.argv[1:]
torch.manual_seed(0)
sizes = {"vocab_size": 1024, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=int(layers), **sizes))
tokens = torch.arange(32).unsqueeze(0)

def step():
    if kind == "forward":
        with torch.no_grad():
            return model.eval()(tokens).logits
    model.zero_grad()
    model(tokens, labels=tokens).loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

expected = step()
began = time.perf_counter()
applied = ce.apply(model, getattr(ce.Plan, preset)(backend="inductor"), compiled=file if role == "load" else None)
actual = step()
seconds = time.perf_counter() - began
torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
statuses = applied.status().values()
assert all(status.ran_compiled for status in statuses)
assert all(status.graphs_from_file == (status.graphs if role == "load" else ()) for status in statuses), statuses
if role == "save":
    applied.save_compiled(file)
print(json.dumps(seconds))
"""


def first_call_s(*arguments: Any) -> float:
    """From before `ce.apply` to the end of the first step."""
    with tempfile.TemporaryDirectory() as folder:
        empty = dict.fromkeys(("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), folder)
        command = [sys.executable, "-c", _PROCESS, *map(str, arguments)]
        done = subprocess.run(command, env=os.environ | empty, stdout=subprocess.PIPE, check=True)
    return float(json.loads(done.stdout.splitlines()[-1]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24, help="of a Llama of width 128")
    parser.add_argument("--kind", choices=["forward", "train"], default="forward")
    options = parser.parse_args()
    print("| Plan | Compiling | From the file | Sooner by | File |\n|---|--:|--:|--:|--:|")
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        for preset in ("regional", "full"):
            file = Path(folder, preset)
            cold, shipped = (
                first_call_s(preset, options.layers, options.kind, role, file) for role in ("save", "load")
            )
            ratios.append(cold / shipped)
            size = f"{file.stat().st_size / 2**20:.1f} MiB"
            print(
                f"| `Plan.{preset}()` | {cold:.1f} s | {shipped:.1f} s | {ratios[-1]:.1f}× | {size} |",
                flush=True,
            )
    return 0 if min(ratios) >= LEAST_RATIO else 1


if __name__ == "__main__":
    sys.exit(main())
