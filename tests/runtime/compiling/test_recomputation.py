"""Whatever happens between a checkpoint's forward and its backward, the gradients are eager's."""

import functools
from contextlib import ExitStack, nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import compile_explorer as ce
from compile_explorer.torch_private import checkpoints
from tests.models import CountingBackend
from tests.runtime.blocks import Block, CountsItsCalls, Gated, gradients, rows, stack, states


class BreaksAndGates(Gated):
    def forward(self, x):
        x = super().forward(x)
        torch._dynamo.graph_break()
        return super().forward(x)


def loss(model, count):
    x = rows(count)
    for layer in model.layers:
        x = checkpoint(layer, x, use_reentrant=False)
    return x.square().sum()


def eager_gradients(block, counts):
    model = stack(block, 2)
    sum(loss(model, count) for count in counts).backward()
    return gradients(model)


@pytest.mark.parametrize("block", [Gated, BreaksAndGates])
@pytest.mark.parametrize(
    "settings", [{"recompile_limit": 1}, {"recompile_limit": 2, "dynamic": False}, {}], ids=str
)
def test_micro_batches_with_one_backward(block, settings):
    model = stack(block, 2)
    ce.apply(model, ce.Plan.regional(backend="aot_eager", **settings))
    sum(loss(model, count) for count in (8, 5, 3, 8)).backward()
    assert_close(gradients(model), eager_gradients(block, (8, 5, 3, 8)))


def test_a_region_that_falls_back_still_repeats_its_compiled_forward():
    inner = CountingBackend("aot_eager")
    model = stack(Gated, 2)
    applied = ce.apply(
        model, ce.Plan.regional(backend=lambda *graph: 1 / 0 if inner.graphs else inner(*graph))
    )
    (loss(model, 8) + loss(model, 5)).backward()
    assert_close(gradients(model), eager_gradients(Gated, (8, 5)))
    assert (states(applied), inner.calls) == ({"fell_back": 2}, 4)


def test_a_forward_that_ran_eager_is_repeated_eager_although_a_graph_has_come():
    model, backend = stack(Gated, 2), CountingBackend("aot_eager")
    before_the_plan = loss(model, 8)
    ce.apply(model, ce.Plan.regional(backend=backend))
    with torch.compiler.set_stance("force_eager"):
        under_the_stance = loss(model, 8)
    (before_the_plan + under_the_stance + loss(model, 8)).backward()
    assert_close(gradients(model), eager_gradients(Gated, (8, 8, 8)))
    assert backend.calls == 4


def reset(applied):
    torch.compiler.reset()


BEFORE_BACKWARD = {
    "undo": lambda applied: applied.undo(),
    "a pause": lambda applied: applied.paused(),
    "another backend": lambda applied: ce.apply(applied.model, ce.Plan.regional(backend="eager")),
    "smaller regions": lambda applied: ce.apply(applied.model, ce.Plan().compile(":Linear", backend="eager")),
    "a stance": lambda applied: torch.compiler.set_stance("force_eager"),
    "a dispatch mode": lambda applied: FlopCounterMode(display=False),
    "a reset": reset,
}


@pytest.mark.parametrize("event", BEFORE_BACKWARD)
def test_what_comes_between_forward_and_backward(event):
    model, backend = stack(Gated, 2), CountingBackend("aot_eager")
    applied = ce.apply(model, ce.Plan.regional(backend=backend, recompile_limit=1))
    pending = loss(model, 8)
    with BEFORE_BACKWARD[event](applied) or nullcontext():
        pending.backward()
    assert_close(gradients(model), eager_gradients(Gated, [8]))
    assert backend.calls == 4
    assert ("forward" in vars(model.layers[0])) == (ce.applied_to(model) is not None)


class CountsAndGates(Gated, CountsItsCalls):
    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class CountsAndBreaks(CountsAndGates, BreaksAndGates):
    pass


class BuildsATable(Gated):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(64.0).view(8, 8).sin()
        return super().forward(x * self.table)


@pytest.mark.parametrize(
    ("block", "most_graphs"), [(CountsAndGates, 2), (CountsAndBreaks, 8), (BuildsATable, 2)]
)
def test_a_block_that_changes_itself_has_eagers_gradients_and_stays_within_its_limit(block, most_graphs):
    model, backend = stack(block, 2), CountingBackend("aot_eager")
    ce.apply(model, ce.Plan.regional(backend=backend, recompile_limit=2))
    for _ in range(12):
        loss(model, 8).backward()
    assert_close(gradients(model), eager_gradients(block, [8] * 12), rtol=1e-4, atol=1e-4)
    assert len(backend.graphs) <= most_graphs


