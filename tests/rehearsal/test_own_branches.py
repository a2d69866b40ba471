"""The runtime's own CUDA branches, on the code that the real Inductor generates for a card."""

import re
from contextlib import contextmanager

import pytest
import torch

import compile_explorer as ce
from tests.rehearsal import blocks
from tests.rehearsal.blocks import EACH, FAULTS, RECORDED, Plain, stack

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cuda_build")]


@contextmanager
def applied_on_a_card(model, plan):
    """Gives the applied plan, and an input."""
    from compile_explorer.torch_private.rehearsing.absent_card import some_card
    from compile_explorer.torch_private.rehearsing.fakes_with_values import FakesWithValues
    from compile_explorer.torch_private.rehearsing.unlaunched import Decisions
    from compile_explorer.worker.diagnosing.fake_steps import _swap_in_fakes

    card, fakes = torch.device("cuda", 0), FakesWithValues(has_weights=True)
    torch.compiler.reset()
    with some_card(0), Decisions().following():
        _swap_in_fakes(model, fakes, card, card)
        x = fakes.like(torch.ones(2, 8), card)
        with fakes.mode, ce.apply(model, plan) as applied:
            yield applied, x


def test_tritons_kernels_are_listed_with_their_lines_forward_and_backward():
    model = stack(Plain, Plain)
    with applied_on_a_card(model, ce.Plan.regional(**RECORDED)) as (applied, x):
        model(x).sum().backward()
        kernels = list(applied.kernels("1"))
    generated = [kernel for kernel in kernels if kernel.generated]
    assert {(kernel.language, kernel.direction) for kernel in generated} == {
        ("Triton", "forward"),
        ("Triton", "backward"),
    }
    assert all("@triton.jit" in kernel.code and kernel.operations for kernel in generated)
    assert {kernel.name for kernel in kernels if not kernel.generated} <= {"mm", "addmm"}
    assert {line.file for kernel in kernels for line in kernel.lines} == {blocks.__file__}
    assert all(kernel.lines for kernel in kernels)


@torch.no_grad()
def test_the_status_never_claims_a_whole_replay_for_a_fault():
    model = stack(Plain, *FAULTS)
    with applied_on_a_card(model, EACH) as (applied, x):
        model(x)
        reasons = [status.cuda_graphs.why_not for status in applied.status().values()]
    expected = ["^$", "only part", "only part", "mutated inputs", "only part", "torch.cond|only part"]
    assert [bool(re.search(*pair)) for pair in zip(expected, reasons, strict=True)] == [True] * 6, reasons
