"""The modes that use CUDA graphs. Without a GPU the same steps run, but no graph is recorded."""

import pytest
import torch
from torch.testing import assert_close

import compile_explorer as ce
from compile_explorer.runtime.cuda_graphs import SKIPPED_NOTE, CudaGraphed
from tests.models import DEVICE, build, tokens
from tests.runtime.blocks import rows, stack, states

CLOSE = {"rtol": 1e-3, "atol": 1e-4}
# The first step warms up, the second records, and later ones replay.
STEPS = 4


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
@torch.no_grad()
def test_chained_blocks_get_one_mark_for_each_step_and_keep_earlier_outputs(mode, monkeypatch):
    marks, mark = [], torch.compiler.cudagraph_mark_step_begin
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", lambda: marks.append(mark()))
    model, batches = stack().to(DEVICE), [rows().to(DEVICE) * step for step in range(STEPS)]
    expected = [model(batch) for batch in batches]
    applied = ce.apply(model, ce.Plan.regional(mode=mode))
    assert_close([model(batch) for batch in batches], expected, **CLOSE)
    assert len(marks) == STEPS
    assert states(applied) == {"compiled": 1, "reused": 2}
    without_gpu = ("CUDA graphs need a CUDA device, so none is used on cpu.",)
    assert applied.status()["layers.2"].notes == (() if DEVICE == "cuda" else without_gpu)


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


def test_outputs_are_copied_out_of_memory_that_the_next_call_overwrites():
    pool, given = torch.zeros(2), torch.ones(2)
    graph = CudaGraphed(lambda x: (pool.add_(x), x[:1], 3), skips_before_compiling=0)
    first, view, number = graph(given)
    graph(given)
    assert (first.tolist(), view.data_ptr(), number) == ([1, 1], given.data_ptr(), 3)


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA device")
@torch.no_grad()
def test_the_kv_cache_outlives_the_step_that_wrote_it():
    model, prompt = build("llama", num_hidden_layers=3).cuda(), tokens().cuda()
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False, "disable_compile": True}
    expected = model.generate(prompt, **options)
    applied = ce.apply(model, ce.Plan.regional(mode="reduce-overhead"))
    assert_close([model.generate(prompt, **options) for _ in range(STEPS)], [expected] * STEPS)
    assert states(applied) == {"compiled": 1, "reused": 2}


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA device")
@torch.no_grad()
def test_a_graph_that_inductor_will_not_record_says_so():
    compiled = ce.compile_function(lambda x: x.add_(1).sin(), mode="reduce-overhead")
    for _ in range(STEPS):
        compiled(torch.ones(4, device="cuda"))
    assert SKIPPED_NOTE in compiled.status().notes
