"""The trials of the GPU check. Each runs in a process of its own, and writes what it found to a file."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

import compile_explorer as ce
from benchmarks import gpu_clocks
from compile_explorer.results.result_file import result_to_data

_OVERHEAD = {"backend": "inductor", "mode": "reduce-overhead"}
TRIALS = {
    "eager": ("forward", ce.Plan()),
    "regional": ("forward", ce.Plan.regional(backend="inductor")),
    "whole": ("forward", ce.Plan.full(backend="inductor")),
    "cuda-graphs": ("forward", ce.Plan.regional(**_OVERHEAD)),
    "whole-cuda-graphs": ("forward", ce.Plan.full(**_OVERHEAD)),
    "linked-cuda-graphs": ("forward", ce.Plan.linked(**_OVERHEAD)),
    "linked-decoding": ("generate", ce.Plan.linked(**_OVERHEAD)),
    "decoding": ("generate", ce.Plan.regional(**_OVERHEAD)),
    "training": ("train", ce.Plan.regional(**_OVERHEAD)),
    "thunder": ("forward", ce.Plan.regional(backend="thunder")),
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_SIZE_NAMES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# Those of Llama 3.2 1B, on a GPU.
_SIZES = {"cuda": (128256, 2048, 8192, 16, 32), "cpu": (256, 128, 256, 3, 8)}
_EXTRA_INPUTS = {"generate": {"cache_implementation": "static"}, "train": {"use_cache": False}}


def problem(result: ce.Result, needs_replays: bool) -> str:
    """Why a trial does not pass; empty if it does."""
    if not result.matches_eager:
        return "outputs differ from eager's, or were not compared"
    for path, status in result.regions.items():
        graphs = status.cuda_graphs
        if not status.ran_compiled:
            return f"{path or 'the model'}: {status.state}. {status.reason}"
        if status.not_linked:
            return f"{path}: {status.not_linked}"
        if needs_replays and not (graphs and graphs.replayed and not graphs.why_not):
            return f"{path or 'the model'}: {graphs or 'no CUDA graph was tried'}"
    return ""


def measure(part: str) -> dict[str, Any]:
    kind, plan = TRIALS[part]
    sizes = dict(zip(_SIZE_NAMES, _SIZES[DEVICE], strict=True))
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=8, tie_word_embeddings=True)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        inputs = {"input_ids": torch.randint(config.vocab_size, (1, 128)), **_EXTRA_INPUTS.get(kind, {})}
    result = ce.measure(ce.Workload(model, inputs, kind=kind), plan, sampling_s=5, warm_compile=False)
    print(result)
    needs_replays = DEVICE == "cuda" and any(rule.settings and rule.settings.mode for rule in plan.rules)
    why = problem(result, needs_replays)
    figures = f"compile {result.compile_s:.1f} s, step {result.step_ms:.2f} ms, {result.speedup:.2f}x eager"
    if graphs := [status.cuda_graphs for status in result.regions.values() if status.cuda_graphs]:
        figures += f", {sum(each.recorded for each in graphs)} CUDA graphs"
    return {"passed": not why, "summary": f"{figures}. {why}".strip(". "), "result": result_to_data(result)}


def machine() -> dict[str, str]:
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU only, so no GPU code ran"
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    return {"machine": f"{device}; {versions}, Python {sys.version.split()[0]}"}


if __name__ == "__main__":
    name, output = sys.argv[1:]
    other = {"machine": machine, "monitor": gpu_clocks.monitor, "live": gpu_clocks.live}.get(name)
    Path(output).write_text(json.dumps(other() if other else measure(name)), encoding="utf-8")
