import pytest

from compile_explorer.trials.tuner import search


@pytest.fixture(autouse=True)
def _short_sampling(monkeypatch):
    """The planted differences are large."""
    monkeypatch.setattr(search, "BLOCK_SAMPLING_S", 0.4)
    monkeypatch.setattr(search, "MODEL_SAMPLING_S", 1.0)
