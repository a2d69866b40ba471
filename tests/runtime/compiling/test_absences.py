"""Alike blocks of which only one has an attribute, a key or a property."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import compile_explorer as ce
from tests.runtime.blocks import Block, rows, stack


def attribute(block):
    try:
        return block.gain
    except AttributeError:
        return 1.0


def by_getattr(block):
    try:
        return getattr(block, "gain")  # noqa: B009
    except AttributeError:
        return 1.0


def key(block):
    try:
        return block.table["gain"]
    except KeyError:
        return 1.0


def child(block):
    try:
        return block.adapter.bias
    except AttributeError:
        return 1.0


READERS = {
    "attribute": attribute,
    "getattr": by_getattr,
    "key": key,
    "child": child,
    "__dict__": lambda block: block.__dict__.get("gain", 1.0),
    "vars": lambda block: 3.0 if "gain" in vars(block) else 1.0,
    "function": lambda block: getattr(block.function, "gain", 1.0),
    "leaf": lambda block: 1.0 if block.computed.is_leaf else 3.0,
    "view": lambda block: 1.0 if block.view._base is None else 3.0,
    "sign of a NaN": lambda block: math.copysign(1, block.nan),
}


@pytest.mark.parametrize("preset", [ce.Plan.regional, ce.Plan.linked])
@pytest.mark.parametrize("how", READERS)
def test_the_block_that_differs_gets_its_own_answer(how, preset):
    read = READERS[how]

    class Reads(Block):
        def __init__(self, index):
            super().__init__(index)
            self.table, self.function, self.nan = {"other": 3.0}, lambda: None, math.nan
            self.computed, self.view = torch.ones(1, requires_grad=True), torch.ones(1)
            if index == 2:
                self.gain = self.function.gain = 3.0
                self.table, self.adapter, self.nan = {"gain": 3.0}, nn.Linear(8, 8), -math.nan
                self.computed, self.view = self.computed * 1, self.view[:]

        def forward(self, x):
            return self.linear(x) * read(self)

    model = stack(Reads)
    expected = model(rows())
    with ce.apply(model, preset(backend="eager")) as applied:
        assert_close([model(rows()), model(rows())], [expected] * 2)
    first, second, _ = applied.status().values()
    assert first.graphs == second.graphs
    assert first.state != "fell_back"
