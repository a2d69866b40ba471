"""The quick part of `make sweep`."""

import json

import pytest
import torch

from benchmarks.sweep import __main__ as sweep
from benchmarks.sweep import causal_models, causal_sweep, compatibility_page, linked_steps
from benchmarks.sweep.architectures import ARCHITECTURES
from compile_explorer.runtime.region import RegionRunner

QUICK = ["mixtral", "jamba", "lfm2", "bart", "modernbert", "swin", "whisper", "DiTTransformer2DModel"]


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_no_silent_eager_layer_and_no_wrong_output(name):
    for finding in sweep.examine(name, "eager"):
        assert (finding.silently_eager, finding.is_equal) == ([], True)
        assert finding.graphs > 0
        assert "fell_back" not in finding.states


def test_the_sweep_catches_a_layer_that_is_silently_eager(monkeypatch):
    monkeypatch.setattr(RegionRunner, "run", lambda self, args, kwargs: self.forward.eager(*args, **kwargs))
    [finding] = sweep.examine("bert", "eager")
    assert len(finding.silently_eager) == 12


def test_the_sweep_catches_a_wrong_output():
    @torch._dynamo.register_backend
    def adds_noise(graph, inputs):
        return lambda *args: [output + 0.01 * torch.rand_like(output) for output in graph(*args)]

    [finding] = sweep.examine("bert", "adds_noise")
    assert not finding.is_equal


def test_the_sweep_catches_a_gradient_that_eager_does_not_give(monkeypatch):
    monkeypatch.setattr(
        "compile_explorer.torch_private.autograd.missing_gradients.MissingGradients.drop", lambda *_: None
    )
    finding = linked_steps.observe(ARCHITECTURES["vit"].model(), ARCHITECTURES["vit"].inputs(), "training")
    assert finding.difference == "only the plan gives the gradient of pooler.dense.bias"


def test_the_sweep_fails_for_a_model_that_no_longer_links(monkeypatch, capsys):
    monkeypatch.setattr(
        "compile_explorer.runtime.linking.linking._why_never", lambda *_: "It is switched off."
    )
    assert sweep.main(["Sequential of Linear and GELU", "--backend", "eager"]) == 1
    printed = capsys.readouterr().out
    assert "forward and training: It is switched off." in printed
    assert "no longer links its training step" in printed


@pytest.mark.slow
def test_a_model_of_the_registry_shares_graphs(tmp_path, capsys):
    path = tmp_path / "figures.json"
    assert sweep.main(["--registry", "gemma2", "--json", str(path)]) == 0
    figures = json.loads(path.read_text())["registry"]["gemma2"]
    assert figures["forward"]["states"] == {"compiled": 2, "reused": 2}
    assert figures["generate"]["is_equal"]
    printed = capsys.readouterr().out
    assert "1 of 1 models ran, and 1 of them share graphs" in printed
    assert "| yes | forward, training | yes |" in printed


@pytest.mark.slow
def test_the_page_says_why_a_model_is_left_out_or_shares_nothing(monkeypatch):
    registry = {"rwkv": causal_sweep.examine("rwkv")}
    monkeypatch.setattr(causal_models, "MOST_VALUES", 1000)
    registry["llama"] = causal_sweep.examine("llama")
    page = compatibility_page.page({}, registry, "inductor", 4)
    assert "1 of 2 models ran, and 0 of them share graphs" in page
    assert "- llama, cannot be built small (TooLargeError" in page
    assert "layer_id is no longer" in page
