import os
import warnings

import pytest
import torch

import compile_explorer as ce
from tests.models import build
from tests.recording import registered_recorder


@pytest.fixture
def recorder():
    with registered_recorder() as recorder:
        yield recorder


@pytest.fixture
def llama():
    return build("llama", num_hidden_layers=3)


@pytest.fixture(autouse=True)
def _clean_slate(monkeypatch):
    """No switch is set in the environment, and a notice that a test does not expect fails it."""
    for name in [name for name in os.environ if name.startswith(("ACCELERATE_DYNAMO_", "COMPILE_"))]:
        monkeypatch.delenv(name)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("error", ce.ExplorerWarning)
        yield
