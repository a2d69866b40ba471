"""What may and may not go into a CUDA graph. Without a card, the recorder in CPU memory stands in for torch's."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import StaticCache

import compile_explorer as ce
from compile_explorer.runtime.compiling import compiled_graph
from compile_explorer.torch_private import cudagraph_trees
from tests.models import DEVICE, build, tokens
from tests.runtime.blocks import Block, Gated, Stack, gradients, rows, stack

CLOSE = {"rtol": 1e-3, "atol": 1e-4}
STEPS = 5
PRESETS = [ce.Plan.regional, ce.Plan.linked, ce.Plan.full]


@pytest.fixture
def recording(request):
    """The settings that record."""
    if DEVICE == "cuda":
        return {"mode": "reduce-overhead"}
    request.getfixturevalue("recorder")
    return {"backend": "cudagraphs"}


def batches():
    return [rows().detach().to(DEVICE) + step for step in range(STEPS)]


def first(applied):
    return next(iter(applied.status().values()))


def link_notes(applied):
    return " ".join(note for note in first(applied).notes if note.startswith("Not linked"))


class Returning(Stack):
    def __init__(self, outputs):
        super().__init__(stack().layers)
        self.outputs = outputs

    def forward(self, x):
        return self.outputs(x, super().forward(x))


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_output_that_views_an_input_views_the_callers_own(recording, preset, mode):
    model = Returning(lambda x, y: (y, x[1:, -1], x.t())).to(DEVICE)
    with mode():
        given = [torch.cat([batch, batch * 2])[4:] for batch in batches()]
        expected, applied = list(map(model, given)), ce.apply(model, preset(**recording))
        actual = list(map(model, given))
        assert_close(actual, expected, **CLOSE)
    assert [view.data_ptr() for _, view, _ in actual] == [view.data_ptr() for _, view, _ in expected]
    assert (first(applied).cuda_graphs.replayed, link_notes(applied)) == (True, "")


@torch.no_grad()
def test_an_output_that_views_an_input_as_another_type_ends_the_link(recording):
    model, given = Returning(lambda x, y: (y, x.view(torch.int16))).to(DEVICE), batches()
    expected, applied = list(map(model, given)), ce.apply(model, ce.Plan.linked(**recording))
    assert_close(list(map(model, given)), expected, **CLOSE)
    assert "views an input as another type" in link_notes(applied)


@pytest.mark.parametrize("preset", [ce.Plan.linked, ce.Plan.full])
@pytest.mark.parametrize("with_gradients", [False, True])
def test_outputs_that_share_memory_go_on_sharing_it(recording, preset, with_gradients):
    def run(model):
        found = []
        for batch in batches():
            with torch.set_grad_enabled(with_gradients):
                whole, part = model(batch)
                whole.mul_(3)
            if with_gradients:
                part.square().sum().backward()
            found.append(part.detach())
        return found, gradients(model)

    model, twin = (Returning(lambda x, y: (y, y[1:, 2])).to(DEVICE) for _ in range(2))
    ce.apply(model, preset(**recording))
    assert_close(run(model), run(twin), **CLOSE)


def adversarial(first, second, x):
    made = first(x)
    second(made.detach()).square().sum().backward()
    second(made).square().sum().backward()


def one_backward_after_the_other(first, second, x):
    losses = [first(x).square().sum(), first(x * 2).square().sum()]
    losses[0].backward()
    torch.compile(torch.sin, backend="eager")(x)  # Any compiled call may begin a step for torch.
    losses[1].backward()


def retained(first, second, x):
    loss = first(x).square().sum()
    loss.backward(retain_graph=True)
    with torch.no_grad():
        first(x + 1)
    loss.backward()


def checkpointed(first, second, x):
    made = checkpoint(first, x.requires_grad_(), use_reentrant=False)
    second(made.detach()).square().sum().backward()
    second(made).square().sum().backward()


@pytest.mark.parametrize("program", [adversarial, one_backward_after_the_other, retained, checkpointed])
@pytest.mark.parametrize("preset", [ce.Plan.regional, ce.Plan.full])
def test_a_backward_that_comes_after_another_finds_what_its_forward_saved(recording, preset, program):
    eager, planned = ([stack(Gated).to(DEVICE) for _ in range(2)] for _ in range(2))
    applied = [ce.apply(model, preset(**recording)) for model in planned]
    for models in (eager, planned):
        for batch in batches():
            program(*models, batch / 4)
    assert_close(*([gradients(model) for model in models] for models in (planned, eager)), **CLOSE)
    assert first(applied[0]).ran_compiled


@torch.library.custom_op("recorded_steps::on_host", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def on_host(x: torch.Tensor) -> torch.Tensor:
    return x / x.abs().max().item()


on_host.register_fake(torch.empty_like)
_library = torch.library.Library("recorded_steps", "FRAGMENT")
_library.define("composite(Tensor x) -> Tensor")
_library.impl("composite", lambda x: on_host(x).sin(), "CompositeImplicitAutograd")


def masked_write(x):
    x[x > 0] = x.new_ones(())
    return x


@pytest.mark.parametrize(
    ("operation", "name"),
    [
        (on_host, "on_host"),
        (torch.ops.recorded_steps.composite, "on_host"),
        (masked_write, "index_put"),
        (lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)), "cond"),
    ],
)
@torch.no_grad()
def test_an_operator_that_is_unsafe_to_capture_is_named_and_not_recorded_whole(recording, operation, name):
    class Unsafe(Block):
        def forward(self, x):
            return operation(self.linear(x))

    model, given = stack(Unsafe).to(DEVICE), batches()
    expected, applied = list(map(model, given)), ce.apply(model, ce.Plan.linked(**recording))
    assert_close(list(map(model, given)), expected, **CLOSE)
    assert "a CUDA graph cannot hold its operator" in link_notes(applied)
    assert name in link_notes(applied)
    assert all(status.ran_compiled for status in applied.status().values())


def decode(model, count, device=DEVICE):
    cache, text = StaticCache(model.config, max_cache_len=32), tokens(3 + count).to(device)
    parts = [text[:, :3].clone(), *(text[:, [3 + at]] for at in range(count))]
    keyword = "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"
    return [model(part, **{keyword: cache}).logits for part in parts]


@torch.no_grad()
def test_a_new_static_cache_stays_linked_and_each_token_is_one_replay(recording, monkeypatch):
    # Its lengths start on the host, so without a card the meta device has to be the other one.
    device = "cuda" if DEVICE == "cuda" else "meta"
    model = build("llama", num_hidden_layers=2).to(device)
    if device == "meta":
        monkeypatch.setattr(compiled_graph, "RECORDING_DEVICES", ("meta",))
        monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    twin, applied = copy.deepcopy(model), ce.apply(model, ce.Plan.linked(**recording))
    actual = decode(model, 8, device)
    graphs = first(applied).cuda_graphs
    assert (link_notes(applied), graphs.recorded, graphs.replays, graphs.why_not) == ("", 1, 6, "")
    if device == "cuda":
        assert_close([actual, decode(model, 8)], [decode(twin, 8)] * 2, **CLOSE)
    decode(model, 0, device)
    assert "it made a static cache" in first(applied).cuda_graphs.why_not


@pytest.mark.slow
@pytest.mark.parametrize("preset", [ce.Plan.regional, ce.Plan.linked])
@torch.no_grad()
def test_a_sliding_window_cache_is_not_recorded_for_each_token(recording, preset):
    model = build("gemma2", num_hidden_layers=2, sliding_window=16).to(DEVICE)
    expected, applied = decode(model, 12), ce.apply(model, preset(**recording))
    assert_close([decode(model, 12) for _ in range(2)], [expected] * 2, **CLOSE)
    graphs = first(applied).cuda_graphs
    assert graphs.recorded <= 2 + cudagraph_trees.MOST_COUNTS
    assert "sliding-window cache" in graphs.why_not


@torch.no_grad()
def test_recordings_for_changing_sizes_are_bounded(recording, monkeypatch):
    monkeypatch.setattr(cudagraph_trees, "MOST_SIZES", 2)
    model, given = stack().to(DEVICE), [rows(count).detach().to(DEVICE) for count in (3, 5, 6, 7)] * 3
    given[-1] = torch.ones(7 * 8 + 1, device=DEVICE)[1:].view(7, 8)  # Not aligned.
    expected, applied = list(map(model, given)), ce.apply(model, ce.Plan.linked(dynamic=True, **recording))
    assert_close(list(map(model, given)), expected, **CLOSE)
    graphs = first(applied).cuda_graphs
    assert (graphs.recorded, graphs.replays) == (2, 2)
    assert "it has met 2 sizes" in graphs.why_not


@pytest.mark.parametrize(("kind", "is_linked"), [("forward", True), ("train", False)])
def test_check_knows_whether_a_plan_with_cuda_graphs_links(recording, kind, is_linked):
    extra = {"loss": torch.sum} if kind == "train" else {}
    workload = ce.Workload(stack().to(DEVICE), batches()[0], kind, **extra)
    report = ce.check(workload, ce.Plan.linked(**recording), in_process=True)
    assert report.ok == is_linked
    assert all("CUDA graphs with gradients" in problem for problem in report.problems)


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA device")
@pytest.mark.parametrize("settings", [{"mode": "reduce-overhead"}, {"backend": "cudagraphs"}])
@pytest.mark.parametrize(
    "between",
    [
        lambda x: x[:, [7, 6, 5, 4, 3, 2, 1, 0]],
        lambda x: x * torch.tensor(2.0, device=x.device),
        lambda x: x * torch.tensor(2.0),
        lambda x: x + torch.tensor([[float(n)] * 8 for n in range(4)], device=x.device),
        lambda x: x.cpu().sin().cuda(),
    ],
)
@torch.no_grad()
def test_work_on_the_host_never_spoils_a_linked_step(settings, between):
    model, given = Returning(lambda x, y: between(y)).cuda(), batches()
    expected, applied = list(map(model, given)), ce.apply(model, ce.Plan.linked(**settings))
    assert_close(list(map(model, given)), expected, **CLOSE)
    assert first(applied).cuda_graphs.replayed
    assert "failed" not in link_notes(applied)


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA device")
@pytest.mark.parametrize("preset", PRESETS)
@torch.no_grad()
def test_replays_follow_changed_weights_and_draw_new_numbers(preset):
    model, twin = (Returning(lambda x, y: (y, torch.rand_like(y))).cuda() for _ in range(2))
    ce.apply(model, preset(mode="reduce-overhead"))
    changes = [
        lambda linear: linear.weight.mul_(0.5),
        lambda linear: setattr(linear.weight, "data", linear.weight * 3),
        lambda linear: setattr(linear, "weight", nn.Parameter(linear.weight + 1)),
    ]
    drawn = []
    for change in changes:
        for batch in batches():
            actual, noise = model(batch)
            drawn.append(noise[0, 0].item())
            assert_close(actual, twin(batch)[0], **CLOSE)
        for each in (model, twin):
            change(each.layers[2].linear)
    assert_close(model(batch)[0], twin(batch)[0], **CLOSE)
    assert len(set(drawn)) == len(drawn)
