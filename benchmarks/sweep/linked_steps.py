"""Runs a forward pass and a training step eager and under `Plan.linked()`, and records what linked."""

import copy
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import compile_explorer as ce
from benchmarks.outputs import is_close
from benchmarks.sweep.findings import TOLERANCE, describe
from compile_explorer.torch_private.trees import leaves

Inputs = dict[str, Any]
Values = dict[str, Tensor]

BACKENDS = {"forward": "eager", "training": "aot_eager"}
"""Only with AOTAutograd does a piece get a backward of its own."""
RELEASED = Path(__file__).parents[2] / "tests" / "release" / "e963c1d" / "linked_models.json"


@dataclass(frozen=True)
class LinkedFinding:
    why_not_linked: str = ""
    traced_apart: tuple[str, ...] = ()
    """For each block that shares code with an earlier one but got no copy of its trace, the cause."""
    difference: str = ""
    """The first thing that is not as in eager."""
    left_out: str = ""
    """Why eager cannot run this step."""

    @property
    def is_linked(self) -> bool:
        return not (self.why_not_linked or self.left_out)


def examine(model: nn.Module, inputs: Inputs) -> dict[str, LinkedFinding]:
    return {name: observe(model, inputs, name) for name in BACKENDS}


def lost_links(table: str, name: str, findings: dict[str, LinkedFinding]) -> list[str]:
    """The steps that the released version linked, with eager's result, and this one does not."""
    released = json.loads(RELEASED.read_text(encoding="utf-8"))[table]
    return [
        step
        for step, finding in findings.items()
        if name in released[step] and (finding.why_not_linked or finding.difference)
    ]


def observe(model: nn.Module, inputs: Inputs, step_name: str) -> LinkedFinding:
    step: Callable[[nn.Module, Inputs], Values] = _forward if step_name == "forward" else _training
    try:
        expected = step(copy.deepcopy(model), inputs)
    except Exception as error:  # noqa: BLE001 - it is listed on the page
        return LinkedFinding(left_out=describe(error))
    model = copy.deepcopy(model)
    with ce.apply(model, ce.Plan.linked(backend=BACKENDS[step_name])) as applied:
        try:
            difference = _difference(step(model, inputs), expected)
        except Exception as error:  # noqa: BLE001 - it counts as a wrong result
            difference = f"it raises {describe(error)}"
    statuses = applied.status().values()
    notes = [note for status in statuses for note in status.notes]
    why = next((status.not_linked.partition(". ")[2] for status in statuses if status.not_linked), "")
    why = re.sub(r"\S*/(?=\w+\.py)", "", why)  # The folders are this machine's.
    if not why and not any(status.ran_compiled for status in statuses):
        why = "No block ran compiled."
    apart = tuple(note.partition(": ")[2] for note in notes if "a trace of its own" in note)
    return LinkedFinding(why, apart, difference)


@torch.no_grad()
def _forward(model: nn.Module, inputs: Inputs) -> Values:
    return _outputs(model.eval(), inputs)


def _training(model: nn.Module, inputs: Inputs) -> Values:
    """The loss takes the first output alone, as one on the logits does, so the others get no gradient."""
    outputs = _outputs(model.train(), inputs)
    first = next(output for output in outputs.values() if output.requires_grad)
    (first * torch.randn(first.shape, generator=torch.Generator().manual_seed(0))).sum().backward()
    gradients = {f"the gradient of {n}": p.grad for n, p in model.named_parameters() if p.grad is not None}
    return outputs | gradients | {f"the buffer {name}": buffer for name, buffer in model.named_buffers()}


def _outputs(model: nn.Module, inputs: Inputs) -> Values:
    transformers.set_seed(0)  # Speech models draw their masks with NumPy.
    tensors = (value for value in leaves(model(**inputs)) if isinstance(value, Tensor))
    return {f"output {position}": tensor for position, tensor in enumerate(tensors)}


def _difference(actual: Values, expected: Values) -> str:
    if unmatched := sorted(actual.keys() ^ expected.keys()):
        return f"only {'eager' if unmatched[0] in expected else 'the plan'} gives {unmatched[0]}"
    # A gradient that cancels out, such as that of a key's bias, is all rounding. So they share one scale.
    gradients = [name for name in expected if name.startswith("the gradient")]
    for name in [name for name in expected if name not in gradients]:
        if not (
            torch.equal(actual[name], expected[name]) or is_close(actual[name], expected[name], TOLERANCE)
        ):
            return f"{name} differs"
    largest = max(
        (float(expected[name].abs().max()) for name in gradients if expected[name].numel()), default=0
    )
    for name in gradients:
        if not torch.allclose(actual[name], expected[name], rtol=0, atol=TOLERANCE * largest):
            return f"{name} differs"
    return ""
