import json

import pytest
import torch
from typer.testing import CliRunner

import compile_explorer as ce
from compile_explorer.cli.main import app
from compile_explorer.workloads.named.quantisation import missing_quantisation
from tests.models import build
from tests.pipelines import stable_diffusion

PLAN = ce.Plan.regional(backend="eager")
FOUR_BITS = {"quant_method": "bitsandbytes", "load_in_4bit": True}
SAID = "plain layers in place of quantised ones (bitsandbytes)"


def quantise(folder, settings=FOUR_BITS):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


@pytest.fixture
def folder(tmp_path):
    build("llama", num_hidden_layers=2).config.save_pretrained(tmp_path)
    return tmp_path


def check(folder, **keywords):
    return ce.check(ce.Workload(folder, sequence_length=4), PLAN, in_process=True, **keywords)


def test_plain_layers_are_not_ok_until_a_baseline_has_accepted_them(folder):
    check(folder).save(folder / "plain.json")
    report = check(quantise(folder), baseline=folder / "plain.json")
    assert (report.ok, report.untraced_quantisation) == (False, "bitsandbytes")
    assert "incomplete: the quantised layers were not traced" in repr(report)
    report.save(folder / "ok.json")
    assert SAID in (folder / "ok.json").read_text()
    accepted = check(folder, baseline=folder / "ok.json")
    assert accepted.ok
    assert "on plain layers" in repr(accepted).splitlines()[1]


def test_the_commands_say_so(folder):
    checked = CliRunner().invoke(app, ["check", str(quantise(folder)), "--in-process", "--json"])
    assert (checked.exit_code, json.loads(checked.stdout)["problems"][0][:10]) == (3, "quantised:")
    assert "in place of quantised ones" in CliRunner().invoke(app, ["tree", str(folder)]).stderr


def test_a_shallow_copys_result_says_so(folder):
    workload = ce.Workload(quantise(folder), layers=1, sequence_length=4)
    plan = ce.Plan().compile("layers.0.mlp", backend="eager")
    assert SAID in ce.measure(workload, plan, sampling_s=0, warm_compile=False, in_process=True).workload


def test_an_old_config_counts_and_a_model_that_was_loaded_quantised_does_not():
    with torch.device("meta"):
        model = build("llama")
    model.config.quantization_config = {"load_in_8bit": True}
    assert missing_quantisation(model) == "bitsandbytes"
    model.hf_quantizer = object()
    assert missing_quantisation(model) == ""


@pytest.mark.slow
def test_a_pipelines_components_count(tmp_path):
    stable_diffusion().save_pretrained(tmp_path)
    quantise(tmp_path / "unet"), quantise(tmp_path / "text_encoder", {"quant_method": "gptq"})
    report = ce.check(ce.Workload(tmp_path), ce.Plan().compile("unet.conv_in"), in_process=True)
    assert (report.ok, sorted(report.untraced_quantisation.split(", "))) == (False, ["bitsandbytes", "gptq"])
