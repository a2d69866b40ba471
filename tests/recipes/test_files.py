"""Configurations as people save and pass them."""

import json
from collections import namedtuple
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import yaml
from omegaconf import OmegaConf

import compile_explorer as ce
from compile_explorer.errors import BackendError, FileError, RecipeError, SelectorError
from tests.shapes import skeleton

CLEAN = """\
optimizer:
  lr: 0.001
train:
  compile:
    enabled: true
    backend: inductor
    fullgraph: true
    dynamic: false
    dynamo_cache_size_limit: 32
    options:
      epilogue_fusion: false
      max_autotune_subproc_result_timeout_seconds: 0.001
"""
EXPECTED = ce.Plan().compile(
    "@layers",
    backend="inductor",
    options={"epilogue_fusion": False, "max_autotune_subproc_result_timeout_seconds": 0.001},
    fullgraph=True,
    dynamic=False,
    recompile_limit=32,
    on_error="raise",
)
JSON = json.dumps(yaml.safe_load(CLEAN), indent=2)


def load(config):
    return ce.recipes.load(config, system="hyper-parallel")


@pytest.fixture
def load_file(tmp_path):
    def save_and_load(content, name="config.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(tmp_path / name)

    return save_and_load


EITHER_FORMAT = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "letter case": lambda text: text.replace("inductor", "INDUCTOR"),
    "quoted booleans": lambda text: text.replace("true", '"True"').replace("false", '"false"'),
    "quoted number": lambda text: text.replace("32", '"32"'),
    "exponent": lambda text: text.replace("0.001", "1e-3"),
    "environment": lambda text: text.replace("true", '"${oc.env:SWITCH}"'),
    "environment's default": lambda text: text.replace("32", '"${oc.env:UNSET_LIMIT,${oc.env:UNSET,32}}"'),
    "reference": lambda text: '"${optimizer.lr}"'.join(text.rsplit("0.001", 1)),
    "relative reference": lambda text: text.replace("false", '"${.options.epilogue_fusion}"', 1),
}


@pytest.mark.parametrize("change", EITHER_FORMAT)
@pytest.mark.parametrize(
    ("text", "name"), [(CLEAN, "config.yml"), (JSON, "config.JSON")], ids=["yaml", "json"]
)
def test_the_same_plan_from_either_format(load_file, monkeypatch, change, text, name):
    monkeypatch.setenv("SWITCH", "1")
    assert load_file(EITHER_FORMAT[change](text), name) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("false", "NO").replace("true", "On"),
        "# für Läufe\n---\n" + CLEAN.replace("\n", "  # why\n") + "---\n",
        CLEAN.replace("32", "${oc.decode:${oc.env:UNSET,32}}"),
        "base: &base {backend: eager, enabled: true}\n" + CLEAN.replace("enabled: true", "<<: *base"),
        "data: !include data.yaml\nrun: ${now:%H}\nhome: ${oc.env:UNSET}\nseed: ???\n" + CLEAN,
        JSON,
    ],
)
def test_the_same_plan_from_yaml(load_file, text):
    assert load_file(text) == ce.recipes.loads(text, system="hyper-parallel") == EXPECTED


def test_json_may_have_comments(load_file):
    assert load_file("/* ours */\n" + JSON.replace(",\n", ", // why\n"), "config.json") == EXPECTED


@dataclass
class Compile:
    enabled: bool = True
    backend: str = "inductor"
    fullgraph: bool = True
    dynamo_cache_size_limit: int = 32
    options: dict = field(
        default_factory=lambda: {
            "epilogue_fusion": False,
            "max_autotune_subproc_result_timeout_seconds": 0.001,
        }
    )


def test_the_same_plan_from_objects(load_file):
    fields = vars(Compile())
    for section in (
        Compile(),
        SimpleNamespace(**fields),
        namedtuple("Section", fields)(**fields),
        type("C", (), fields)(),
    ):
        assert load(section) == load(SimpleNamespace(library=json, compile=section)) == EXPECTED
    assert load_file(yaml.dump({"compile": Compile()})) == EXPECTED


