"""One graph for a stack with a KV cache, and eager's tokens."""

import gc
import weakref
from types import MethodType

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from transformers.cache_utils import DynamicLayer

import compile_explorer as ce
from benchmarks.sweep import causal_models
from tests.models import CountingBackend, build, tokens
from tests.runtime.blocks import states

NEW_TOKENS = 4
pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def generate(model, length=6, **options):
    output = model.generate(
        tokens(length),
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        disable_compile=True,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return output.sequences, output.logits


@pytest.mark.parametrize(("name", "graphs"), [("llama", 1), ("gpt2", 1), ("gemma2", 2)])
def test_twelve_layers_with_the_default_cache_run_one_graph_for_each_kind(name, graphs):
    model, backend = build(name), CountingBackend()
    expected = model(tokens())
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    output = model(tokens())
    assert (len(backend.graphs), backend.calls) == (graphs, 12)
    assert states(applied) == {"compiled": graphs, "reused": 12 - graphs}
    assert_close(output.logits, expected.logits)
    assert type(output.past_key_values) is transformers.DynamicCache
    assert_close(
        [layer.keys for layer in output.past_key_values.layers],
        [layer.keys for layer in expected.past_key_values.layers],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "builders"),
    [
        ("llama", {}, 1),
        ("llama", {"num_beams": 3}, 1),
        ("llama", {"cache_implementation": "static"}, 1),
        ("gemma2", {}, 2),
        ("gemma2", {"cache_implementation": "static"}, 2),
        # T5's first block in each stack has a position bias that the others lack.
        ("t5", {}, 4),
        ("t5", {"num_beams": 2}, 4),
    ],
    ids=str,
)
def test_generate_gives_eagers_tokens_for_two_prompts_and_only_one_block_of_each_kind_compiles(
    name, options, builders
):
    depth = {"num_layers": 4} if name == "t5" else {"num_hidden_layers": 4}
    model, backend = build(name, **depth), CountingBackend()
    expected = [generate(model, length, **options) for length in (6, 11)]
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    assert_close([generate(model, length, **options) for length in (6, 11)], expected)
    assert backend.calls == 2 * (4 * NEW_TOKENS + (4 if name == "t5" else 0))
    assert states(applied) == {"compiled": builders, "reused": len(applied.status()) - builders}
    assert sum(status.graphs_built for status in applied.status().values()) == len(backend.graphs)


@pytest.mark.parametrize("name", ["mamba2", "falcon_h1"])
@torch.no_grad()
def test_layers_with_a_recurrent_state_share_one_graph(name):
    model = causal_models.build(name)
    applied = ce.apply(model, ce.Plan.regional(backend="eager"))
    model(tokens())
    assert states(applied) == {"compiled": 1, "reused": 3}


@torch.no_grad()
def test_a_sliding_windows_count_of_tokens_costs_no_graph_for_each_token():
    model = build("gemma2", num_hidden_layers=2)
    applied = ce.apply(model, ce.Plan.regional(backend="eager"))
    model.generate(tokens(), min_new_tokens=16, max_new_tokens=16)
    assert [status.eager_calls for status in applied.status().values()] == [0, 0]


def test_a_cache_that_grows_its_layers_on_demand_is_shared_too():
    model, backend = build("llama", num_hidden_layers=4), CountingBackend()
    expected = generate(model, past_key_values=transformers.DynamicCache())
    applied = ce.apply(model, ce.Plan().compile("**.self_attn", backend=backend))
    assert_close(generate(model, past_key_values=transformers.DynamicCache()), expected)
    assert states(applied) == {"compiled": 1, "reused": 3}
    assert (len(backend.graphs), backend.calls) == (3, 4 * NEW_TOKENS)


def test_a_subclass_of_the_cache_that_computes_with_the_index_gets_a_graph_for_each():
    class Halves(transformers.DynamicCache):
        def update(self, keys, values, layer_idx, *args, **kwargs):
            return super().update(keys, values / (layer_idx + 1), layer_idx, *args, **kwargs)

    model, backend = build("llama", num_hidden_layers=3), CountingBackend()
    expected = model(tokens(), past_key_values=Halves(config=model.config)).logits
    ce.apply(model, ce.Plan.regional(backend=backend))
    assert_close(model(tokens(), past_key_values=Halves(config=model.config)).logits, expected)
    assert (len(backend.graphs), backend.calls) == (3, 3)


