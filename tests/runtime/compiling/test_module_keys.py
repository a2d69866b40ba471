"""Blocks that use themselves as a key."""

import pytest
import torch
from torch.testing import assert_close

import compile_explorer as ce
from compile_explorer.torch_private import support
from compile_explorer.torch_private.dynamo import module_keys
from tests.runtime.blocks import Block, rows, stack, states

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


class IsChosen(Block):
    def forward(self, x):
        return self.linear(x) * (2 if self is self.chosen[0] else 3)


@pytest.mark.parametrize("preset", [ce.Plan.regional, ce.Plan.linked])
@pytest.mark.parametrize("block", [Indexes, IsChosen])
@torch.no_grad()
def test_on_a_torch_that_hashes_in_another_way_each_block_gets_a_graph_and_a_note(block, preset, monkeypatch):
    monkeypatch.setattr(module_keys, "_HASHING_METHODS", ("a_name_that_torch_has_dropped",))
    monkeypatch.setattr(support, "why_unusable", support.why_unusable.__wrapped__)
    model = stack(block)
    for index, layer in enumerate(model.layers):
        SCALES[layer], layer.chosen = index + 1.0, [model.layers[2]]
    expected = model(rows().detach())
    with ce.apply(model, preset(backend="eager")) as applied:
        assert_close(model(rows().detach()), expected)
    assert states(applied) == {"compiled": 3}
    assert "hashes objects in an unknown way" in " ".join(applied.status()["layers.1"].notes)
