import pytest
import torch

import compile_explorer as ce
from compile_explorer.errors import CompileError, RecipeError
from tests.models import tokens

MODE = "max-autotune-no-cudagraphs"


def load(model=None, switch=True, **keys):
    config = {"seed": 0, "torch_compile": switch} | {
        f"torch_compile_{key}": value for key, value in keys.items()
    }
    return ce.recipes.load(config, system="longlive", model=model)


def plan_with(**settings):
    settings = {"backend": "inductor", "mode": MODE, "dynamic": False} | settings
    return ce.Plan.full(**settings).compile_functions(**settings)


def broken(graph, inputs):
    raise RuntimeError("no kernel")


def test_keys_and_defaults():
    assert load(switch=False) == ce.Plan()
    assert load() == plan_with()
    assert load(fullgraph=True, dynamic=True, mode=None) == plan_with(fullgraph=True, dynamic=True, mode=None)
    assert load(backend="aot_eager") == plan_with(backend="aot_eager", mode=None)


def test_auto_is_true_with_a_notice():
    with pytest.warns(ce.ExplorerWarning, match="'auto' is read as true"):
        assert load(switch="Auto") == plan_with()


def test_options_replace_the_default_mode_only(llama):
    options = {"epilogue_fusion": False}
    assert load(llama, options=options) == plan_with(mode=None, options=options)
    with pytest.warns(ce.ExplorerWarning, match="torch_compile_mode is not used"):
        assert load(options=options, mode=MODE) == plan_with(mode=None, options=options)
    with pytest.raises(RecipeError, match="either mode or options"):
        load(options=options, mode="reduce-overhead")


def test_keys_that_are_unknown_or_not_honoured_are_named():
    with pytest.warns(ce.ExplorerWarning, match="torch_compile_min_samples is not used"):
        assert load(min_samples=2) == plan_with()
    with pytest.raises(RecipeError, match="Nearest: 'torch_compile_backend'"):
        load(bakend="eager")


def test_the_whole_model_or_a_function_compiles_lazily_without_cuda(llama, recorder):
    plan = load(llama, backend="recorder")
    with ce.apply(llama, plan):
        assert recorder.graphs == []
        llama(tokens())
    assert recorder.take(llama) == [("", {"mode": MODE})]
    assert ce.compile_function(lambda x: x * 2, plan)(torch.ones(1)) == 2
    assert [graph.keywords for graph in recorder.graphs] == [{"mode": MODE}] * 2


def test_a_failure_drops_to_eager_for_good_and_is_logged_once(llama, caplog):
    expected = llama(tokens()).logits
    with ce.apply(llama, load(backend=broken)) as applied:
        for _ in range(2):
            torch.testing.assert_close(llama(tokens()).logits, expected)
    status = applied.status()[""]
    assert (status.state, status.eager_calls) == ("fell_back", 2)
    assert "no kernel" in status.reason
    assert sum(record.name == "compile_explorer" for record in caplog.records) == 1
    assert not torch._dynamo.config.suppress_errors


def test_without_suppress_errors_a_failure_is_raised(llama):
    mlp = llama.model.layers[0].mlp
    with (
        ce.apply(mlp, load(backend=broken, suppress_errors=False)),
        pytest.raises(CompileError, match="no kernel"),
    ):
        llama(tokens())
