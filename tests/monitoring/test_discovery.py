"""Finding the models that a program calls."""

import gc
import weakref

import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer.monitoring.discovery import Discovery
from tests.models import CountingBackend, build, tokens
from tests.monitoring.loops import EAGER_BACKEND, train
from tests.pipelines import picture, stable_diffusion
from tests.toys import rows, stack


def watched(plan, program):
    discovery = Discovery(plan)
    with discovery.watching():
        program()
        return discovery, [found.ranks.publish() for found in discovery.found]


def counts(digests):
    return [
        (each.name, each.step_count, sum(status.ran_compiled for status in each.regions)) for each in digests
    ]


def test_the_plan_goes_on_the_models_that_it_fits_from_their_first_call():
    student, critic = stack(), nn.Linear(16, 16)

    def program():
        for _ in range(3):
            nn.MSELoss()(critic(student(rows())), student[0](rows())).backward()

    discovery, digests = watched(EAGER_BACKEND, program)
    assert counts(digests) == [("Sequential", 3, 3), ("Linear", 3, 0)]
    assert [status.calls for status in digests[0].regions] == [6, 3, 3]
    assert (discovery.errors(), discovery.remarks()[0][:31]) == ([], "The plan was not put on Linear.")


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_generate_that_is_under_way_when_the_model_is_found_is_one_step(name):
    model = build(name)
    _, [found] = watched(
        None, lambda: [model.generate(tokens(), min_new_tokens=3, max_new_tokens=3) for _ in "ab"]
    )
    assert (found.name, found.step_count, found.paces[0].kind) == (type(model).__name__, 2, "generate")


def test_a_model_whose_forward_is_called_directly_is_found_whole():
    model = stack()
    _, digests = watched(EAGER_BACKEND, lambda: [model.forward(rows()) for _ in range(3)])
    assert counts(digests) == [("Sequential", 3, 3)]


@pytest.mark.parametrize(
    ("selector", "name", "steps"),
    [
        ("text_encoder.@repeated", "StableDiffusionPipeline", 2),
        ("mid_block.attentions", "UNet2DConditionModel", 4),
    ],
)
def test_a_plan_may_be_for_a_pipeline_or_for_one_component(selector, name, steps):
    pipe = stable_diffusion()
    _, digests = watched(ce.Plan().compile(selector, backend="eager"), lambda: [picture(pipe) for _ in "ab"])
    assert [each[:2] for each in counts(digests) if each[2]] == [(name, steps)]


def test_a_model_that_the_program_drops_is_freed_and_still_reported():
    def program():
        model = stack()
        train(model)
        alive = weakref.ref(model)
        del model
        gc.collect()
        assert alive() is None

    _, digests = watched(EAGER_BACKEND, program)
    assert counts(digests) == [("Sequential", 4, 3)]
    assert [status.state for status in digests[0].regions] == ["compiled", "compiled", "reused"]


@torch.no_grad()
def test_the_programs_own_whole_model_compile_is_the_graph_that_it_would_have_been():
    def graphs(backend):
        torch.compiler.reset()
        model = torch.compile(build("llama", num_hidden_layers=2), backend=backend)
        return [model(tokens()) for _ in "ab"] and [graph.code for graph in backend.graphs]

    expected, backend = graphs(CountingBackend()), CountingBackend()
    _, digests = watched(None, lambda: graphs(backend))
    assert [graph.code for graph in backend.graphs] == expected
    assert counts(digests) == [("LlamaForCausalLM", 2, 1)]


def test_the_programs_own_monitor_goes_on_working():
    model = stack()

    def program():
        with ce.monitor(model) as monitor:
            train(model)
        train(model)
        assert len(monitor.steps) == 4

    assert counts(watched(EAGER_BACKEND, program)[1]) == [("Sequential", 8, 3)]


def test_a_model_that_is_wrapped_later_says_so():
    model = stack()
    _, digests = watched(None, lambda: [train(model, [4]), train(nn.Sequential(model))])
    assert counts(digests) == [("Sequential, before it was wrapped", 1, 0), ("Sequential", 4, 0)]
