"""A patch that wraps one of torch's functions runs once. Plain `torch.compile` runs some of these twice."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import get_overridable_functions
from torch.testing import assert_close

import compile_explorer as ce
from compile_explorer.torch_private.dynamo.patched_functions import _has_lost_its_name, _is_patched_method


class Block(nn.Linear):
    def forward(self, x):
        x = functional.layer_norm(super().forward(x), (8,))
        return torch.rsqrt(x * x + 1).tanh() + functional.l1_loss(x, x.sin())


def under_patch(monkeypatch, owner, name, plan):
    """The states, once outputs and gradients have matched eager's."""
    torch.compile(lambda x: x.sin(), backend="eager")(torch.ones(2))  # Dynamo now knows the originals.
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: 1.5 * original(*args, **kwargs), raising=False)
    model, x = nn.Sequential(Block(8, 8), Block(8, 8)), torch.randn(4, 8, requires_grad=True)

    def step():
        return (y := model(x)), torch.autograd.grad(y.square().sum(), list(model.parameters()))

    expected = step()
    with ce.apply(model, plan) as applied:
        assert_close(step(), expected, rtol=1e-4, atol=1e-4)
    return [status.state for status in applied.status().values()]


@pytest.mark.parametrize(
    "plan",
    [
        ce.Plan.regional(backend="eager"),
        ce.Plan.regional(backend="aot_eager"),
        ce.Plan.linked(backend="aot_eager"),
    ],
    ids=["eager", "aot_eager", "linked"],
)
@pytest.mark.parametrize(
    ("owner", "name"), [(functional, "layer_norm"), (functional, "l1_loss"), (torch, "rsqrt")]
)
def test_a_wrapped_function_compiles_and_runs_once(monkeypatch, owner, name, plan):
    assert under_patch(monkeypatch, owner, name, plan) == ["compiled", "reused"]


def test_a_wrapped_method_of_tensors_runs_eager(monkeypatch):
    states = under_patch(monkeypatch, torch.Tensor, "tanh", ce.Plan.regional(backend="aot_eager"))
    assert states == ["fell_back", "fell_back"]


def test_a_patch_from_a_package_whose_name_starts_with_torch_counts(monkeypatch):
    original = torch.rsqrt
    patch = eval(compile("lambda x: x", f"{torch.__path__[0]}vision/patches.py", "eval"))
    monkeypatch.setattr(torch, "rsqrt", patch)
    assert _has_lost_its_name(original)


def test_none_of_torchs_own_functions_is_taken_for_patched():
    functions = [function for held in get_overridable_functions().values() for function in held]
    assert [function for function in functions if _has_lost_its_name(function)] == []
    assert [name for name in dir(torch.Tensor) if _is_patched_method(name)] == []