def test_an_omegaconf_object_may_hold_unresolved_values_outside_the_section():
    noise = "run: ${now:%H}\nhome: ${oc.env:UNSET}\nseed: ???\nother: ${nowhere}\n"
    assert load(OmegaConf.create(noise + CLEAN.replace("32", "${oc.env:UNSET,32}"))) == EXPECTED
    for value in ("???", "${oc.env:UNSET}"):
        with pytest.raises(RecipeError, match="Cannot read 'dynamo_cache_size_limit'"):
            load(OmegaConf.create(CLEAN.replace("32", value)))


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))
REFERENCES = (
    "".join(f"a{i + 1}: ${{a{i}}}${{a{i}}}\n" for i in range(40)) + "a0: x\ncompile: {backend: '${a40}'}"
)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "a.yaml", "is empty"),
        ("compile:\n\tenabled: true", "a.yaml", r"line 2:1, '\\tenabled"),
        ("compile:\xa0\n  enabled: true\n  mode: a", "a.yaml", "line 2:10.*no-break spaces"),
        ("compile:\n  mode: a\n  mode: b", "a.yaml", "line 3:3.*'mode' appears twice"),
        ("a: 1\n---\nb: 2", "a.yaml", "2 YAML documents"),
        ("# für\ncompile: {}".encode("cp1252"), "a.yaml", "not UTF-8"),
        ("day: 2025-13-45", "a.yaml", "Quote it"),
        (JSON[:-20], "a.json", "not valid JSON"),
        ('{"compile": {"enabled": true "mode": 1}}', "a.json", "line 1:30.*comma"),
        ('{"compile": {}, "compile": {}}', "a.json", "'compile' appears twice"),
        ("#" * 2**20 + "\na: 1", "a.yaml", "limit of 1,048,576 bytes"),
        ("[" * 100_000, "a.yaml", "limit of 64 levels"),
        ("[" * 100_000, "a.json", "limit of 64 levels"),
        ("[" * 65 + "]" * 65, "a.json", "limit of 64 levels"),
        (ALIASES, "a.yaml", "limit of 200,000 values"),
        ("a: &a [*a]", "a.yaml", "limit of 200,000 values"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_damaged_or_outsize_file_is_refused_with_its_cause(load_file, content, name, message):
    with pytest.raises(FileError, match=message):
        load_file(content, name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("compile:\n  backend: ${oc.env:UNSET}", "UNSET is not set"),
        ("compile:\n  backend: ${nowhere}", "has no 'nowhere'"),
        ("compile:\n  backend: ${.backend}", "refers to itself"),
        ("compile:\n  backend: ${eval:1+1}", "'eval' is never run"),
        ("compile:\n  backend: ${oops", "never closed"),
        (REFERENCES, "limit of 100,000"),
        ("just some words", "Expected keys and values"),
    ],
    ids=lambda value: value[:40],
)
def test_a_value_that_cannot_be_read_is_refused_with_its_cause(load_file, text, message):
    with pytest.raises(RecipeError, match=message):
        load_file(text)


def test_nothing_that_a_file_names_is_run(load_file, tmp_path):
    call = f"!!python/object/apply:os.mkdir [{json.dumps(str(tmp_path / 'made'))}]"
    assert load_file(f"hook: {call}\n{CLEAN}") == EXPECTED
    with pytest.raises(RecipeError, match="never evaluated"):
        load_file(CLEAN.replace("inductor", call))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("system", ce.recipes.SYSTEMS)
def test_a_configuration_without_the_section_is_eager_with_a_notice(system):
    with pytest.warns(ce.ExplorerWarning, match="Is the system right"):
        assert (
            ce.recipes.load({"model": {"name": "gpt2"}, "optimizer": {"lr": 0.1}}, system=system) == ce.Plan()
        )


def test_wrong_arguments_are_refused(tmp_path):
    with pytest.raises(RecipeError, match="Nearest: 'accelerate'"):
        ce.recipes.load({}, system="acclerate")
    with pytest.raises(RecipeError, match="Expected keys and values"):
        load(3)
    with pytest.raises(FileError, match="No such file"):
        load(tmp_path / "missing.yaml")


def test_a_model_checks_the_plan_at_once():
    with pytest.warns(ce.ExplorerWarning, match="cannot be applied here.*Nearest: 'inductor'"):
        assert load({"backend": "inducter"}).rules[0].settings.backend == "inducter"
    with pytest.raises(BackendError, match="Nearest: 'inductor'"):
        ce.recipes.load({"backend": "inducter"}, system="hyper-parallel", model=skeleton("llama"))
    with pytest.raises(SelectorError, match="declares no layers"):
        ce.recipes.load({}, system="hyper-parallel", model=skeleton("llama").lm_head)
