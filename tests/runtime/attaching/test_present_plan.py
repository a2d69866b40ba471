"""`Plan.from_model`."""

import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import ModelError
from tests.models import CountingBackend, build, tokens


@pytest.fixture
def model():
    return build("llama", num_hidden_layers=3)


def keep_all(guards):
    return [True] * len(guards)


def test_it_is_the_plan_that_is_on_the_model(model):
    plan = ce.Plan.regional(backend="eager").eager("model.layers[0]").compile_functions(backend="eager")
    assert ce.Plan.from_model(model) == ce.Plan()
    with ce.apply(model, plan):
        assert ce.Plan.from_model(model) == plan
        assert ce.Plan.from_model(model.model) == ce.Plan().compile(["layers.1", "layers.2"], backend="eager")
    assert ce.Plan.from_model(model) == ce.Plan()
    with ce.apply(model.model, ce.Plan.full(backend="eager")):
        assert ce.Plan.from_model(model) == ce.Plan().compile(["model"], backend="eager")


@pytest.mark.parametrize(
    "settings",
    [
        {"backend": "inductor"},
        {"backend": "inductor", "mode": "max-autotune", "dynamic": True},
        {"backend": "inductor", "options": {"epilogue_fusion": False}, "dynamic": False},
        {"backend": "inductor", "options": {"guard_filter_fn": keep_all}},
        {"backend": "aot_eager", "fullgraph": True},
        {"backend": CountingBackend(), "mode": "mine"},
    ],
)
@pytest.mark.parametrize("way", ["in place", "wrapper", "forward"])
def test_each_way_of_compiling_is_read_with_its_settings(model, way, settings):
    for index, layer in enumerate(model.model.layers):
        given = {name: dict(value) if name == "options" else value for name, value in settings.items()}
        if way == "in place":
            layer.compile(**given)
        elif way == "wrapper":
            model.model.layers[index] = torch.compile(layer, **given)
        else:
            layer.forward = torch.compile(layer.forward, **given)
    assert ce.Plan.from_model(model) == ce.Plan.regional(**settings)


def test_an_outer_compile_hides_those_inside_and_a_disabled_module_is_none(model):
    model.model.layers[0].mlp.compile(backend="eager")
    model.model.layers[0].compile(backend="aot_eager")
    model.lm_head.compile(backend="eager")
    model.model.layers[1] = torch.compiler.disable(model.model.layers[1])
    expected = (
        ce.Plan().compile(["model.layers.0"], backend="aot_eager").compile(["lm_head"], backend="eager")
    )
    assert ce.Plan.from_model(model) == expected
    assert ce.Plan.from_model(torch.compile(model, backend="eager")) == ce.Plan.full(backend="eager")


def test_a_plan_and_the_users_compiles_beside_it_are_both_read(model):
    model.model.layers[0].compile(backend="aot_eager")
    model.model.layers[1].mlp.compile(backend="aot_eager")
    model.model.norm.compile(backend="aot_eager")
    plan = ce.Plan.regional(backend="eager")
    with pytest.warns(ce.ExplorerWarning, match="already holds"), ce.apply(model, plan):
        assert ce.Plan.from_model(model) == plan.compile(["model.norm"], backend="aot_eager")


@pytest.mark.slow
def test_a_trial_measures_the_users_own_compiles(model, measured):
    model.model.layers[1].compile(backend="aot_eager")
    result = measured(ce.Workload(model, tokens()), ce.Plan.from_model(model))
    assert {path: (s.state, s.backend) for path, s in result.regions.items()} == {
        "model.layers.1": ("compiled", "aot_eager")
    }


def test_the_explorer_starts_from_it_unless_given_a_plan(model):
    plan = ce.Plan.regional(backend="eager")
    with ce.apply(model, plan), ce.explore(model, in_process=True) as ex:
        assert ex.plan == plan
        ex.eager("@root")
        assert ce.applied_to(model).plan == plan
        with ce.explore(model, plan=ce.Plan(), in_process=True) as other:
            assert other.plan == ce.Plan()


def test_a_compile_that_cannot_be_read_is_named_and_the_explorer_still_opens(monkeypatch):
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].compile(backend="eager")
    monkeypatch.setattr("compile_explorer.torch_private.compile_calls._backend", lambda found: found.moved)
    with pytest.raises(ModelError, match="Cannot read how '0' was compiled"):
        ce.Plan.from_model(model)
    with ce.explore(model, torch.ones(2), in_process=True) as ex:
        assert ex.plan == ce.Plan()
        assert "Cannot read how" in ex._store.state.notices[0]
