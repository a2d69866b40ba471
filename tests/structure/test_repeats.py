import pytest
from hypothesis import given
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import compile_explorer as ce
from tests.models import build
from tests.shapes import Block, OtherBlock, linear, models, skeleton, with_checkpoints, with_lora


def numbered(parent, count):
    return [f"{parent}.{index}" for index in range(count)]


def groups(model):
    return [list(group.paths) for group in ce.find_repeats(model)]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama", numbered("model.layers", 12)),
        ("mixtral", numbered("model.layers", 12)),
        ("gpt2", numbered("transformer.h", 12)),
        ("bert", numbered("bert.encoder.layer", 12)),
        ("t5", numbered("encoder.block", 10) + numbered("decoder.block", 10)),
        (
            "resnet",
            [
                path
                for stage, depth in enumerate([3, 4, 6, 3])
                for path in numbered(f"resnet.encoder.stages.{stage}.layers", depth)
            ],
        ),
    ],
)
def test_repeated_blocks_of_real_architectures(name, expected):
    assert ce.select(skeleton(name), "@repeated") == expected


def test_groups_come_largest_first_with_their_variants():
    model = skeleton("t5")
    decoder, encoder = ce.find_repeats(model)
    assert (decoder.parent, decoder.class_name, encoder.parent) == (
        "decoder.block",
        "T5Block",
        "encoder.block",
    )
    assert decoder.parameters == sum(p.numel() for p in model.decoder.block.parameters())
    # Only the first block has a relative position bias.
    assert encoder.variants == (encoder.paths[:1], encoder.paths[1:])


def test_parameter_shapes_make_variants():
    [group] = ce.find_repeats(nn.Sequential(linear(2), linear(3), linear(2)))
    assert group.variants == (("0", "2"), ("1",))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (
            Block(x=nn.ModuleList([Block(), OtherBlock(), Block(), OtherBlock()])),
            [["x.0", "x.2"], ["x.1", "x.3"]],
        ),
        (nn.Sequential(linear(), nn.ReLU(), linear()), [["0", "2"]]),
        (Block(heads=nn.ModuleDict({"en": linear(), "de": linear()})), [["heads.en", "heads.de"]]),
        (Block(block1=Block(a=linear()), block2=Block(a=linear())), [["block1", "block2"]]),
        (Block(up1=Block(a=linear()), down1=Block(a=linear())), []),
        (Block(encoder=Block(a=linear()), decoder=Block(a=linear())), []),
        (Block(fc1=linear(), fc2=linear()), []),
        (Block(fc1=weight_norm(linear()), fc2=weight_norm(linear())), []),
        (nn.Sequential(weight_norm(linear()), linear()), [["0", "1"]]),
        (Block(layers=nn.ModuleList([linear()])), []),
    ],
)
def test_what_is_a_group(model, expected):
    assert groups(model) == expected


def test_adapters_neither_make_nor_break_a_group():
    model = with_lora(
        Block(fc1=linear(), fc2=linear(), mlp=nn.Sequential(linear(), linear())), ["fc1", "fc2", "0"]
    )
    model.add_adapter("second", model.peft_config["default"])
    assert groups(model) == [numbered("base_model.model.mlp", 2)]


def test_checkpoint_wrappers_keep_the_group():
    model = with_checkpoints(build("llama", num_hidden_layers=3))
    model.model.layers[0] = model.model.layers[0]._checkpoint_wrapped_module
    [group] = ce.find_repeats(model)
    assert (group.class_name, group.variants) == ("LlamaDecoderLayer", (tuple(numbered("model.layers", 3)),))


def test_alike_stages_are_taken_whole_and_unalike_ones_by_their_inner_groups():
    def stages(*depths):
        return nn.Sequential(*(nn.Sequential(*(linear() for _ in range(depth))) for depth in depths))

    assert ce.select(stages(2, 2), "@repeated") == ["0", "1"]
    assert ce.select(stages(2, 3), "@repeated") == numbered("0", 2) + numbered("1", 3)


def test_a_block_that_is_used_several_times_is_counted_once():
    model = Block(layers=nn.ModuleList([linear(2)] * 3))
    assert ce.select(model, "@repeated") == ["layers.0"]
    assert ce.find_repeats(model)[0].parameters == 6


def test_without_repeats_the_rest_is_the_whole_model():
    model = Block(fc=linear())
    assert (ce.select(model, "@repeated"), ce.select(model, "@rest")) == ([], [""])


@given(models)
def test_repeated_and_rest_cover_each_leaf_once(model):
    parts = ce.select(model, "@repeated") + ce.select(model, "@rest")
    for leaf in (module for module in model.modules() if not list(module.children())):
        assert sum(leaf in list(model.get_submodule(part).modules()) for part in parts) == 1


@given(models)
def test_a_group_is_siblings_of_one_class_split_into_variants(model):
    found = ce.find_repeats(model)
    assert [group.parameters for group in found] == sorted((g.parameters for g in found), reverse=True)
    assert set(ce.select(model, "@repeated")) <= {path for group in found for path in group.paths}
    for group in found:
        assert len(group.paths) > 1
        assert {type(model.get_submodule(path)).__name__ for path in group.paths} == {group.class_name}
        assert {path.rpartition(".")[0] for path in group.paths} == {group.parent}
        assert sorted(path for variant in group.variants for path in variant) == sorted(group.paths)
        for variant in group.variants:
            assert len({repr(model.get_submodule(path)) for path in variant}) == 1
