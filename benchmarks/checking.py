"""How far `ce.check` can be trusted, and what it costs: python -m benchmarks.checking [ARCHITECTURE ...]

For each of the sweep's architectures, its states on real and on fake tensors stand beside those of a real run.
Then a new process checks a Llama of 70 billion parameters from its config.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import Any

import psutil
import torch
import transformers

import compile_explorer as ce
from benchmarks.sweep.architectures import ARCHITECTURES

MOST_S, MOST_BYTES = 30, 2 * 2**30
LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128_256,
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
_PROGRAM = """
import sys, compile_explorer as ce
report = ce.check(ce.Workload(sys.argv[1], sequence_length=512), ce.Plan.regional())
assert report.ok and report.on_fake_tensors and (len(report.regions), report.graphs) == (80, 1), report
"""


def really_run(model: torch.nn.Module, inputs: dict[str, Any], plan: ce.Plan) -> tuple[dict[str, str], int]:
    """The states and the number of graphs, with no code of `ce.check` involved."""
    torch.compiler.reset()
    with ce.apply(model, plan) as applied, torch.no_grad():
        for _ in range(10):
            model(**inputs)
    statuses = applied.status()
    graphs = {number for status in statuses.values() for number in status.graphs}
    return {path: status.state for path, status in statuses.items()}, len(graphs)


def agreement(name: str, backend: str) -> list[str]:
    """On real tensors, and on fake ones."""
    torch.manual_seed(0)
    architecture, plan = ARCHITECTURES[name], ce.Plan.regional(backend=backend)
    model, inputs = architecture.model().eval(), architecture.inputs()
    with torch.device("meta"):
        skeleton = architecture.model().eval()
    reports = []
    for each in (model, skeleton):
        torch.compiler.reset()
        reports.append(ce.check(ce.Workload(each, inputs), plan, in_process=True, progress=False))
    states, graphs = really_run(model, inputs, plan)

    def outcome(report: Any) -> str:
        if line := report.needs_values:
            return f"stops at `{line.source}`"
        if {path: status.state for path, status in report.regions.items()} != states:
            return "DIFFERENT"
        return "equal" if report.graphs == graphs else f"equal states, {report.graphs} graphs for {graphs}"

    return list(map(outcome, reports))


def cost_of_70b() -> tuple[float, int]:
    """Seconds from starting Python to its exit, and the most memory that it and its worker held together."""
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaConfig(**LLAMA_70B).save_pretrained(folder)
        began, peak = time.perf_counter(), 0
        process = psutil.Popen([sys.executable, "-c", _PROGRAM, folder])
        while process.poll() is None:
            with suppress(psutil.Error):  # One of them has just ended.
                peak = max(
                    peak, sum(p.memory_info().rss for p in (process, *process.children(recursive=True)))
                )
            time.sleep(0.1)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, "ce.check")
        return time.perf_counter() - began, peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these architectures; 70b is the large Llama")
    parser.add_argument("--backend", default="inductor", help="of the real run")
    options = parser.parse_args()
    names = options.names or [*ARCHITECTURES, "70b"]
    if unknown := set(names) - {*ARCHITECTURES, "70b"}:
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    transformers.logging.set_verbosity_error()
    is_met = True
    print("| Architecture | On real tensors | On fake tensors |\n|---|---|---|")
    for name in filter(ARCHITECTURES.__contains__, names):
        outcomes = agreement(name, options.backend)
        is_met &= "DIFFERENT" not in outcomes
        print(f"| {name} | {' | '.join(outcomes)} |", flush=True)
    if "70b" in names:
        seconds, size = cost_of_70b()
        is_met &= seconds < MOST_S and size < MOST_BYTES
        print(
            f"\nLlama 70B: {seconds:.1f} s (target {MOST_S}), {size / 2**30:.2f} GiB (target {MOST_BYTES / 2**30:g})"
        )
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