@pytest.mark.parametrize("is_one_checkpoint", [False, True])
@pytest.mark.parametrize("hooked", ["forward", "backward"])
def test_a_logging_hook_that_is_there_for_one_half_of_the_step(hooked, is_one_checkpoint):
    def during(half):
        hooks = ExitStack()
        for layer in model.layers if half == hooked else ():
            hooks.enter_context(
                layer.linear.register_forward_hook(lambda *call: seen.append(call[2].detach()))
            )
        return hooks

    model, seen = stack(Gated, 2), []
    ce.apply(model, ce.Plan.regional(backend="aot_eager"))
    model(rows(8))
    with during("forward"):
        whole = is_one_checkpoint and checkpoint(model, rows(8), use_reentrant=False).square().sum()
        pending = whole if is_one_checkpoint else loss(model, 8)
    with during("backward"):
        pending.backward()
    assert_close(gradients(model), eager_gradients(Gated, [8]))


class DropsOut(BuildsATable):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x))


class BuildsAndBreaks(BuildsATable):
    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(64.0).view(8, 8).sin()
        x = Gated.forward(self, x * self.table)
        torch._dynamo.graph_break()
        return x.exp()


@pytest.mark.parametrize(("block", "why"), [(DropsOut, "draws random numbers"), (BuildsAndBreaks, "table")])
def test_a_recomputation_that_cannot_save_what_its_forward_did_raises_and_names_the_layer(block, why):
    model = stack(block, 2)
    ce.apply(model, ce.Plan.regional(backend="aot_eager"))
    pending = checkpoint(model, rows(8), use_reentrant=False).sum()
    with pytest.raises(ce.ExplorerError, match=rf"'layers\.0'.*gradients would be wrong.*{why}"):
        pending.backward()


def test_a_recomputation_that_cannot_compile_raises_and_names_the_layer():
    inner, model = CountingBackend("aot_eager"), stack(BreaksAndGates, 2)
    ce.apply(model, ce.Plan.regional(backend=lambda *graph: 1 / 0 if inner.graphs[1:] else inner(*graph)))
    pending = loss(model, 8)
    torch.compiler.reset()
    with pytest.raises(ce.ExplorerError, match=r"'layers\.1'.*gradients would be wrong.*ZeroDivisionError"):
        pending.backward()


def test_nested_checkpoints_over_a_shared_layer_with_two_backwards():
    def run(model):
        def inner(x):
            return model.layers[0](checkpoint(model, x[:5], use_reentrant=False)[:3])

        output = checkpoint(lambda x: inner(model.layers[0](x)), rows(8), use_reentrant=False)
        output.sum().backward(retain_graph=True)
        output.square().sum().backward()
        return gradients(model)

    model = stack(Gated, 2)
    applied = ce.apply(model, ce.Plan.regional(backend="aot_eager"))
    assert_close(run(model), run(stack(Gated, 2)))
    assert [status.eager_calls for status in applied.status().values()] == [0, 0]


def test_selective_checkpointing_compiles():
    def wrapped(index):
        saved = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        return checkpoint_wrapper(Gated(), context_fn=saved)

    model, reference, backend = stack(wrapped, 2), stack(wrapped, 2), CountingBackend("aot_eager")
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    for each in (model, reference):
        each(rows()).sum().backward()
    assert_close(gradients(model), gradients(reference))
    assert (states(applied), backend.calls) == ({"compiled": 1, "reused": 1}, 4)


def test_other_hooks_on_saved_tensors_leave_regions_compiled():
    model, backend = stack(Block, 2), CountingBackend("aot_eager")
    ce.apply(model, ce.Plan.regional(backend=backend))
    with torch.autograd.graph.save_on_cpu():
        model(rows()).sum().backward()
    assert backend.calls == 2


def test_where_checkpoints_cannot_be_followed_regions_inside_them_run_eager_and_say_so(monkeypatch):
    model, backend = stack(Gated, 2), CountingBackend("aot_eager")
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    with ExitStack() as afterwards:
        afterwards.callback(checkpoints.why_unrecognised.cache_clear)
        checkpoints.why_unrecognised.cache_clear()
        monkeypatch.setattr(checkpoints, "innermost", lambda: None)
        loss(model, 8).backward()
    assert_close(gradients(model), eager_gradients(Gated, [8]))
    assert backend.calls == 0
    assert "checkpoint" in applied.status()["layers.0"].reason


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_several_gradients_from_one_forward(backend):
    class Normed(Block):
        def forward(self, x):
            return x + nn.functional.layer_norm(self.linear(x).exp(), [8]).sin()

    def run(model):
        model(rows()).sum().backward()
        x = rows()
        output = model(x)
        first = torch.autograd.grad(output[0].sum(), x, retain_graph=True)
        output.sum().backward(retain_graph=True)
        output.square().sum().backward()
        return first, gradients(model)

    # Its backward overwrites saved tensors, and must not reach us through the disk cache.
    torch.compile(stack(Normed, 1).layers[0], backend=backend)(rows()).sum().backward()
    model = stack(Normed, 2)
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    assert_close(run(model), run(stack(Normed, 2)), rtol=1e-4, atol=1e-4)
    assert states(applied) == {"compiled": 1, "reused": 1}
