import json
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import compile_explorer as ce
from compile_explorer.errors import FileError, PlanError, SelectorError
from compile_explorer.plans.file_format import SavedPlan
from tests.shapes import skeleton

VERSION = SavedPlan.VERSION
SAMPLES = Path(__file__).parent / "samples"
TEXT = (SAMPLES / "version_1.json").read_text()
PLAN = (
    ce.Plan.regional(
        backend="inductor",
        mode="max-autotune-no-cudagraphs",
        fullgraph=True,
        dynamic=False,
        recompile_limit=16,
        on_error="raise",
    )
    .compile("model.layers[-1]", backend="thunder", nvtx=True)
    .compile(["lm_head", "model.norm"], options={"epilogue_fusion": False, "tiles": (16, 32)})
    .eager("model.layers.0.self_attn")
    .compile_functions(mode="reduce-overhead")
)

_text = st.text(max_size=6) | st.sampled_from(
    ["$python", "true", "Off", "1", "n", "// a", "/* a", "a'\"b\\", "@ROOT"]
)
_scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | _text | st.binary(max_size=3)
)
_values = st.recursive(
    _scalars | st.sets(st.integers(), max_size=2),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.tuples(inner)
        | st.dictionaries(_text | st.integers(), inner, max_size=2)
    ),
    max_leaves=4,
)
_common = {
    "backend": st.sampled_from(["auto", "Inductor", "thunder"]) | _text,
    "fullgraph": st.booleans(),
    "dynamic": st.none() | st.booleans(),
    "nvtx": st.booleans(),
    "recompile_limit": st.integers(1, 1000),
    "on_error": st.sampled_from(["fallback", "raise"]),
}
_settings = st.fixed_dictionaries({}, optional=_common | {"mode": _text}) | st.fixed_dictionaries(
    {"options": st.dictionaries(_text, _values, max_size=3)}, optional=_common
)
_selectors = st.lists(_text, max_size=3) | st.sampled_from(
    ["", "@root", "@repeated", "@repeated, !@layers[0]", "**.mlp", ":*Norm", "a.@B", "a'\"b"]
)


@st.composite
def plans(draw):
    plan = ce.Plan()
    for selector, settings in draw(st.lists(st.tuples(_selectors, st.none() | _settings), max_size=4)):
        plan = plan.eager(selector) if settings is None else plan.compile(selector, **settings)
    return plan.compile_functions(**draw(_settings)) if draw(st.booleans()) else plan


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("plans") / "plan.json"


