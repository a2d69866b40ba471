"""The quick part of `make sweep`."""

import pytest
import torch

from benchmarks import sweep
from compile_explorer.runtime.region import RegionRunner

QUICK = ["mixtral", "jamba", "lfm2", "bart", "modernbert", "swin", "whisper", "DiTTransformer2DModel"]


@pytest.mark.parametrize("name", QUICK)
def test_no_silent_eager_layer_and_no_wrong_output(name):
    for finding in sweep.examine(name, "eager"):
        assert (finding.silently_eager, finding.is_equal) == ([], True)
        assert finding.graphs > 0
        assert "fell_back" not in finding.states


def test_the_sweep_catches_a_layer_that_is_silently_eager(monkeypatch):
    monkeypatch.setattr(RegionRunner, "run", lambda self, args, kwargs: self._eager(*args, **kwargs))
    [finding] = sweep.examine("bert", "eager")
    assert len(finding.silently_eager) == 12


def test_the_sweep_catches_a_wrong_output():
    @torch._dynamo.register_backend
    def adds_noise(graph, inputs):
        return lambda *args: [output + 0.01 * torch.rand_like(output) for output in graph(*args)]

    [finding] = sweep.examine("bert", "adds_noise")
    assert not finding.is_equal
