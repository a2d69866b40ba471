from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import SelectorError
from tests.models import build
from tests.shapes import Block, linear, models, skeleton, with_checkpoints, with_lora


def layers(*indices, below=""):
    return [f"model.layers.{index}{below}" for index in indices or range(12)]


NORMS = [f"{layer}.{name}_layernorm" for layer in layers() for name in ("input", "post_attention")]
TABLE = {
    "": [""],
    "@root": [""],
    "model.layers.3": layers(3),
    "model.layers.*.mlp": layers(below=".mlp"),
    "model.layers.?": layers(*range(10)),
    "model.layers.*1": layers(1, 11),
    "lm*": ["lm_head"],
    "*.mlp": [],
    "**.mlp": layers(below=".mlp"),
    "**.lm_head": ["lm_head"],
    "model.layers[:4]": layers(0, 1, 2, 3),
    "model.layers[-1]": layers(11),
    "model.layers[-2].mlp": layers(10, below=".mlp"),
    "model.layers[::2]": layers(0, 2, 4, 6, 8, 10),
    "model.layers[::-5]": layers(1, 6, 11),
    "model.layers[ 3 ]": layers(3),
    "model.layers[12]": [],
    "[-1]": ["lm_head"],
    ":LlamaMLP": layers(below=".mlp"),
    ":LlamaForCausalLM": [""],
    ":MLP": [],
    "model.**:*Norm": [*NORMS, "model.norm"],
    "model.*:*Norm": ["model.norm"],
    "@repeated": layers(),
    "@repeated.mlp": layers(below=".mlp"),
    "@layers": layers(),
    "@rest": ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"],
    " lm_head , model.norm ": ["model.norm", "lm_head"],
    "! model.layers[1:], @repeated": layers(0),
    "model._orig_mod.norm": ["model.norm"],
}


@pytest.fixture(scope="module")
def llama():
    return skeleton("llama")


@pytest.mark.parametrize(("selector", "expected"), TABLE.items())
def test_the_selector_table(llama, selector, expected):
    assert ce.select(llama, selector) == expected


def test_paths_ignore_compile_wrappers():
    model = skeleton("llama")
    model.model.layers[3] = torch.compile(model.model.layers[3], backend="eager")
    model = torch.compile(model, backend="eager")
    assert {selector: ce.select(model, selector) for selector in TABLE} == TABLE


def test_selectors_for_the_bare_model_give_real_paths_inside_peft():
    model = with_lora(build("llama"))
    for selector in TABLE.keys() - {"[-1]"}:  # That one matches from the wrapper.
        assert ce.select(model, selector) == [f"base_model.model.{p}".rstrip(".") for p in TABLE[selector]]
    assert ce.select(model, "base_model.model.model.layers[0]") == ["base_model.model.model.layers.0"]


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("model.layers.*.mlp", layers(0, 1, below="._checkpoint_wrapped_module.mlp")),
        ("model.layers.0[0]", layers(0, below="._checkpoint_wrapped_module.self_attn")),
        ("model.layers.0._checkpoint_wrapped_module.ml?", layers(0, below="._checkpoint_wrapped_module.mlp")),
        ("@repeated", layers(0, 1)),
        (":LlamaDecoderLayer, !model.layers.0", layers(1, below="._checkpoint_wrapped_module")),
        ("@repeated, !:LlamaDecoderLayer", []),
    ],
)
def test_selectors_see_through_checkpoint_wrappers(selector, expected):
    assert ce.select(with_checkpoints(skeleton("llama", num_hidden_layers=2)), selector) == expected


def test_an_alias_is_reported_under_its_first_path():
    model = Block(first=Block(fc=linear()))
    model.second = model.first
    assert ce.select(model, "second.fc") == ce.select(model, "*.fc") == ["first.fc"]


@pytest.mark.parametrize("name", ["a,b", "x[0]", "*", "**", "@rest", "!n", "k:v", " pad ", "a.b", "a'\"b"])
def test_a_list_holds_literal_paths(name):
    assert ce.select(Block({name: Block(fc=linear()), "other": linear()}), [f"{name}.fc"]) == [f"{name}.fc"]


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("model.layer.3", "Nearest: 'model.layers.3'"),
        ("model.layers.3.mpl", "Nearest: 'model.layers.3.mlp'"),
        ("layers.3", "Nearest: 'model.layers.3'"),
        ("model.layers.12", "no module 'model.layers.12'"),
        ("@repeated, !modle", "Nearest: 'model'"),
        (["model.*"], "no module 'model.\\*'"),
        ("@repeat", "Nearest: '@repeated'"),
        ("model.layers[", "brackets"),
        ("model.layers[a]", "no index or slice"),
        ("model.layers[]", "no index or slice"),
        ("model.layers[::0]", "step of 0"),
        ("model.a**", "stand alone"),
        ("model..*", "neither a name nor a position"),
        ("model:", "class name"),
        ("lm_head,", "empty term"),
        ("!", "something to exclude"),
        (None, "a string or a list"),
        ([0], "a string or a list"),
    ],
)
def test_mistakes_are_named(llama, selector, message):
    with pytest.raises(SelectorError, match=message):
        ce.select(llama, selector)


@given(models, st.data())
def test_every_path_selects_itself(model, data):
    paths = [path for path, _ in model.named_modules()]
    chosen = data.draw(st.lists(st.sampled_from(paths), min_size=1))
    expected = [path for path in paths if path in chosen]
    assert ce.select(model, chosen) == ce.select(model, ", ".join(p or "@root" for p in chosen)) == expected
    assert ce.select(model, "**") == paths


@given(st.slices(6))
def test_positions_are_pythons(positions):
    text = ":".join("" if n is None else str(n) for n in (positions.start, positions.stop, positions.step))
    assert ce.select(nn.Sequential(*(nn.ReLU() for _ in range(6))), f"[{text}]") == sorted(
        "012345"[positions]
    )


patterns = st.sampled_from(["*", "**.a*", "*.*", ":Linear", "**:*Block", "**[0]", "@repeated", "@rest", "b?"])


@given(models, patterns, patterns, patterns)
def test_terms_are_united_and_then_excluded(model, a, b, c):
    def matches(selector):
        return set(ce.select(model, selector))

    assert matches(f"{a}, {b}, !{c}") == matches(f"!{c},{b},{a}") == (matches(a) | matches(b)) - matches(c)


@given(
    st.lists(st.sampled_from([*"a.*?[]:,!@- 01\n\\", "**", "@root", "_orig_mod"]), max_size=8).map("".join)
)
def test_any_text_gives_real_paths_or_a_selector_error(text):
    model = Block(a=nn.Sequential(linear(), linear()))
    with suppress(SelectorError):
        assert set(ce.select(model, text)) <= set(dict(model.named_modules()))
