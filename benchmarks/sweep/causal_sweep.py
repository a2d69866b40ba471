"""Examines one model of the causal registry, cheaply enough to do so for all of them."""

import gc
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import torch

from benchmarks.sweep import causal_models, linked_steps
from benchmarks.sweep.findings import EagerError, Finding, describe, generation, observe
from benchmarks.sweep.linked_steps import LinkedFinding
from tests.models import CountingBackend

BACKEND = "eager"
# The prompt, a step that reads its cache, and a step that reads what that one wrote.
NEW_TOKENS = 3


@dataclass
class Outcome:
    forward: Finding | None = None
    generate: Finding | None = None
    left_out: str = ""
    """Why a step has no finding, where that is no fault of the package."""
    error: str = ""
    """What a step raised under the plan although eager did not."""
    linked: dict[str, LinkedFinding] = field(default_factory=dict)
    """By step."""

    @property
    def findings(self) -> list[Finding]:
        return [finding for finding in (self.forward, self.generate) if finding]

    @property
    def wrong(self) -> int:
        """The steps whose result under a plan is not eager's."""
        unequal = sum(not finding.is_equal for finding in self.findings)
        return unequal + bool(self.error) + sum(bool(each.difference) for each in self.linked.values())

    @property
    def silently_eager(self) -> int:
        return sum(len(finding.silently_eager) for finding in self.findings)

    @property
    def shares_graphs(self) -> bool:
        return bool(self.findings) and all(finding.shared_graphs for finding in self.findings)


def examine(name: str) -> Outcome:
    # Some models look for kernels on the hub as they are imported or built.
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        outcome = _examine(name)
    # Dynamo's caches would grow with every model.
    torch.compiler.reset()
    gc.collect()
    return outcome


def _examine(name: str) -> Outcome:
    torch.manual_seed(0)
    try:
        model = causal_models.build(name)
    except Exception as error:  # noqa: BLE001 - it is listed on the page
        return Outcome(left_out=f"cannot be built small ({describe(error)})")
    prompt = torch.randint(3, causal_models.VOCABULARY - 1, (1, 8))
    # With one backend, `generate` finds the prompt's graphs already built.
    outcome, backend = Outcome(), CountingBackend(BACKEND)
    title = "forward pass"
    try:
        outcome.forward = observe(model, partial(model, input_ids=prompt), backend)
        title = "`generate`"
        outcome.generate = observe(model, generation(model, prompt, NEW_TOKENS), backend)
    except EagerError as error:
        outcome.left_out = f"its {title} fails in eager ({error})"
    except Exception as error:  # noqa: BLE001 - it counts as a wrong output
        outcome.error = f"its {title} fails only under the plan ({describe(error)})"
    if outcome.forward:
        outcome.linked = linked_steps.examine(model, {"input_ids": prompt})
    return outcome
