import pytest
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import SelectorError
from tests.shapes import Block, OtherBlock, linear, skeleton


def declaring(answer):
    model = Block(layers=nn.ModuleList([linear()]), tower=nn.ModuleList([linear(), linear()]))
    model.get_compile_layers = lambda: answer(model)
    return model


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (lambda m: m.tower, ["tower.0", "tower.1"]),
        (lambda m: [m.tower[1], m.tower[0]], ["tower.0", "tower.1"]),
        (lambda m: (layer for layer in m.tower[1:]), ["tower.1"]),
        (lambda m: [("not its real name", m.tower[0])], ["tower.0"]),
        (lambda m: [], ["layers.0"]),
        (lambda m: None, ["layers.0"]),
    ],
)
def test_the_models_own_answer_comes_first_and_an_empty_one_goes_on(answer, expected):
    assert ce.select(declaring(answer), "@layers") == expected


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda m: [m.tower[0], "tower.1"], "Entry 1 .* is a str"),
        (lambda m: [("name", 3)], "Entry 0 .* is a int"),
        (lambda m: [m.tower[0], m.tower[1], linear()], "Entry 2 .* no part of the model"),
        (lambda m: "tower", "returned a str"),
        (lambda m: 3, "returned a int"),
    ],
)
def test_a_wrong_answer_is_an_error(answer, message):
    with pytest.raises(SelectorError, match=message):
        ce.select(declaring(answer), "@layers")


def test_the_ways_of_declaring_are_tried_in_order():
    model = Block(
        layers=nn.ModuleList([linear()]),
        model=Block(layers=nn.ModuleList([linear()])),
        outer=OtherBlock(inner=OtherBlock()),
        act=nn.ReLU(),
    )
    model._repeated_blocks, model._no_split_modules = ["OtherBlock"], ["ReLU"]
    for declaration, expected in [
        ("layers", "layers.0"),
        ("model", "model.layers.0"),
        ("_repeated_blocks", "outer"),
        ("_no_split_modules", "act"),
    ]:
        assert ce.select(model, "@layers") == [expected]
        delattr(model, declaration)
    with pytest.raises(SelectorError, match=r"declares no layers.*get_compile_layers"):
        ce.select(model, "@layers")


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_transformers_models_declare_their_blocks_by_class(name):
    model = skeleton(name)
    assert ce.select(model, "@layers") == ce.select(model, ":GPT2Block, :T5Block") != []
