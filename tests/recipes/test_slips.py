"""Mistakes around a compile section, and files that would cost far more than their size."""

import tracemalloc

import pytest
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import FileError, RecipeError, SelectorError


@pytest.mark.parametrize(
    ("system", "text", "written", "meant"),
    [
        ("accelerate", "dynamo_confg:\n  dynamo_backend: eager", "dynamo_confg", "dynamo_config"),
        ("hyper-parallel", "train:\n  complie:\n    enabled: true", "train.complie", "compile"),
        ("ml-starter", "compile:\n  model: true", "compile", "compiler"),
        ("longlive", "torch_compiIe: true", "torch_compiIe", "torch_compile"),
        ("nemo", "Compile:\n  enabled: true", "Compile", "compile"),
        ("nemo", "jti:\n  profile: true", "jti", "jit"),
    ],
)
def test_a_section_one_typo_away_is_named(system, text, written, meant):
    with pytest.warns(ce.ExplorerWarning, match=f"It has '{written}'. Is that meant to be '{meant}'"):
        assert ce.recipes.loads(text, system) == ce.Plan()


def test_a_misspelt_section_is_named_although_the_environment_gives_a_plan(monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "eager")
    with pytest.warns(ce.ExplorerWarning, match="It has 'dynamo_confg'"):
        assert ce.recipes.loads("dynamo_confg: {dynamo_use_fullgraph: true}", "accelerate").rules


@pytest.mark.parametrize(
    ("system", "text", "key"),
    [
        (
            "accelerate",
            "dynamo_config:\n  dynamo_backend: eager\ndynamo_use_dynamic: true",
            "dynamo_use_dynamic",
        ),
        ("hyper-parallel", "train:\n  compile:\n    backend: eager\n  fullgraph: true", "fullgraph"),
        ("ml-starter", "compiler:\nmodel: true", "model"),
        ("nemo", "compile:\n  enabled: true\nmode: max-autotune", "mode"),
        ("nemo", "jit:\n  module_selector: a\nkwargs:\n  dynamic: true", "kwargs"),
    ],
)
def test_a_key_that_has_lost_its_indent_is_named(system, text, key):
    with pytest.warns(ce.ExplorerWarning, match=f"'{key}' stands beside .* indent it"):
        ce.recipes.loads(text, system)


def test_nemos_selector_without_its_indent_is_named():
    with pytest.raises(RecipeError, match="'module_selector' stands beside 'jit'"):
        ce.recipes.loads("jit:\n  profile: true\nmodule_selector: layers.*", "nemo")


def test_a_training_runs_own_keys_are_not_taken_for_those():
    assert ce.recipes.loads("mode: train\nbackend: nccl\ncompile: {enabled: true}", "nemo").rules
    assert ce.recipes.loads("model: {width: 8}\ncompiler: {func: true}", "ml-starter").function_settings


@pytest.mark.parametrize(
    "text",
    [
        'a: !!int ""',
        "? !!python/tuple [[a]]\n: 1",
        "dynamo_config: {dynamo_backend: 0x" + "f" * 10_000 + "}",
        "a: " + "1:" * 100_000 + "1",
        "a: " + "1:" * 400 + "1.5",
        "- &s " + "x" * 100_000 + "\n" + "- *s\n" * 1000,
        "dynamo_config: {dynamo_backend: !" + "t" * 100_000 + " 1}",
    ],
    ids=lambda text: text[:24],
)
def test_odd_yaml_gets_a_short_error_of_our_own(text):
    with pytest.raises((FileError, RecipeError)) as caught:
        ce.recipes.loads(text, "accelerate")
    assert len(str(caught.value)) < 1000


def test_a_message_does_not_write_out_the_value_that_it_quotes():
    config = ["x" * 10_000] * 10_000
    tracemalloc.start()
    try:
        with pytest.raises(RecipeError, match="Expected keys and values"):
            ce.recipes.load(config, "accelerate")
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_long_selector_is_refused_by_its_length():
    model = nn.Sequential(nn.ReLU())
    for selector in ("0[" + " " * 6000 + "x]", ["x" * 6000], ",".join(f"*{n}" for n in range(3000))):
        with pytest.raises(SelectorError, match="the limit is 2,000"):
            ce.select(model, selector)
    with pytest.raises(RecipeError, match="no regular expression"):
        ce.recipes.load({"module_selector": "(" * 1500 + "*"}, "nemo", model)
