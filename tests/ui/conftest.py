import pytest

import compile_explorer as ce
from tests.models import build, tokens


@pytest.fixture
def explore():
    """`ce.explore` without a worker, closed after the test. With no model, a four-layer Llama."""
    opened = []

    def explore(model=None, inputs=None, **keywords):
        if model is None:
            model, inputs = build("llama", num_hidden_layers=4), tokens()
        opened.append(ce.explore(model, inputs, **{"in_process": True} | keywords))
        return opened[-1]

    yield explore
    for explorer in opened:
        explorer.close()
