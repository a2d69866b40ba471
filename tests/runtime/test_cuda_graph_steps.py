"""Steps, copies and counts under CUDA graphs, with the recorder that needs no card."""

import weakref
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch._inductor import output_code
from torch._inductor.cudagraph_utils import log_cudagraph_skip_and_bump_counter
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import compile_explorer as ce
from compile_explorer.runtime.status import CudaGraphs
from compile_explorer.torch_private import cudagraph_trees
from tests.models import build, tokens
from tests.runtime.blocks import Block, Gated, gradients, rows, stack, states
from tests.runtime.recorder import Manager

PLAN = ce.Plan.regional(backend="cudagraphs")


def test_the_recorder_overwrites_what_plain_torch_compile_returned(recorder):
    compiled = torch.compile(lambda x: x.sin(), backend=recorder.backend)
    first = compiled(torch.ones(2))
    compiled(torch.ones(2))
    assert first.isnan().all()


@torch.no_grad()
def test_each_call_of_the_model_is_one_step_and_its_outputs_outlive_it(recorder):
    model, batches = stack(), [rows().detach() * step for step in range(4)]
    expected = list(map(model, batches))
    applied = ce.apply(model, PLAN)
    assert_close(list(map(model, batches)), expected)
    assert recorder.steps == 4
    assert [status.cuda_graphs for status in applied.status().values()] == [
        CudaGraphs(recorded=0, replays=3, backward_replays=0, why_not=""),
        CudaGraphs(recorded=1, replays=3, backward_replays=0, why_not=""),
        CudaGraphs(recorded=0, replays=4, backward_replays=0, why_not=""),
    ]


def test_the_users_own_compiled_calls_are_steps_during_and_after_a_plan(recorder):
    model, own = stack(), torch.compile(lambda x: x.sin(), backend="eager")
    with ce.apply(model, PLAN):
        model(rows())
    before = Manager.get_curr_generation()
    own(rows())
    assert Manager.get_curr_generation() != before
    assert not Manager.user_invoked_mark_step()


def chained(first, second):
    second(first(rows())).sum().backward()


def accumulated(first, second):
    for count in (4, 4, 4):
        first(rows(count)).sum().backward()


def checkpointed(is_reentrant):
    def program(first, second):
        x = rows()
        for layer in first.layers:
            x = checkpoint(layer, x, use_reentrant=is_reentrant)
        x.sum().backward()

    return program


def adversarial(first, second):
    """The second model's own backward comes before the first's, so only the user knows where the step ends."""
    with (ce.applied_to(first) or ce.apply(first, ce.Plan())).step():
        made = first(rows())
        second(made.detach()).sum().backward()
        second(made).sum().backward()


@pytest.mark.parametrize(
    "program", [chained, accumulated, checkpointed(False), checkpointed(True), adversarial]
)
@pytest.mark.parametrize("plan", [PLAN, PLAN.compile("layers.1", backend="aot_eager")], ids=["all", "mixed"])
def test_gradients_equal_eagers(program, plan, recorder):
    eager, planned = [stack(Gated), stack(Gated)], [stack(Gated), stack(Gated)]
    for model in planned:
        ce.apply(model, plan)
    for models in (eager, planned):
        for _ in range(2):
            program(*models)
    assert recorder.steps >= 2
    assert_close(*([gradients(model) for model in models] for models in (planned, eager)))


def test_a_backward_without_a_cuda_graph_is_reported_with_torchs_reason(recorder):
    def refuses(is_backward):
        if is_backward:
            log_cudagraph_skip_and_bump_counter(
                "skipping cudagraphs due to mutated inputs (1 instances). Found from : …"
            )
        return is_backward

    recorder.refuses, model = refuses, stack()
    applied = ce.apply(model, PLAN)
    for _ in range(2):
        model(rows()).sum().backward()
    assert str(applied.status()["layers.2"].cuda_graphs) == (
        "CUDA graphs: 0 recorded, 2 replays. Its last backward was no whole replay: mutated inputs (1 instances)."
    )


@torch.no_grad()
def test_a_growing_cache_is_recorded_again_for_each_length(recorder):
    model = build("llama", num_hidden_layers=2)
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False}
    expected = model.generate(tokens(), **options)
    applied = ce.apply(model, PLAN)
    assert_close(model.generate(tokens(), **options), expected)
    found = applied.status()["model.layers.1"].cuda_graphs
    assert (found.recorded, found.replayed) == (6, False)


