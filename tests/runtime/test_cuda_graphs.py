"""The modes that use CUDA graphs. Without a GPU the same steps run, but no graph is recorded."""

import pytest
import torch
from torch.testing import assert_close

import compile_explorer as ce
from tests.models import DEVICE, build, tokens
from tests.runtime.blocks import gradients, rows, stack, states

CLOSE = {"rtol": 1e-3, "atol": 1e-4}
# The first step warms up, the second records, and later ones replay.
STEPS = 4
OVERHEAD = ce.Plan.regional(mode="reduce-overhead")


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
@torch.no_grad()
def test_chained_blocks_keep_earlier_outputs(mode):
    model, batches = stack().to(DEVICE), [rows().to(DEVICE) * step for step in range(STEPS)]
    expected = [model(batch) for batch in batches]
    applied = ce.apply(model, ce.Plan.regional(mode=mode))
    assert_close([model(batch) for batch in batches], expected, **CLOSE)
    assert states(applied) == {"compiled": 1, "reused": 2}
    without_gpu = ("CUDA graphs need a CUDA device, so none is used on cpu.",)
    assert applied.status()["layers.2"].notes == (() if DEVICE == "cuda" else without_gpu)
    assert replayed_whole(applied) if DEVICE == "cuda" else applied.status()["layers.2"].cuda_graphs is None


def test_gradients_over_several_steps_equal_eagers():
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(STEPS):
            optimizer.zero_grad()
            model(rows().to(DEVICE)).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    model = stack().to(DEVICE)
    applied = ce.apply(model, ce.Plan.regional(mode="reduce-overhead"))
    assert_close(train(model), train(stack().to(DEVICE)), **CLOSE)
    assert states(applied) == {"compiled": 1, "reused": 2}


def on_a_card(test):
    return pytest.mark.gpu(pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA device")(test))


def replayed_whole(applied):
    found = [status.cuda_graphs for status in applied.status().values()]
    return [(each.replayed, each.why_not) for each in found] == [(True, "")] * len(found)


@on_a_card
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@torch.no_grad()
def test_decoding_replays_and_the_kv_cache_outlives_the_step_that_wrote_it(cache):
    model, prompt = build("llama", num_hidden_layers=3).cuda(), tokens().cuda()
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False, "disable_compile": True}
    options |= {"cache_implementation": cache}
    expected = model.generate(prompt, **options)
    applied = ce.apply(model, OVERHEAD)
    assert_close([model.generate(prompt, **options) for _ in range(STEPS)], [expected] * STEPS)
    assert states(applied) == {"compiled": 1, "reused": 2}
    assert replayed_whole(applied)


@on_a_card
@torch.no_grad()
def test_a_model_that_moves_to_the_card_after_apply_keeps_its_outputs():
    model, reference = stack(), stack().cuda()
    applied = ce.apply(model, OVERHEAD)
    model.cuda()
    batches = [rows().detach().cuda() * step for step in range(STEPS)]
    assert_close(list(map(model, batches)), list(map(reference, batches)), **CLOSE)
    assert replayed_whole(applied)


@on_a_card
def test_two_models_in_one_step_accumulate_eagers_gradients():
    def accumulate(first, second):
        for _ in range(2 * STEPS):
            second(first(rows().cuda())).square().mean().backward()
        return gradients(first), gradients(second)

    models = [stack().cuda(), stack().cuda()]
    applied = [ce.apply(model, OVERHEAD) for model in models]
    assert_close(accumulate(*models), accumulate(stack().cuda(), stack().cuda()), **CLOSE)
    assert all(map(replayed_whole, applied))
    assert applied[0].status()["layers.2"].cuda_graphs.backward_replays > 0


@on_a_card
@torch.no_grad()
def test_the_search_for_a_recording_is_linear_in_depth(monkeypatch):
    from torch._inductor.cudagraph_trees import CUDAGraphNode

    model, x, checks, check = (
        stack(depth=32).cuda(),
        rows().detach().cuda(),
        [],
        CUDAGraphNode.check_invariants,
    )
    applied = ce.apply(model, OVERHEAD)
    for _ in range(STEPS):
        model(x)
    monkeypatch.setattr(CUDAGraphNode, "check_invariants", lambda *args: checks.append(1) or check(*args))
    model(x)
    assert replayed_whole(applied)
    assert len(checks) <= 2 * 32


@on_a_card
@torch.no_grad()
def test_a_graph_that_inductor_will_not_record_says_why():
    compiled = ce.compile_function(lambda x: x.add_(1).sin(), mode="reduce-overhead")
    for _ in range(STEPS):
        compiled(torch.ones(4, device="cuda"))
    found = compiled.status().cuda_graphs
    assert (found.replayed, found.recorded) == (False, 0)
    assert "mutated inputs" in found.why_not


@on_a_card
@torch.no_grad()
def test_a_graph_that_is_recorded_in_part_says_so():
    compiled = ce.compile_function(lambda x: (x.sin().cpu() + 1).cuda().cos(), mode="reduce-overhead")
    for _ in range(STEPS):
        compiled(torch.ones(4, device="cuda"))
    assert "only part of it" in compiled.status().cuda_graphs.why_not
