import pytest
import torch

import compile_explorer as ce
from compile_explorer.errors import RecipeError
from tests.models import tokens


def load(section, model=None):
    return ce.recipes.load({"model": {"width": 8}, "compiler": section}, system="ml-starter", model=model)


def loss(output, inputs=None):
    return output.logits.square().mean()


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        ({}, ce.Plan()),
        (None, ce.Plan()),
        ({"model": True}, ce.Plan.full(mode="max-autotune", dynamic=False)),
        ({"func": True}, ce.Plan().compile_functions(mode="reduce-overhead", dynamic=False)),
        ({"model": 1, "backend": "aot_eager"}, ce.Plan.full(backend="aot_eager", dynamic=False)),
        (
            {
                "model": True,
                "func": True,
                "model_mode": None,
                "func_mode": "default",
                "fullgraph": True,
                "dynamic": True,
            },
            ce.Plan.full(fullgraph=True, dynamic=True).compile_functions(fullgraph=True, dynamic=True),
        ),
    ],
)
def test_keys_and_defaults(section, expected):
    assert load(section) == expected


def test_the_environment_sets_the_switches_unless_the_section_does(monkeypatch):
    monkeypatch.setenv("COMPILE_MODEL", "1")
    monkeypatch.setenv("COMPILE_FUNC", "0")
    assert load({}) == ce.Plan.full(mode="max-autotune", dynamic=False)
    assert load({"model": False}) == ce.Plan()
    monkeypatch.setenv("COMPILE_FUNC", "2")
    with pytest.raises(RecipeError, match="COMPILE_FUNC"):
        load({})


def test_the_model_and_the_loss_each_compile_with_their_own_mode(llama, recorder):
    expected = loss(llama(tokens()))
    plan = load({"model": True, "func": True, "backend": "recorder"}, llama)
    with ce.apply(llama, plan):
        torch.testing.assert_close(ce.compile_function(loss, plan)(llama(tokens())), expected)
    assert recorder.ran(llama) == [""]
    assert [graph.keywords for graph in recorder.graphs] == [
        {"mode": "max-autotune"},
        {"mode": "reduce-overhead"},
    ]


def test_a_trial_compiles_the_workloads_loss(llama, recorder):
    workload = ce.Workload(llama, {"input_ids": tokens()}, kind="train", loss=loss)
    with torch.enable_grad():
        ce.measure(
            workload,
            load({"func": True, "backend": "recorder"}),
            in_process=True,
            sampling_s=0.1,
            warm_compile=False,
        )
    assert {"mode": "reduce-overhead"} in [graph.keywords for graph in recorder.graphs]
    assert recorder.ran(llama) == []


def test_the_choice_of_auto_is_shown(llama):
    with ce.apply(llama, load({"model": True}, llama)) as applied:
        assert applied.status()[""].backend == "inductor"


def test_a_mode_that_the_backend_cannot_take_is_named():
    with pytest.warns(ce.ExplorerWarning, match="model_mode='reduce-overhead' is not used"):
        plan = load({"model": True, "backend": "aot_ts", "model_mode": "reduce-overhead"})
    assert plan == ce.Plan.full(backend="aot_ts", dynamic=False)


def test_an_unknown_key_names_the_nearest():
    with pytest.raises(RecipeError, match="Nearest: 'func_mode'"):
        load({"function_mode": "default"})
