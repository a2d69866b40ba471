"""A block gets a copy of another's trace only where that is right. Each model here would catch a wrong copy."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

import compile_explorer as ce
from tests.models import CountingBackend
from tests.runtime.blocks import Block, BranchesOnIndex, CountsItsCalls, gradients, rows

DEPTH = 4


class State:
    def __init__(self, first=None):
        self.first, self.scale, self.is_on = first, 1, False


SHARED = State()


def model_of(block_forward, model_forward=None, prepare=lambda layers: None, base=Block):
    def chain(self, x):
        x = x.cos()
        for layer in self.layers:
            x = layer(x)
        return x

    torch.manual_seed(0)
    block = type("Layer", (base,), {"forward": block_forward or base.forward})
    model = type("Model", (nn.Module,), {"forward": model_forward or chain})()
    model.layers = nn.ModuleList(block(index) for index in range(DEPTH))
    prepare(model.layers)
    return model


def each_layer(call, start=lambda x: None, end=lambda x, state: x):
    def forward(self, x):
        x = x.cos()
        state = start(x)
        for index, layer in enumerate(self.layers):
            x = call(layer, x, index, state)
        return end(x, state)

    return forward


def traced_alone(applied):
    notes = {path: " ".join(status.notes) for path, status in applied.status().items()}
    assert not [note for note in notes.values() if "Not linked" in note]
    return {path: note for path, note in notes.items() if "trace of its own" in note}


def appends(self, x, seen):
    seen.append(x.sum())
    return self.linear(x)


def sets_for_its_duration(self, x):
    SHARED.is_on = True
    x = self.linear(x) * (2 if SHARED.is_on else 3)
    SHARED.is_on = False
    return x


def writes_to_layer(layer, x, index, state):
    layer.index = index * 2
    return layer(x)


def writes_to_state(layer, x, index, state):
    state.scale = index
    return layer(x, state)


def writes_to_global(layer, x, index, state):
    SHARED.scale = index
    return layer(x)


def in_place(self, x):
    return x.mul_(self.linear.bias)


def through_cache(self, x, cache):
    x = self.linear(x)
    keys, _ = cache.update(x[None, None], x[None, None], self.index)
    return x + keys[0, 0].sum(0)


def past_the_cache(self, x, cache):
    return through_cache(self, x, cache) + cache.layers[0].keys[0, 0].mean(0)


def uneven_cache(x):
    cache = DynamicCache()
    for index in range(DEPTH):
        cache.update(*[x[None, None, : 1 + index // 2]] * 2, index)
    return cache


def with_cache(start):
    return each_layer(
        lambda layer, x, _, cache: layer(x, cache),
        start,
        lambda x, cache: (x, [c.keys for c in cache.layers]),
    )


def tie_first_two(layers):
    layers[1].linear.weight = layers[0].linear.weight


class Normed(Block):
    def __init__(self, index):
        super().__init__(index)
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x):
        return nn.functional.dropout(self.norm(self.linear(x)), 0.5)


def keeps_its_input(self, x):
    state = State(x)
    for layer in self.layers:
        x = layer(x, state)
    return x


def given_state(layer, x, index, state):
    return layer(x, state)


def skips_the_last_sine(self, x):
    for layer in self.layers:
        x = layer(x.cos()) if layer is self.layers[-1] else layer(x.sin())
    return x


COPIED = {
    "blocks that the model compares": lambda: model_of(None, skips_the_last_sine),
    "plain": lambda: model_of(None),
    "statistics and dropout": lambda: model_of(None, base=Normed),
    "tied weights": lambda: model_of(None, prepare=tie_first_two),
    "a write that is undone": lambda: model_of(sets_for_its_duration),
    "a cache that grows": lambda: model_of(through_cache, with_cache(lambda x: DynamicCache())),
    "a slice": lambda: model_of(None, lambda self, x: sum(layer(x.cos()) for layer in self.layers[1:])),
    "each block twice": lambda: model_of(None, each_layer(lambda layer, x, *_: layer(layer(x)))),
    "two results": lambda: model_of(
        lambda self, x: (self.linear(x), None, {"sum": x.sum()}),
        each_layer(lambda layer, x, *_: (out := layer(x))[0] + out[2]["sum"]),
    ),
}
NOT_COPIED = {
    "a branch on the index": lambda: model_of(None, base=BranchesOnIndex),
    "a write to itself": lambda: model_of(None, base=CountsItsCalls),
    "an index as argument": lambda: model_of(
        lambda self, x, index: self.linear(x) + index, each_layer(lambda layer, x, index, _: layer(x, index))
    ),
    "a constant tensor": lambda: model_of(
        lambda self, x, index: self.linear(x) + index.item(),
        each_layer(lambda layer, x, index, _: layer(x, torch.tensor(index))),
    ),
    "a list that it appends to": lambda: model_of(
        appends, each_layer(given_state, lambda x: [], lambda x, seen: (x, seen))
    ),
    "a write to the block": lambda: model_of(
        lambda self, x: self.linear(x) + self.index,
        each_layer(writes_to_layer),
        lambda layers: [setattr(layer, "index", 0) for layer in layers],
    ),
    "a write to an argument": lambda: model_of(
        lambda self, x, state: self.linear(x) + state.scale, each_layer(writes_to_state, State)
    ),
    "a write to a global": lambda: model_of(
        lambda self, x: self.linear(x) + SHARED.scale, each_layer(writes_to_global)
    ),
    "the first input kept elsewhere": lambda: model_of(
        lambda self, x, state: self.linear(x) + state.first, each_layer(given_state, State)
    ),
    "the model's input kept elsewhere": lambda: model_of(
        lambda self, x, state: self.linear(x) + state.first, keeps_its_input
    ),
    "Python's random numbers": lambda: model_of(lambda self, x: self.linear(x) + random.uniform(0, 1)),
    "a write to its input": lambda: model_of(in_place, each_layer(lambda layer, x, *_: layer(x + 1))),
    "a cache read directly": lambda: model_of(past_the_cache, with_cache(lambda x: DynamicCache())),
    "a cache of uneven lengths": lambda: model_of(through_cache, with_cache(uneven_cache)),
}


def step(model, x):
    torch.manual_seed(0)
    random.seed(0)
    output = model(x)
    (output[0] if isinstance(output, tuple) else output).sum().backward()
    counts = [getattr(layer, "calls", 0) for layer in model.layers]
    return output, x.grad, gradients(model), list(model.buffers()), counts


@pytest.mark.parametrize("name", [*COPIED, *NOT_COPIED])
def test_results_gradients_and_side_effects_are_eagers(name, monkeypatch):
    from compile_explorer.torch_private.linking.templates import Template

    copies, usual = [], Template.copy_for
    monkeypatch.setattr(Template, "copy_for", lambda *args: copies.append(None) or usual(*args))
    model = (COPIED | NOT_COPIED)[name]()
    twin, applied = copy.deepcopy(model), ce.apply(model, ce.Plan.linked(backend="eager"))
    assert_close(step(model, rows()), step(twin, rows()))
    assert not traced_alone(applied) or name in NOT_COPIED
    calls = sum(status.calls for status in applied.status().values())
    assert len(copies) == calls - 1 or name in NOT_COPIED


def test_blocks_that_are_traced_one_by_one_still_share_compiled_code_and_say_why():
    model, backend = NOT_COPIED["a write to itself"](), CountingBackend()
    applied = ce.apply(model, ce.Plan.linked(backend=backend))
    model(rows())
    assert len(backend.graphs) == 2
    assert [note.endswith("it writes to a Layer.") for note in traced_alone(applied).values()] == [True] * 3


def negate(module, inputs, output):
    return -output


class OtherLayer(DynamicLayer):
    def update(self, keys, values, *args, **kwargs):
        return super().update(keys * 2, values)


CHANGES = {
    "a hook inside": lambda layer: layer.linear.register_forward_hook(negate),
    "a hook": lambda layer: layer.register_forward_hook(negate),
    "another weight": lambda layer: setattr(layer.linear, "weight", nn.Parameter(torch.eye(8))),
    "other values": lambda layer: layer.linear.weight.data.mul_(2),
    "another layout": lambda layer: setattr(
        layer.linear.weight, "data", torch.arange(64.0).view(8, 8).t() / 64
    ),
    "no bias": lambda layer: setattr(layer.linear, "bias", None),
    "frozen": lambda layer: layer.requires_grad_(False),
    "another child": lambda layer: setattr(layer, "linear", nn.Tanh()),
    "a child's forward": lambda layer: setattr(layer.linear, "forward", torch.sin),
    "its forward": lambda layer: setattr(layer, "forward", lambda x, cache: x * 3),
    "its index in the cache": lambda layer: setattr(layer, "index", 0),
}


@pytest.mark.parametrize(
    ("change", "index"), [*((name, 2) for name in CHANGES), ("its index in the cache", 1)]
)
def test_a_change_to_a_block_that_was_never_traced_takes_effect(change, index):
    def start(x):
        cache = DynamicCache()
        cache.layers += [DynamicLayer(), DynamicLayer(), DynamicLayer(), OtherLayer()]
        return cache

    model = model_of(through_cache, with_cache(start))
    twin, applied = copy.deepcopy(model), ce.apply(model, ce.Plan.linked(backend="eager"))
    assert_close(step(model, rows()), step(twin, rows()))
    assert not traced_alone(applied)
    for each in (model, twin):
        CHANGES[change](each.layers[index])
    assert_close(step(model, rows()), step(twin, rows()))
    assert (applied.compilations == 1) == (change in ("another weight", "other values"))


@pytest.mark.parametrize(
    ("table", "unknown", "cause"),
    [
        ("_GUARDS", "TENSOR_MATCH", "a guard that is not known to be safe to copy (TENSOR_MATCH)"),
        ("_RECORDS", "input_source_to_var", "an effect that a copy would not repeat"),
        ("_TENSOR_PROPERTIES", "shape", "it reads .shape of a tensor"),
        ("_HIGHER_ORDER_OPERATORS", "tag_activation_checkpoint", "it calls tag_activation_checkpoint"),
    ],
)
def test_what_is_not_known_to_be_safe_is_traced_for_each_block(table, unknown, cause, monkeypatch):
    from compile_explorer.torch_private.linking import known

    def causes():
        model = model_of(lambda self, x: checkpoint(self.linear, x, use_reentrant=False) / x.shape[0])
        twin, applied = copy.deepcopy(model), ce.apply(model, ce.Plan.linked(backend="eager"))
        assert_close(step(model, rows()), step(twin, rows()))
        return [cause in note for note in traced_alone(applied).values()]

    assert causes() == []
    monkeypatch.setattr(known, table, getattr(known, table) - {unknown})
    assert causes() == [True] * 3
