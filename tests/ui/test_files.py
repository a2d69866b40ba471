"""The Import and Export tabs."""

import json
from base64 import b64encode
from pathlib import Path

import pytest

import compile_explorer as ce
from compile_explorer.plans.file_format import plan_to_data
from tests.ui.widgets import answer, click, messages, send, stack, text

MINE = ce.Plan().compile("lm_head", dynamic=True)
ACCELERATE = "# Größe\ndynamo_config:\n  dynamo_backend: AOT_EAGER\n"
CONFIGURATIONS = {
    "accelerate": f"mixed_precision: bf16\njit: false\n{ACCELERATE}",
    "nemo": "trainer: {max_steps: 5}\ncompile_config:\n  module_selector: lm_head\n",
    "ml-starter": "model: {name: llama}\ncompiler: {model: true, backend: aot_eager}\n",
    "hyper-parallel": "train:\n  compile: {backend: aot_eager}\n",
    "longlive": "num_output_frames: 8\ntorch_compile: true\ntorch_compile_backend: aot_eager\n",
    "trainer": "output_dir: out\ntorch_compile: true\ntorch_compile_backend: aot_eager\n",
    "torchtitan": '[compile]\nenable = true\nbackend = "aot_eager"\n',
    "torchtune": "model: {_component_: torchtune.models.qwen2}\ncompile: True\n",
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(ex, system="", **source):
    send(ex._shown().panels["import"].link, system=system, **source)


def upload(ex, name, content):
    load(ex, name=name, base64=b64encode(content).decode())


def save(ex, label, path):
    ex.show("export")
    send(ex._shown().panels["export"].link, label=label, path=path)


@pytest.mark.filterwarnings("ignore::compile_explorer.ExplorerWarning")
@pytest.mark.parametrize(("system", "config"), CONFIGURATIONS.items())
def test_a_pasted_configurations_system_is_detected(explore, system, config):
    ex = explore(plan=MINE)
    load(ex, text=config)
    assert ex.plan == ce.recipes.loads(config, system, ex.workload.model) != ce.Plan()
    assert messages(ex)[0].startswith(f"Loaded the pasted text as {system} reads it: ")
    ex.undo()
    assert (ex.plan, messages(ex)) == (MINE, [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.yaml", ACCELERATE),
        ("config.JSON", '{\n\t"dynamo_config": {"dynamo_backend": "aot_eager"} // Größe\n}'),
        ("plan.json", json.dumps(plan_to_data(ce.Plan.full(backend="aot_eager")), indent=1)),
    ],
)
def test_an_upload_gives_what_its_file_and_its_text_give(explore, name, content, encoding):
    saved = content.replace("\n", "\r\n").encode(encoding)
    Path(name).write_bytes(saved)
    ex = explore(*stack())
    for way in (lambda: upload(ex, name, saved), lambda: load(ex, path=name), lambda: load(ex, text=content)):
        ex.preset("eager")
        way()
        assert ex.plan == ce.Plan.full(backend="aot_eager")
        assert messages(ex)[0].endswith(": 1 region. Undo brings yours back.")


@pytest.mark.parametrize(
    ("content", "system", "cause"),
    [
        (b"trainer: {max_steps: 5}", "", "no 'dynamo_config' section (accelerate), no 'compiler' section"),
        (ACCELERATE.encode(), "nemo", "with 'module_selector'"),
        (b"# Only a comment", "accelerate", "holds no keys"),
        (b"{}", "", "holds no keys"),
        (b" \n", "", "There is nothing in mine.yaml"),
        (b"jit: false\ndynamo_config: {dynamo_backnd: eager}", "", "Nearest: 'dynamo_backend'"),
        (ACCELERATE.encode() + b"torch_compile: true", "", "several systems: accelerate, longlive"),
        (b"jit: false\ndynamo_confg: {dynamo_backend: eager}", "", "It has 'dynamo_confg'"),
        (b"[complie]\nenable = true", "torchtitan", "It has 'complie'"),
        (ACCELERATE.encode("latin-1"), "", "Save it as UTF-8"),
        (b"just some words", "", "your plan stays. Expected keys and values"),
        (b"[1, 2]", "", "Expected keys and values"),
        (b'{"format": "compile_explorer.result", "version": 1}', "", "It is no plan"),
        (b"#" * (2**20 + 1), "", "larger than the limit"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_cannot_be_read_never_clears_the_plan(explore, content, system, cause):
    ex = explore(plan=MINE)
    load(ex, system, name="mine.yaml", base64=b64encode(content).decode())
    assert messages(ex)[0].count(cause) == 1
    assert ex.plan == MINE


def test_load_recipe_detects_refuses_and_honours_a_section_that_is_off(explore):
    ex = explore(plan=MINE)
    with pytest.raises(ce.ExplorerError, match="your plan stays"):
        ex.load_recipe({"trainer": {"max_steps": 5}}, "accelerate")
    assert ex.plan == MINE
    ex.load_recipe({"dynamo_config": {"dynamo_backend": "no"}})
    assert ex.plan == ce.Plan()


def test_a_click_asks_before_it_writes_over_a_file(explore):
    Path("config.yaml").write_text(ACCELERATE, "utf-8")
    ex = explore(plan=MINE)
    save(ex, "Plan", "config.yaml")
    assert messages(ex) == ["config.yaml exists already. Write over it?"]
    answer(ex, "Keep it")
    assert (Path("config.yaml").read_text("utf-8"), messages(ex)) == (ACCELERATE, [])
    save(ex, "Plan", "config.yaml")
    answer(ex, "Overwrite")
    assert (ce.Plan.load("config.yaml"), messages(ex)) == (MINE, ["Saved the plan as config.yaml."])


def test_a_failed_save_does_not_stand_beside_the_last_success(explore):
    ex = explore(*stack())
    ex.save_plan("plan.json")
    with pytest.raises(ce.ExplorerError):
        ex.save_plan("no/such/plan.json")
    [message] = messages(ex)
    assert message.startswith("✕ Cannot write no/such/plan.json")


def test_the_nsys_line_is_shown_for_its_plan_only(explore):
    ex = explore(*stack(), plan=ce.Plan.regional(nvtx=True))
    save(ex, "nsys folder", "my run")
    shown = text(ex)
    assert ex.nsys_command("my run") in shown
    click(ex, "Whole model")
    assert "nsys profile" not in text(ex)
