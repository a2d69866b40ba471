import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import RecipeError
from compile_explorer.plans.regions import resolve
from tests.models import tokens

RECIPE = """
model:
  _component_: torchtune.models.llama3.llama3_8b
loss:
  _component_: torchtune.modules.loss.LinearCrossEntropyLoss
compile: {}
"""
SETTINGS = {"backend": "inductor", "dynamo": {"capture_scalar_outputs": True}}
LAYERS = ce.Plan().compile("@layers", **SETTINGS)
BOTH = LAYERS.compile_functions(**SETTINGS)


def load(switch, model=None):
    return ce.recipes.loads(RECIPE.format(switch), "torchtune", model)


def test_the_switch_and_the_mapping():
    assert load("True") == load("{model: True}") == load("{optimizer_step: False}") == BOTH
    assert load("False") == load("null") == load("{model: False, loss: False}") == ce.Plan()
    assert load("{loss: False}") == ce.recipes.load({"model": True, "loss": False}, "torchtune") == LAYERS
    assert load("{model: False}") == ce.Plan().compile_functions(backend="inductor")


def test_what_a_plan_cannot_compile_and_unknown_keys_are_named():
    with pytest.warns(ce.ExplorerWarning, match="compile.optimizer_step is not used"):
        assert load("{optimizer_step: True}") == BOTH
    with pytest.raises(RecipeError, match="Nearest: 'loss'"):
        load("{los: True}")
    with pytest.raises(RecipeError, match="Invalid compile='ture'"):
        load("ture")


def test_the_backend_comes_from_the_environment_and_a_scalar_breaks_no_graph(llama, recorder, monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_BACKEND", "recorder")
    plan = load("True", llama)
    with ce.apply(llama, plan) as applied:
        llama(tokens())
    assert [status.state for status in applied.status().values()] == ["compiled", "reused", "reused"]
    loss = ce.compile_function(lambda x: x * x.long().sum().item(), plan)
    assert loss(torch.ones(1)) == 1
    assert loss.status().state == "compiled"


class TransformerSelfAttentionLayer(nn.Identity):
    pass


class TransformerCrossAttentionLayer(nn.Identity):
    pass


class DeepFusionModel(nn.Module):
    def __init__(self, encoder, decoder):
        super().__init__()
        self.encoder, self.decoder = encoder, decoder


def stack(*layers):
    module = nn.Identity()
    module.layers = nn.ModuleList(layers)
    return module


def test_torchtunes_own_layers_are_found_by_class():
    assert load("True", stack(TransformerSelfAttentionLayer(), TransformerSelfAttentionLayer())) == BOTH
    fused = nn.Sequential(TransformerCrossAttentionLayer(), TransformerSelfAttentionLayer())
    model = DeepFusionModel(
        stack(TransformerSelfAttentionLayer()), stack(TransformerSelfAttentionLayer(), fused)
    )
    paths = [f"decoder.layers.{end}" for end in ("0", "1.0", "1.1")]
    assert list(resolve(model, load("True", model))) == paths
