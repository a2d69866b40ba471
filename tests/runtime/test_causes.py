"""A status names the cause that really applies to its region, in words that a user can act on."""

import pytest
import torch
import torch._inductor.config
from torch import nn

import compile_explorer as ce
from tests.models import build


def statuses(model, plan, *calls):
    with ce.apply(model, plan) as applied, torch.no_grad():
        for inputs in calls:
            model(*inputs)
    return applied.status()


class Peaking(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        if x.abs().max() > -1:
            x = x.tanh()
        self.peak = x.max().item()
        return x.relu()


def test_each_block_lists_every_break_that_it_meets_and_no_name_of_dynamos():
    torch.manual_seed(0)
    model = nn.Sequential(*(Peaking(4, 4) for _ in range(3)))
    found = statuses(model, ce.Plan.regional(backend="eager"), [torch.randn(2, 4)], [torch.randn(2, 4)])
    for status in found.values():
        assert sorted(each.source[:4] for each in status.breaks) == ["if x", "self"]
    causes = [recompile.cause for status in found.values() for recompile in status.recompiles]
    assert not any("stack" in cause for cause in causes)


def test_a_hook_on_one_block_splits_no_later_one():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return self.second(self.first(x).relu()) + x

    model, norms = nn.Sequential(*(Block() for _ in range(4))), []
    model[1].first.register_forward_hook(lambda module, args, output: norms.append(output.norm().item()))
    found = statuses(model, ce.Plan.regional(backend="eager"), [torch.randn(2, 4)], [torch.randn(2, 4)])
    assert [status.state for status in found.values()] == ["compiled", "partial", "reused", "reused"]
    assert len(norms) == 2


def test_a_recompile_names_the_mask_where_the_sizes_have_just_run():
    model = build("bert", num_hidden_layers=2).eval()
    plan = ce.Plan.regional(backend="eager", dynamic={"hidden_states": [0, 1], "attention_mask": [0, 2, 3]})
    one, three = torch.ones(1, 9, dtype=torch.long), torch.ones(3, 9, dtype=torch.long)
    first, *_ = statuses(model, plan, [one, one], [three, three.tril(7)], [three, three]).values()
    assert "mask" in first.recompiles[-1].cause


@pytest.mark.slow
def test_a_failed_cpp_build_gives_the_compilers_message():
    with torch._inductor.config.patch({"cpp.inject_relu_bug_TESTING_ONLY": "compile_error"}):
        model = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
        [status] = statuses(model, ce.Plan.full(backend="inductor"), [torch.randn(4, 8)]).values()
    assert (status.state, "declared" in status.reason) == ("fell_back", True)
