"""One graph for a stack with a KV cache, and eager's tokens."""

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import compile_explorer as ce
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


def test_a_cache_that_grows_its_layers_on_demand_is_shared_too():
    model, backend = build("llama", num_hidden_layers=4), CountingBackend()
    expected = generate(model, past_key_values=transformers.DynamicCache())
    applied = ce.apply(model, ce.Plan().compile("**.self_attn", backend=backend))
    assert_close(generate(model, past_key_values=transformers.DynamicCache()), expected)
    assert states(applied) == {"compiled": 1, "reused": 3}
    assert (len(backend.graphs), backend.calls) == (3, 4 * NEW_TOKENS)


def test_a_subclass_of_the_cache_is_passed_through_untouched():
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
