"""Blocks that use themselves as a key."""

import pytest
import torch
from torch.testing import assert_close

import compile_explorer as ce
from tests.runtime.blocks import Block, rows, stack

SCALES = {}
CHOSEN = set()


class Indexes(Block):
    def forward(self, x):
        return self.linear(x) * SCALES[self]


class Gets(Block):
    def forward(self, x):
        return self.linear(x) * SCALES.get(self, 1.0)


class Asks(Block):
    def forward(self, x):
        return self.linear(x) * (2 if self in CHOSEN else 3)


class Lists(Block):
    def forward(self, x):
        return self.linear(x.to(next(self.parameters()).dtype))


@pytest.mark.parametrize("preset", [ce.Plan.regional, ce.Plan.linked])
@pytest.mark.parametrize("block", [Indexes, Gets, Asks, Lists])
@torch.no_grad()
def test_each_block_gets_its_own_item_and_listing_weights_costs_no_sharing(block, preset):
    model = stack(block)
    SCALES.update({layer: index + 1.0 for index, layer in enumerate(model.layers)})
    CHOSEN.add(model.layers[1])
    expected = model(rows().detach())
    with ce.apply(model, preset(backend="eager")) as applied:
        assert_close(model(rows().detach()), expected)
    if block is Lists:
        assert [status.state for status in applied.status().values()] == ["compiled", "reused", "reused"]
