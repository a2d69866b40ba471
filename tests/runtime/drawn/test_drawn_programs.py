"""Outputs, gradients, missing gradients and buffers are eager's, under regional and linked plans."""

import pytest
import torch

import compile_explorer as ce
from tests.runtime.drawn.comparing import campaign, check, eager_result
from tests.runtime.drawn.programs import INSIDE, Program

FORWARD, BACKWARD = (None,), ((0,),)
BREAK_THE_GRAPH = ("has a weight in a set", "is found by an unbound method")


def how_it_links(program, backend="eager"):
    expected = eager_result(program)
    assert expected, "eager refuses it"
    assert check(program, expected, ce.Plan.regional(backend=backend)) == "block by block"
    return check(program, expected, ce.Plan.linked(backend=backend))


@pytest.mark.slow
def test_drawn_programs():
    counts = campaign(range(10), "aot_eager")
    assert not counts["wrong"]
    assert counts["linked: linked"]
    assert counts["linked: linked, traced apart"]


@pytest.mark.parametrize(
    "line",
    [
        *(name for name in INSIDE if name.startswith(("is ", "has a "))),
        *(
            "equals a global",
            "finds its place",
            "counts itself",
            "uses a global weight",
            "uses the owner's weight",
        ),
    ],
)
@pytest.mark.parametrize("chosen", [0, 2])
def test_a_block_that_asks_which_object_it_has_gets_its_own_answer(line, chosen):
    how = how_it_links(Program((line,), chosen=chosen, losses=FORWARD))
    assert how.startswith("linked") or line in BREAK_THE_GRAPH


@pytest.mark.parametrize(
    ("line", "change"),
    [
        ("has tied weights", "ties two weights"),
        ("sums its weights", "ties two weights"),
        ("has one child twice", "has one child twice"),
        ("has the first one's settings", "shares its settings"),
        pytest.param(
            "tries an attribute",
            "marks a weight",
            marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo cannot trace it"),
        ),
        ("reads a weight's attribute", "marks a weight"),
        ("takes the sign of a zero", "negates a zero"),
        ("takes the sign of a zero in a tuple", "negates a zero"),
    ],
)
def test_a_later_block_that_differs_in_a_small_way_gets_its_own_graph(line, change):
    assert how_it_links(Program((line,), changes={change: 2}, chosen=3, losses=FORWARD)).startswith("linked")


@pytest.mark.parametrize(
    "program",
    [
        Program(("reads an attribute",), between=("sets an attribute",), losses=FORWARD),
        Program(("sets an attribute",), "one tensor", between=("reads an attribute",), losses=FORWARD),
    ],
)
def test_what_a_copy_would_miss_is_traced_for_each_block(program):
    assert how_it_links(program) == "linked, traced apart"


@pytest.mark.parametrize(
    "program", [Program(between=("hooks",), losses=BACKWARD), Program(("hooks its input",), losses=BACKWARD)]
)
def test_a_hook_on_a_tensor_between_blocks_makes_them_run_one_by_one(program):
    assert how_it_links(program, "aot_eager") == "block by block"


def test_each_block_advances_a_generator_that_the_model_has_made():
    assert how_it_links(Program(("advances an iterator",), losses=FORWARD)).startswith("linked")
