"""Runs `Plan.regional()` on many architectures, and writes docs/compatibility.md."""

import argparse
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

import compile_explorer as ce
from benchmarks.architectures import ARCHITECTURES
from benchmarks.outputs import is_close
from compile_explorer.torch_private.trees import leaves
from tests.models import CountingBackend

PAGE = Path(__file__).parents[1] / "docs" / "compatibility.md"
NEW_TOKENS = 4
TOLERANCE = 1e-4

INTRODUCTION = """\
# Compatibility

`make sweep` writes this page. It builds each architecture small, with random weights, and runs it under
`Plan.regional()` on the CPU: one forward pass with {backend} and the model's default cache, then, where the model can,
{tokens} tokens of greedy `generate` with aot_eager. No code in the package depends on a model's name, so the list
shows what was tried, not what is supported.

Graphs and their calls are counted by the sweep's own backend. A region is **silently eager** if it was called, ran no
graph, and its status does not say so and why. Outputs are **equal** if they differ from eager's by at most {tolerance}
of the largest value; for `generate` that covers the tokens and the logits of every step.

With torch {torch} and transformers {transformers}: **{count} models, {silent} silently eager regions, {wrong} wrong
outputs.**

| Model | Family | Regions | States | Graphs | Equal | Graphs in `generate` | Equal | Silently eager |
|---|---|--:|---|--:|---|--:|---|--:|
"""


@dataclass(frozen=True)
class Finding:
    states: Counter[str]
    graphs: int
    is_equal: bool
    silently_eager: list[str]
    reasons: set[str]
    """Why regions are in any state but compiled or reused."""


def examine(name: str, backend: str) -> list[Finding]:
    """The forward pass, and `generate` where there is one."""
    torch.manual_seed(0)
    architecture = ARCHITECTURES[name]
    model, inputs = architecture.model().eval(), architecture.inputs()
    findings = [_run(model, lambda: model(**inputs), backend)]
    if isinstance(model, transformers.GenerationMixin):
        generate = partial(
            model.generate,
            inputs["input_ids"],
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        findings.append(_run(model, generate, "aot_eager"))
    return findings


@torch.no_grad()
def _run(model: nn.Module, step: Callable[[], Any], backend_name: str) -> Finding:
    expected, backend = _tensors(step()), CountingBackend(backend_name)
    calls_before: dict[str, int] = {}
    ran_eager: set[str] = set()

    def before(path: str, *_: Any) -> None:
        calls_before[path] = backend.calls

    def after(path: str, *_: Any) -> None:
        if backend.calls == calls_before[path]:
            ran_eager.add(path)

    with ce.apply(model, ce.Plan.regional(backend=backend)) as applied:
        hooks = []
        for path in applied.status():
            hooks.append(model.get_submodule(path).register_forward_pre_hook(partial(before, path)))
            hooks.append(model.get_submodule(path).register_forward_hook(partial(after, path)))
        actual = _tensors(step())
        for hook in hooks:
            hook.remove()
    statuses = applied.status()
    return Finding(
        states=Counter(status.state for status in statuses.values()),
        graphs=len(backend.graphs),
        is_equal=len(actual) == len(expected) > 0
        and all(map(partial(is_close, tolerance=TOLERANCE), actual, expected)),
        silently_eager=[
            path for path in ran_eager if statuses[path].ran_compiled or not statuses[path].reason
        ],
        reasons={
            f"{status.state}: {_cause(status)}"
            for status in statuses.values()
            if status.state not in ("compiled", "reused")
        },
    )


def _cause(status: Any) -> str:
    if status.breaks:
        first = status.breaks[0]
        return f"`{first.source}` in {Path(first.file).name} ({first.cause.partition(':')[0]})"
    return status.reason or "the step never calls it"


def _tensors(output: Any) -> list[torch.Tensor]:
    return [value for value in leaves(output) if isinstance(value, torch.Tensor)]


def _row(name: str, findings: list[Finding]) -> str:
    states = findings[0].states
    cells = [
        name,
        ARCHITECTURES[name].family,
        states.total(),
        ", ".join(f"{n} {s}" for s, n in states.items()),
    ]
    for finding in findings:
        cells += [finding.graphs, "yes" if finding.is_equal else "**no**"]
    cells += ["", ""] * (2 - len(findings)) + [sum(len(finding.silently_eager) for finding in findings)]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only print these, and leave the page as it is")
    parser.add_argument("--backend", default="inductor")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    rows, notes, silent, wrong = [], [], 0, 0
    for name in options.names or ARCHITECTURES:
        findings = examine(name, options.backend)
        reasons = [f"- {name}, {reason}" for reason in sorted(set().union(*(f.reasons for f in findings)))]
        rows.append(_row(name, findings))
        notes += reasons
        print(rows[-1], *reasons, sep="\n", flush=True)
        silent += sum(len(finding.silently_eager) for finding in findings)
        wrong += sum(not finding.is_equal for finding in findings)
    if not options.names:
        versions = {"torch": torch.__version__, "transformers": transformers.__version__}
        method = {"backend": options.backend, "tokens": NEW_TOKENS, "tolerance": TOLERANCE}
        text = INTRODUCTION.format(count=len(rows), silent=silent, wrong=wrong, **versions, **method)
        closing = ["", "## Regions that did not run as one graph", "", *notes] if notes else []
        PAGE.write_text(text + "\n".join([*rows, *closing, ""]), encoding="utf-8")
    return 1 if silent or wrong else 0


if __name__ == "__main__":
    sys.exit(main())
