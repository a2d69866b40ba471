import pytest

import compile_explorer as ce
from compile_explorer.errors import RecipeError
from compile_explorer.recipes.detection import system_of
from compile_explorer.recipes.loading import parse_configuration

TRAINER = "output_dir: out\nmodel: gpt2\n"
LONGLIVE = "checkpoints: {generator_ckpt: a.pt}\n"
AUTOMODEL = "model: {_target_: nemo_automodel.NeMoAutoModelForCausalLM.from_pretrained}\n"
HYPER_PARALLEL = "model: {_target_: hyper_parallel.models.build}\n"
TORCHTUNE = "model: {_component_: torchtune.models.llama3.llama3_8b}\n"


def detect(text):
    return system_of(parse_configuration(text, "the text"), None)


@pytest.mark.parametrize("switch", ["true", "false"])
@pytest.mark.parametrize(
    ("system", "text"),
    [
        ("trainer", TRAINER + "torch_compile: SWITCH"),
        ("trainer", TRAINER + "torch_compile: SWITCH\ntorch_compile_mode: reduce-overhead"),
        ("longlive", LONGLIVE + "torch_compile: SWITCH\ntorch_compile_mode: reduce-overhead"),
        ("longlive", "torch_compile: SWITCH\ntorch_compile_dynamic: true"),
        ("nemo", AUTOMODEL + "compile: {enabled: SWITCH}"),
        ("nemo", "distributed: {enable_compile: SWITCH}"),
        ("hyper-parallel", HYPER_PARALLEL + "compile: {enabled: SWITCH}"),
        ("hyper-parallel", HYPER_PARALLEL + "compile: SWITCH"),
        ("torchtitan", "[training]\ncompile = SWITCH"),
        ("torchtitan", "# ours\n\n[compile] # all of it\nenable = SWITCH"),
        ("torchtitan", "compile: {enable: SWITCH}"),
        ("torchtitan", "model: {flavor: 8B}\ntraining: {compile: SWITCH}"),
        ("torchtune", TORCHTUNE + "vit: {}\ncompile: SWITCH"),
        ("torchtune", "compile: {model: SWITCH, loss: SWITCH}"),
    ],
)
def test_systems_that_share_a_key_are_told_apart(system, text, switch):
    assert detect(text.replace("SWITCH", switch)) == system


@pytest.mark.parametrize(
    ("text", "systems"),
    [
        ("torch_compile: true", "longlive, trainer"),
        ("torch_compile: false\ntorch_compile_backend: eager", "longlive, trainer"),
        (TRAINER + LONGLIVE + "torch_compile: true", "longlive, trainer"),
        ("compile: true", "hyper-parallel, torchtune"),
        ("compile: {enabled: true}", "nemo, hyper-parallel"),
    ],
)
def test_an_ambiguous_configuration_needs_the_name(text, systems):
    with pytest.raises(RecipeError, match=f"several systems: {systems}. Name yours"):
        detect(text)


@pytest.mark.parametrize("text", ["compile: false", "compile: {enabled: false}", "torch_compile: false"])
def test_no_name_is_needed_where_every_system_is_eager(text):
    assert ce.recipes.loads(text, detect(text)) == ce.Plan()


@pytest.mark.parametrize(
    ("text", "written", "meant"),
    [
        ("mixed_precision: bf16\ndynamo_confg: {dynamo_backend: eager}", "dynamo_confg", "dynamo_config"),
        ("jit: false\ndynamo_confg: {dynamo_backend: eager}", "dynamo_confg", "dynamo_config"),
        (TRAINER + "torch_compiel: true", "torch_compiel", "torch_compile"),
        (
            TRAINER + "torch_compile: false\ntorch-compile-mode: lite",
            "torch-compile-mode",
            "torch_compile_mode",
        ),
        (TORCHTUNE + "complie: True", "complie", "compile"),
        ("backend: nccl\ncomplie: true", "complie", "compile"),
        ("[complie]\nenable = true", "complie", "compile"),
        ("[training]\ncomplie = true", "training.complie", "compile"),
        (AUTOMODEL + "distributed: {enable_complie: true}", "distributed.enable_complie", "enable_compile"),
        (AUTOMODEL + "distribted: {enable_compile: true}", "distribted", "distributed"),
        (AUTOMODEL + "distributed: {enable_compile: false}\ncomplie: {enabled: true}", "complie", "compile"),
        ("distributed: {tp_size: 1}\nenable_compile: true", "enable_compile", "distributed.enable_compile"),
    ],
)
def test_a_slip_is_named_and_never_gives_an_eager_plan(text, written, meant):
    with pytest.raises(RecipeError, match=f"It has '{written}'. Is that meant to be '{meant}'"):
        detect(text)


def test_a_slip_is_named_beside_a_section_that_compiles():
    with pytest.warns(ce.ExplorerWarning, match="It has 'dynamo_confg'"):
        assert detect(TRAINER + "torch_compile: true\ndynamo_confg: {dynamo_backend: eager}") == "trainer"


@pytest.mark.parametrize("backend", ["NO", "eager"])
def test_the_launchers_environment_does_not_make_a_file_accelerates(monkeypatch, backend):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", backend)
    assert detect(TORCHTUNE + "compile: True") == "torchtune"
    with pytest.raises(RecipeError, match="no 'dynamo_config' section"):
        detect("optimizer: {lr: 1}")