HABITS = {
    "scales by its index": lambda block, cache: block.layer_idx,
    "reads the layer before": lambda block, cache: cache.layers[max(block.layer_idx - 1, 0)].keys.sum(),
    "reads the first layer": lambda block, cache: cache.layers[0].keys.sum() + cache.get_seq_length(),
    "reads a layer by another attribute": lambda block, cache: cache.layers[block.source].keys.sum(),
    "counts the layers": lambda block, cache: len(cache),
    "writes on the cache": lambda block, cache: (
        setattr(cache, "mark", getattr(cache, "mark", 0.5) * 3) or cache.mark
    ),
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_block_that_reaches_beyond_its_own_layer_stays_right(habit):
    extra = HABITS[habit]

    class Reaches(nn.Module):
        def __init__(self, index):
            super().__init__()
            self.layer_idx, self.source = index, 0

        def forward(self, x, cache):
            keys, _ = cache.update(x, x, self.layer_idx)
            return keys.sin() + extra(self, cache), cache

    def run(blocks):
        x, given = torch.ones(1, 1, 2, 2), transformers.DynamicCache()
        for block in blocks:
            x, returned = block(x, given)
            assert returned is given
        return x, getattr(given, "mark", 0.0), [layer.keys for layer in given.layers]

    blocks, backend = nn.ModuleList(map(Reaches, range(4))), CountingBackend()
    expected = run(blocks)
    ce.apply(blocks, ce.Plan.regional(backend=backend, fullgraph=True))
    assert_close(run(blocks), expected)
    assert backend.calls == 4


class Cached(nn.Module):
    """A block that does `habit(block, cache, x)` and nothing else."""

    def __init__(self, index, habit):
        super().__init__()
        self.layer_idx, self.source, self.habit = index, index // 2, habit

    def forward(self, x, cache):
        return self.habit(self, cache, x)


def update(block, cache, x):
    return cache.update(x, x + 1, block.layer_idx)[1].sum(-2, keepdim=True).sin()


def assigns_its_layer(block, cache, x):
    x = update(block, cache, x)
    cache.layers[block.layer_idx] = layer = DynamicLayer()
    layer.update(x * 2, x * 3)
    return x + cache.layers[block.layer_idx].keys


def reverses_the_layers(block, cache, x):
    x = update(block, cache, x)
    cache.layers.reverse()
    return x + cache.get_seq_length(block.layer_idx)


def replaces_the_list(block, cache, x):
    x = update(block, cache, x)
    cache.layers = [*cache.layers]
    return update(block, cache, x)


def keeps_its_layer_on_the_cache(block, cache, x):
    """Under a second name, the first block's layer is the own layer of that block alone."""
    x = update(block, cache, x)
    if not hasattr(cache, "first"):
        cache.first = cache.layers[block.layer_idx]
    return x + cache.first.get_seq_length()


def returns_it_in_a_dict(block, cache, x):
    block.kept = cache
    return {"x": update(block, cache, x), "cache": cache}


def breaks_between(block, cache, x):
    x = update(block, cache, x) + cache.get_seq_length(block.layer_idx)
    torch._dynamo.graph_break()
    return update(block, cache, x)


def breaks_inside_an_append(block, cache, x):
    cache.layers.append(torch._dynamo.graph_break() or DynamicLayer())
    return update(block, cache, x)


def flags_itself(block, cache, x):
    was_flagged = cache.flags.get(block.layer_idx, False)
    cache.flags[block.layer_idx] = not was_flagged
    return update(block, cache, x) + (1 if was_flagged else 2) + (3 if block.source in cache.flags else 4)


def then(habit):
    return lambda block, cache, x: update(block, cache, x) + habit(block, cache)


def first(habit):
    return lambda block, cache, x: habit(block, cache) + update(block, cache, x)


ANY_HABITS = {
    "asks for the length first": first(lambda block, cache: 10 * (len(cache) <= block.layer_idx)),
    "asks for the length afterwards": then(lambda block, cache: len(cache.layers)),
    "asks for its own length first": first(lambda block, cache: cache.get_seq_length(block.layer_idx)),
    "asks for the first layer's length": then(lambda block, cache: cache.get_seq_length()),
    "asks for the type": then(lambda block, cache: int(type(cache) is transformers.DynamicCache)),
    "asks for the list's type": then(lambda block, cache: int(type(cache.layers) is list)),
    "reads the last layer": then(lambda block, cache: cache.layers[-1].get_seq_length()),
    "reads a slice": then(
        lambda block, cache: sum(x.get_seq_length() for x in cache.layers[: block.layer_idx])
    ),
    "reads every layer": then(lambda block, cache: sum(layer.get_seq_length() for layer in cache.layers)),
    "reads another block's layer": then(lambda block, cache: cache.layers[block.source].values.sum()),
    "reads by another module's layer_idx": then(
        lambda block, cache: cache.layers[block.other.layer_idx].values.sum()
    ),
    **{
        habit.__name__.replace("_", " "): habit
        for habit in (
            *(assigns_its_layer, reverses_the_layers, replaces_the_list, keeps_its_layer_on_the_cache),
            *(returns_it_in_a_dict, breaks_between, breaks_inside_an_append, flags_itself),
        )
    },
}
CACHES = {
    "growing": transformers.DynamicCache,
    "laid out": lambda: transformers.DynamicCache(config=transformers.LlamaConfig(num_hidden_layers=4)),
}


def cached_blocks(habit):
    blocks = nn.ModuleList(Cached(index, habit) for index in range(4))
    for block in blocks:
        block.other = Cached(block.source, None)
    return blocks


def run_steps(blocks, cache, steps=3):
    """Every output, and all that the cache holds afterwards."""
    cache.flags, outputs = {}, []
    for step in range(steps):
        x = torch.full((1, 1, 1, 2), step + 1.0)
        for block in blocks:
            if isinstance(x := block(x, cache), dict):
                assert x["cache"] is block.kept is cache
                x = x["x"]
            outputs.append(x)
    held = [(layer.keys, layer.values) for layer in cache.layers if layer.is_initialized]
    return outputs, held, len(cache), cache.flags


def beside_eager(habit, new_cache, **settings):
    blocks, backend = cached_blocks(habit), CountingBackend()
    applied = ce.apply(blocks, ce.Plan.regional(backend=backend, recompile_limit=32, **settings))
    # The second round meets graphs that other blocks have built since.
    for _ in range(2):
        assert_close(run_steps(blocks, new_cache()), run_steps(cached_blocks(habit), new_cache()))
    assert all(status.ran_compiled and not status.eager_calls for status in applied.status().values())
    assert not any("is off" in note for status in applied.status().values() for note in status.notes)
    return applied


@pytest.mark.slow
@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("habit", ANY_HABITS)
def test_whatever_a_block_does_with_its_cache_gives_eagers_result(habit, cache):
    beside_eager(ANY_HABITS[habit], CACHES[cache])


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize(
    "habit", ["asks for its own length first", "assigns its layer", "returns it in a dict"]
)
def test_blocks_that_keep_to_their_own_layer_share_their_graphs(habit, cache):
    assert states(beside_eager(ANY_HABITS[habit], CACHES[cache])) == {"compiled": 1, "reused": 3}


def test_where_the_view_does_not_apply_the_status_gives_the_line():
    [note] = beside_eager(reverses_the_layers, CACHES["laid out"]).status()["3"].notes
    line = reverses_the_layers.__code__.co_firstlineno + 2
    assert f"cache's layers as a whole at {__file__}:{line}" in note


@pytest.mark.parametrize("when", ["before the plan", "after a step"])
@pytest.mark.parametrize("where", ["class", "instance"])
def test_a_patched_method_is_told_each_blocks_own_index(where, when, monkeypatch):
    usual, blocks = transformers.DynamicCache.update, cached_blocks(update)

    def compresses(cache, keys, values, layer_idx):
        return usual(cache, keys, values / (layer_idx + 1), layer_idx)

    def new_cache():
        cache = CACHES["laid out"]()
        if where == "instance":
            cache.update = MethodType(compresses, cache)
        return cache

    ce.apply(blocks, ce.Plan.regional(backend="eager", recompile_limit=32))
    if when == "after a step":
        run_steps(blocks, CACHES["laid out"]())
    if where == "class":
        monkeypatch.setattr(transformers.DynamicCache, "update", compresses)
    assert_close(run_steps(blocks, new_cache()), run_steps(cached_blocks(update), new_cache()))


def test_a_filter_that_drops_guards_on_globals_keeps_those_on_the_cache():
    options = {"guard_filter_fn": torch.compiler.skip_guard_on_globals_unsafe}
    assert states(beside_eager(update, CACHES["laid out"], options=options)) == {"compiled": 1, "reused": 3}


def test_a_recompile_for_a_longer_cache_names_the_cache():
    causes = [each.cause for each in beside_eager(update, CACHES["laid out"]).status()["0"].recompiles]
    assert causes[-1] == "the size of cache.layers[i].keys in dimension 2 changed from 1 to 2"


def test_a_call_keeps_no_part_of_the_cache_alive():
    blocks, cache = cached_blocks(update), CACHES["laid out"]()
    ce.apply(blocks, ce.Plan.regional(backend="eager"))
    run_steps(blocks, cache)
    layers = list(map(weakref.ref, cache.layers))
    del cache
    gc.collect()
    assert [layer() for layer in layers] == [None] * 4
