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


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.second(self.first(x).tanh()) + x


def test_a_hook_on_one_block_splits_no_later_one():
    model, norms = nn.Sequential(*(Residual() for _ in range(4))), []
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


def test_a_hook_on_the_first_block_splits_no_later_one():
    model = nn.Sequential(*(Residual() for _ in range(3)))
    model[0].first.register_forward_hook(lambda module, args, output: print(end=""))
    found = statuses(model, ce.Plan.regional(backend="eager"), [torch.randn(2, 4)], [torch.randn(2, 4)])
    assert [status.state for status in found.values()] == ["partial", "compiled", "reused"]


def test_a_plan_stays_on_when_a_library_takes_its_hook_off():
    hooks = pytest.importorskip("diffusers.hooks")
    model = nn.Sequential(Residual(), Residual())
    registry = hooks.HookRegistry.check_if_exists_or_initialize(model[0])
    registry.register_hook(hooks.ModelHook(), "cache")
    with ce.apply(model, ce.Plan().compile(["0", "1"], backend="eager")) as applied:
        model(torch.ones(4))
        registry.remove_hook("cache")
        restored = model[0].forward.__wrapped__
        model(torch.ones(4))
        assert [(s.calls, s.eager_calls, s.ran_compiled) for s in applied.status().values()] == [
            (2, 0, True)
        ] * 2
    assert model[0].forward == restored


def test_a_forward_that_replaces_the_plans_is_logged_at_once(caplog):
    model = nn.Sequential(Residual(), Residual())
    with ce.apply(model, ce.Plan.regional(backend="eager")) as applied:
        model(torch.ones(4))
        model[1].forward = torch.zeros_like
        assert "'1' is no longer under the plan" in caplog.text
        with applied.paused():
            pass
        assert not model(torch.ones(4)).any()
        assert applied.status()["1"].state == "pending"


def linked_gradients(model, loss_of):
    """Asserts that every call is linked, and that its gradients are eager's."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    with ce.apply(model, ce.Plan.linked(backend="aot_eager")) as applied:
        for _ in range(2):
            model.zero_grad()
            loss_of().backward()
        assert {(status.not_linked, status.ran_compiled) for status in applied.status().values()} == {
            ("", True)
        }
    linked = [weight.grad for weight in trained]
    model.zero_grad()
    loss_of().backward()
    assert all(gradient.any() for gradient in linked)
    return linked, [weight.grad for weight in trained]


@pytest.mark.slow
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_lora_with_checkpointing_links(is_reentrant):
    peft = pytest.importorskip("peft")
    model, ids = build("llama", num_hidden_layers=2), torch.arange(5)[None]
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    lora = peft.LoraConfig(
        r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(model, lora).train()
    torch.testing.assert_close(*linked_gradients(model, lambda: model(input_ids=ids, labels=ids).loss))


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_a_plan_links_after_accelerates_prepare(precision):
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    try:
        accelerator = accelerate.Accelerator(mixed_precision=precision, cpu=True)
        model = accelerator.prepare(nn.Sequential(Residual(), Residual(), Residual()))
        x = torch.linspace(-1, 1, 8).view(2, 4)
        torch.testing.assert_close(*linked_gradients(model, lambda: model(x).square().sum()))
        with ce.apply(model, ce.Plan.linked(backend="eager")) as applied:
            accelerator.unwrap_model(model, keep_fp32_wrapper=False)(x)
            assert not any(status.not_linked for status in applied.status().values())
        assert model.forward.__func__ is nn.Sequential.forward
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_a_trial_copies_an_exported_submodule():
    exported = torch.export.export(nn.BatchNorm1d(4), (torch.randn(2, 4),)).module()
    workload = ce.Workload(nn.Sequential(exported, nn.Linear(4, 4)), torch.randn(2, 4))
    before = exported.running_mean.clone()
    ce.check(workload, ce.Plan().compile("1", backend="eager"), in_process=True).require()
    assert torch.equal(exported.running_mean, before)