@torch.no_grad()
def test_one_output_lives_until_the_models_call_ends(recorder, monkeypatch):
    model, outputs, alive, clone = stack(), [], [], torch.Tensor.clone
    ce.apply(model, PLAN)
    model(rows().detach())
    monkeypatch.setattr(torch.Tensor, "clone", lambda self: outputs.append(weakref.ref(self)) or clone(self))
    model.layers[2].register_forward_hook(lambda *_: alive.extend(each() is not None for each in outputs))
    model(rows().detach())
    assert alive == [True, False, False]
    assert outputs[0]() is None


@torch.no_grad()
def test_weights_and_outputs_that_wrap_other_tensors(recorder):
    def wrapped():
        model = stack()
        for layer in model.layers:
            weight = layer.linear.weight
            layer.linear.weight = torch.nn.Parameter(TwoTensor(weight.clone(), weight * 2))
        return model

    model = wrapped()
    applied = ce.apply(model, PLAN)
    first, expected = model(rows().detach()), wrapped()(rows().detach())
    model(rows().detach() * 2)
    assert_close((first.a, first.b), (expected.a, expected.b))
    assert all(status.ran_compiled for status in applied.status().values())


class ReturnsAView(Block):
    def forward(self, x):
        return self.linear(x), x[:1]


@torch.no_grad()
def test_a_view_of_an_input_stays_one(recorder):
    model, x = ReturnsAView(), rows().detach()
    ce.apply(model, ce.Plan.full(backend="cudagraphs"))
    assert model(x)[1].data_ptr() == x.data_ptr()


@pytest.mark.parametrize(
    ("reasons", "partitions", "refusal"),
    [
        (["complex memory overlap"], [1], "complex memory overlap"),
        ([], [], "none of its operations can be recorded"),
    ],
)
def test_a_graph_that_inductor_gives_up_on_in_silence_has_a_reason(reasons, partitions, refusal):
    from torch._inductor.utils import BoxedBool

    compiled = SimpleNamespace(
        cudagraph_info=SimpleNamespace(cudagraph_fail_reasons=reasons),
        partition_maps=partitions,
        fx_kwargs={"is_backward": False},
        current_callable=print,
        device_types={"cuda"},
    )
    watch = cudagraph_trees.Watch()
    with watch.compiling():
        output_code.cudagraph_partition_post_compile([], compiled, BoxedBool(True), {}, None)
    assert list(watch.refusals) == [refusal]


@pytest.mark.slow
def test_kernels_outside_the_recorded_pieces_are_found_in_inductors_code():
    model = stack()
    applied = ce.apply(model, ce.Plan.regional(backend="inductor"))
    model(rows())
    assert cudagraph_trees.runs_kernels_outside_partitions(applied.artifacts("layers.0")["Inductor code"])
    recorded = (
        "def partition_0(args):\n  triton_poi.run(args)\ndef call(self, args):\n  self.partitions[0](args)"
    )
    assert not cudagraph_trees.runs_kernels_outside_partitions(recorded)


@pytest.mark.slow
@pytest.mark.parametrize(
    "plan", [ce.Plan.regional(backend="eager"), ce.Plan.full(backend="eager")], ids=["regional", "full"]
)
@pytest.mark.parametrize("is_static", [True, False])
@torch.no_grad()
def test_a_cache_that_a_graph_fills_gets_the_static_addresses_that_eager_gives_it(plan, is_static):
    def marks():
        kind = transformers.StaticCache if is_static else transformers.DynamicCache
        cache = kind(config=model.config, **{"max_cache_len": 16} if is_static else {})
        for length in (8, 1):
            model(tokens(length), past_key_values=cache)
        held = [(name, value) for layer in cache.layers for name, value in vars(layer).items()]
        return [name for name, value in held if torch._dynamo.utils.get_static_address_type(value)]

    model = build("llama", num_hidden_layers=3)
    expected = marks()
    applied = ce.apply(model, plan)
    assert [marks(), marks()] == [expected] * 2
    assert ("keys" in expected) == is_static
    assert states(applied)["compiled"] == 1
