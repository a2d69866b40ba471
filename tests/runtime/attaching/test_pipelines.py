"""A plan on a pipeline, and on modules that are entered by other methods than `forward`."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import ModelError
from tests.models import CountingBackend
from tests.pipelines import picture, stable_diffusion


@pytest.fixture
def pipe():
    return stable_diffusion()


class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 4)

    def forward(self, x):
        return self.net(x)

    def sample(self, x):
        return self.net(self.net(x))


@pytest.mark.slow
def test_a_pipeline_under_a_plan_gives_eagers_picture_and_is_left_as_it_was(pipe):
    expected, attributes, backend = picture(pipe), dict(vars(pipe.vae.decoder)), CountingBackend()
    plan = ce.Plan().compile("*.@repeated", backend=backend).compile("vae", backend=backend)
    with ce.apply(pipe, plan) as applied:
        torch.testing.assert_close(picture(pipe), expected)
        assert (applied.model, ce.applied_to(pipe), ce.Plan.from_model(pipe)) == (pipe, applied, plan)
        assert ce.apply(pipe, plan) is applied
    statuses = applied.status()
    assert {path.partition(".")[0] for path in statuses} == {"vae", "text_encoder", "unet"}
    assert {status.state for status in statuses.values()} == {"compiled", "reused"}
    assert (statuses["vae"].calls, statuses["vae"].graphs_built) == (1, 2)
    assert "'vae.decoder'" in statuses["vae"].notes[0]
    assert sum(status.graphs_built for status in statuses.values()) == len(backend.graphs)
    assert vars(pipe.vae.decoder).keys() == attributes.keys()


def test_graphs_outlive_a_plan_and_a_swapped_component_shows():
    holder, backend = SimpleNamespace(net=nn.Linear(4, 4)), CountingBackend()
    for _ in range(2):
        with ce.apply(holder, ce.Plan.full(backend=backend)):
            holder.net(torch.ones(4))
    assert (len(backend.graphs), backend.calls) == (1, 2)
    with ce.apply(holder, ce.Plan.full(backend=backend)) as applied:
        copy.deepcopy(holder).net(torch.ones(4))
        holder.net = nn.Linear(4, 4)
        assert "replaced by another module" in applied.status()["net"].reason
    assert backend.calls == 2


def test_a_components_own_method_runs_compiled():
    holder, backend = {"sampler": Sampler()}, CountingBackend()
    with ce.apply(holder, ce.Plan.full(backend=backend)) as applied, torch.no_grad():
        holder["sampler"].sample(torch.ones(4))
    assert (applied.status()["sampler"].state, backend.calls) == ("compiled", 2)


def test_a_part_that_fails_is_named():
    def failing(graph, inputs):
        raise RuntimeError("No kernel.")

    holder = {"sampler": Sampler()}
    with ce.apply(holder, ce.Plan.full(backend=failing)) as applied:
        holder["sampler"].sample(torch.ones(4))
    status = applied.status()["sampler"]
    assert (status.state, status.eager_calls) == ("fell_back", 2)
    assert status.reason.startswith("In 'sampler.net': Compiling failed")


def test_a_method_that_cannot_be_followed_says_why():
    model = Sampler()
    with ce.apply(model, ce.Plan.full(backend="eager")) as applied:
        model.sample(torch.ones(4))
        assert "enters by sample, that code stays eager" in applied.status()[""].notes[0]
        model(torch.ones(4))
        assert applied.status()[""].notes == ()


def test_a_vae_by_itself_compiles_decode_and_so_does_its_code(pipe):
    vae, latents, backend = pipe.vae, torch.ones(1, 4, 4, 4), CountingBackend()
    with ce.apply(vae, ce.Plan.full(backend=backend)) as applied, torch.no_grad():
        vae.decode(latents)
    assert (applied.status()[""].state, backend.calls) == ("compiled", 2)
    exec(ce.Plan().compile("vae", backend="eager").to_code(pipe), {"model": pipe})
    assert vae.decoder._compiled_call_impl is not None


def test_a_plan_takes_over_a_compiled_decode_until_it_is_undone(pipe):
    ours, theirs = CountingBackend(), CountingBackend()
    compiled = pipe.vae.decode = torch.compile(pipe.vae.decode, backend=theirs)
    with pytest.warns(ce.ExplorerWarning, match="already holds"):
        applied = ce.apply(pipe, ce.Plan().compile("vae", backend=ours))
    with applied, torch.no_grad():
        assert "Neither AutoencoderKL nor a child" in applied.status()["vae"].notes[0]
        pipe.vae.decode(torch.ones(1, 4, 4, 4))
    assert (ours.calls, theirs.calls, pipe.vae.decode) == (2, 0, compiled)


def test_a_compile_around_the_method_is_named():
    holder = {"sampler": Sampler()}
    with ce.apply(holder, ce.Plan.full(backend="eager")) as applied:
        torch.compile(lambda x: holder["sampler"].sample(x), backend="eager")(torch.ones(4))
    assert "enclosing compiled call" in applied.status()["sampler"].reason


def test_the_usual_ways_of_compiling_a_pipeline_are_read(pipe):
    pipe.unet.compile_repeated_blocks(backend="eager", fullgraph=True)
    pipe.vae.decode = torch.compile(pipe.vae.decode, backend="eager")
    pipe.text_encoder = torch.compile(pipe.text_encoder, backend="eager")
    plan = ce.Plan().compile(["vae", "text_encoder"], backend="eager")
    blocks = ce.select(pipe, "unet.@repeated")
    assert ce.Plan.from_model(pipe) == plan.compile(blocks, backend="eager", fullgraph=True)


def test_compiled_copy_names_the_components(pipe):
    with pytest.raises(ModelError, match="holds vae, text_encoder, unet"):
        ce.compiled_copy(pipe, ce.Plan())
