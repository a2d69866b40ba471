"""A model that a released version linked, with eager's result, still links. `make sweep` checks all of them."""

import json

import pytest

from benchmarks.sweep import __main__ as sweep
from benchmarks.sweep import linked_steps

QUICK = ["gpt2", "mixtral", "bert", "resnet", "DiTTransformer2DModel", "TransformerEncoder"]


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_it_still_links_forward_and_in_training(name):
    released = json.loads(linked_steps.RELEASED.read_text(encoding="utf-8"))["architectures"]
    assert all(name in names for names in released.values())
    assert sweep.examine_linked(name) == dict.fromkeys(released, linked_steps.LinkedFinding())