def load_text(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return ce.Plan.load(path)


@given(plan=plans())
def test_every_plan_survives_saving_and_loading(path, plan):
    plan.save(path)
    loaded = ce.Plan.load(path)
    assert (loaded, repr(loaded)) == (plan, repr(plan))


@given(plan=plans())
def test_repr_is_the_python_that_builds_the_plan(plan):
    assert eval(repr(plan), {"ce": ce}) == plan


def test_repr_reads_as_one_would_write_it():
    assert repr(ce.Plan()) == "ce.Plan()"
    assert repr(ce.Plan.full(backend=print).eager("a")) == 'ce.Plan.full(backend=print).eager("a")'
    assert repr(PLAN).splitlines()[2] == '    .compile("model.layers[-1]", backend="thunder", nvtx=True)'


def test_each_format_version_has_a_sample_that_loads(path):
    plans = {1: PLAN, 2: ce.Plan().compile("unet.@repeated", dynamic={"hidden_states": [0, 1]})}
    plans[3] = ce.Plan.regional(dynamo={"capture_scalar_outputs": True})
    for version in range(1, VERSION + 1):
        assert ce.Plan.load(SAMPLES / f"version_{version}.json") == plans[version]
    plans[VERSION].save(path)
    assert path.read_text() == (SAMPLES / f"version_{VERSION}.json").read_text()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT,
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("inductor", "Inductor")
        .replace("max-auto", "MAX-AUTO")
        .replace("@repeated", "@Repeated"),
        TEXT.replace("true", '"TRUE"').replace("false", '"no"').replace(": 16", ': "16"'),
        "/* ours */\n" + TEXT.replace(",\n", ", // why\n"),
        TEXT.replace('"eager": true', '"eager": true,'),
    ],
    ids=["byte-order mark", "UTF-16", "CRLF", "letter case", "quoted", "comments", "trailing comma"],
)
def test_a_file_as_people_save_it_gives_the_same_plan(path, text):
    assert load_text(path, text) == PLAN


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace('"version": 1', '"version": 99, "new": 1'), "version 99.*Upgrade"),
        (TEXT.replace('"version": 1', '"version": true'), "version=True: Input should be a valid integer"),
        (TEXT[: TEXT.index('"functions"')], "cut off"),
        ("", "is empty"),
        ("[]", "It is no plan"),
        (b"\x80\x02}q\x00.", "not UTF-8"),
        (TEXT.replace('"rules"', '"rulez"'), "Nearest: 'rules'"),
        (TEXT.replace('"nvtx"', '"nvxt"'), r"rules\[1\].compile: .*Nearest: 'nvtx'"),
        (TEXT.replace('"nvtx": true', '"nvtx": "maybe"'), r"rules\[1\].compile.nvtx='maybe'"),
        (TEXT.replace("[-1]", "[-1"), r"rules\[1\].select: Cannot read the selector"),
        (TEXT.replace('"@repeated"', "3"), r"rules\[0\].select: A selector is a string"),
        (TEXT.replace('"eager": true', '"eager": false'), r"rules\[3\]: A rule has"),
        (TEXT.replace(": 16", ": true"), "recompile_limit=True"),
        (TEXT.replace('"dynamic": false', '"dynamic": 0'), "dynamic=0"),
        (TEXT.replace('"dynamic": false', '"dynamic": {"x": true}'), "dimensions of 'x' by their numbers"),
        (TEXT.replace('"rules": [', '"rules": [3, '), r"rules\[0\]=3: it must hold keys and values"),
        ('{"format": "compile_explorer.plan", "version": 3, "rules": [], "linked": true}', "first rule"),
        (TEXT.replace('"rules":', '"é": 1,\n"rules"'), r"line 5:9\): Missing a colon"),
        (TEXT + " " * 2**22, "limit of 4,194,304 bytes"),
        ("[" * 100_000, "limit of 64 levels"),
    ],
    ids=lambda value: repr(value)[-24:],
)
def test_a_newer_or_damaged_file_is_refused_with_its_cause(path, text, message):
    with pytest.raises(FileError, match=message):
        load_text(path, text)


def test_a_plan_that_does_not_fit_the_model_is_refused():
    assert ce.Plan.load(SAMPLES / "version_1.json", model=skeleton("llama")) == PLAN
    with pytest.raises(SelectorError, match=r"'model\.layers\[-1\]' matches nothing in GPT2LMHeadModel"):
        ce.Plan.load(SAMPLES / "version_1.json", model=skeleton("gpt2"))


def test_loading_imports_and_runs_nothing(path, tmp_path, monkeypatch):
    (tmp_path / "named_by_a_plan.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    plan = load_text(path, TEXT.replace('"thunder"', '"named_by_a_plan"'))
    assert plan.rules[1].settings.backend == "named_by_a_plan"
    with pytest.raises(FileError, match="Python literal"):
        load_text(path, TEXT.replace('"(16, 32)"', json.dumps("__import__('named_by_a_plan')")))
    assert "named_by_a_plan" not in sys.modules


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (ce.Plan.full(backend=print), "backend print is a callable.*register_backend"),
        (ce.Plan().compile_functions(backend=lambda graph, inputs: graph), "is a callable"),
        (ce.Plan.full(options={"custom_pass": print}), "'custom_pass' is a callable"),
        (ce.Plan.full(options={"passes": [print]}), "'passes' is not plain data"),
        (ce.Plan.full(options={"dtype": torch.half}), "'dtype' is not plain data"),
    ],
)
def test_a_callable_is_refused_and_the_old_file_stays(path, plan, message):
    PLAN.save(path)
    with pytest.raises(PlanError, match=message):
        plan.save(path)
    assert ce.Plan.load(path) == PLAN


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "plan.json").write_text(TEXT)
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(FileError, match="No space left"):
        ce.Plan().save(tmp_path / "plan.json")
    assert [file.read_text() for file in tmp_path.iterdir()] == [TEXT]
    with pytest.raises(FileError, match="folder that exists"):
        PLAN.save(tmp_path / "missing" / "plan.json")
