"""Which regions share a graph, counted by a backend of the test's own."""

import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import compile_explorer as ce
from tests.models import CountingBackend, build
from tests.runtime.blocks import Block, BranchesOnIndex, BreaksInChild, Stack, rows, stack, states

STOCK_LAYERS = {
    "Linear": lambda: nn.Linear(8, 8),
    "Sequential": lambda: nn.Sequential(nn.Linear(8, 8), nn.GELU()),
    "TransformerEncoderLayer": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0),
}


@pytest.mark.parametrize("layer", STOCK_LAYERS)
def test_twelve_stock_layers_share_one_graph(layer):
    model, backend = Stack(STOCK_LAYERS[layer]() for _ in range(12)), CountingBackend()
    expected = model(rows())
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    assert backend.graphs == []
    assert_close(model(rows()), expected)
    assert (len(backend.graphs), backend.calls) == (1, 12)
    assert states(applied) == {"compiled": 1, "reused": 11}
    assert len({status.graphs for status in applied.status().values()}) == 1


def test_blocks_that_branch_on_their_index_all_compile_and_name_the_guard():
    model, backend = stack(BranchesOnIndex, 12), CountingBackend()
    expected = model(rows())
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    assert_close(model(rows()), expected)
    assert (len(backend.graphs), backend.calls) == (12, 12)
    assert states(applied) == {"compiled": 12}
    last = applied.status()["layers.11"]
    assert "self.index is no longer" in last.reason
    assert ".index == " in last.recompiles[0].guard


@pytest.mark.parametrize(("block", "state"), [(Block, "compiled"), (BreaksInChild, "partial")])
def test_each_of_twelve_settings_runs_its_own_graph_and_going_back_compiles_nothing(block, state):
    model, backends = stack(block), [CountingBackend() for _ in range(12)]
    expected = model(rows())
    for visit in (1, 2):
        for backend in backends:
            applied = ce.apply(model, ce.Plan().compile("layers.1", backend=backend))
            assert_close(model(rows()), expected)
            assert len(backend.graphs) == len(backends[0].graphs) > 0
            assert backend.calls == visit * len(backend.graphs)
            assert states(applied) == {state: 1}
            assert bool(applied.status()["layers.1"].breaks) == (state == "partial")
            assert applied.compilations == (visit == 1)


def test_one_class_at_several_widths_gets_one_static_graph_for_each_variant():
    model, backend = build("resnet"), CountingBackend()
    images = torch.randn(2, 3, 64, 64)
    variants = sum(len(g.variants) for g in ce.find_repeats(model) if g.class_name == "ResNetBottleNeckLayer")
    with torch.no_grad():
        expected = model(images).logits
        ce.apply(model, ce.Plan.regional(backend=backend))
        assert_close(model(images).logits, expected)
    assert (len(backend.graphs), backend.calls) == (variants, 16)
    examples = [
        node.meta["example_value"] for g in backend.graphs for node in g.graph.find_nodes(op="placeholder")
    ]
    assert not any(isinstance(example, torch.SymInt) for example in examples)


def test_backends_are_chosen_for_each_layer():
    model, first, second = stack(), CountingBackend(), CountingBackend()
    plan = ce.Plan.regional(backend=first).compile("layers[-1]", backend=second).eager("layers.0")
    applied = ce.apply(model, plan)
    model(rows())
    assert (first.calls, second.calls) == (1, 1)
    assert list(applied.status()) == ["layers.1", "layers.2"]


def test_containers_that_the_parent_indexes_still_work():
    class Indexes(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleDict({"a": Block(), "b": Block()})
            self.mixed = nn.ModuleList([Block(), nn.LayerNorm(8)])

        def forward(self, x):
            return self.mixed[1](self.mixed[0](self.heads["b"](self.heads["a"](x))))

    model, backend = Indexes(), CountingBackend()
    expected = model(rows())
    applied = ce.apply(model, ce.Plan().compile("heads, mixed", backend=backend))
    assert_close(model(rows()), expected)
    assert list(applied.status()) == ["heads.a", "heads.b", "mixed.0", "mixed.1"]
    assert backend.calls == 4


def test_a_module_under_two_paths_is_one_region():
    model, backend = Stack([Block()] * 3), CountingBackend()
    applied = ce.apply(model, ce.Plan().compile("layers.*", backend=backend))
    model(rows())
    assert [(status.path, status.calls) for status in applied.status().values()] == [("layers.0", 3)]
    assert (len(backend.graphs), backend.calls) == (1, 3)


def test_another_thread_gets_the_same_limits():
    model, backend = stack(BranchesOnIndex, 12), CountingBackend()
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    thread = threading.Thread(target=model, args=(rows(),))
    thread.start()
    thread.join()
    model(rows())
    assert (len(backend.graphs), backend.calls) == (12, 24)
    assert states(applied) == {"compiled": 12}


def test_mapping_get_causes_no_graph_break():
    from collections.abc import Mapping

    class Scales(Mapping):
        def __init__(self):
            self.data = {"scale": 2.0}

        def __getitem__(self, key):
            return self.data[key]

        def __iter__(self):
            return iter(self.data)

        def __len__(self):
            return len(self.data)

    class Looks(Block):
        scales = Scales()

        def forward(self, x):
            return self.linear(x) * self.scales.get("scale", 1.0) + self.scales.get("shift", 3.0)

    model, backend = stack(Looks), CountingBackend()
    expected = model(rows())
    ce.apply(model, ce.Plan.regional(backend=backend, fullgraph=True))
    assert_close(model(rows()), expected)
    assert (len(backend.graphs), backend.calls) == (1, 3)
