from pathlib import Path

import pytest
from typer.testing import CliRunner

import compile_explorer as ce
from compile_explorer.cli.main import app
from compile_explorer.cli.plan_options import load_plan


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_plan_takes_a_recipe_whose_system_is_detected_or_named():
    Path("args.json").write_text('{"output_dir": "out", "torch_compile_backend": "eager"}')
    Path("bare.yml").write_text("torch_compile_backend: eager")
    Path("job.toml").write_text('[compile]\nenable = true\nbackend = "eager"')
    assert load_plan("args.json", {}) == load_plan("trainer:bare.yml", {}) == ce.Plan.full(backend="eager")
    assert load_plan("job.toml", {}) == ce.recipes.load("job.toml", "torchtitan") != ce.Plan()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dynamo_confg: {dynamo_backend: eager}", "It has 'dynamo_confg'"),
        ("torch_compile: true", "--plan SYSTEM:config.yaml"),
    ],
)
def test_a_recipe_that_cannot_be_read_ends_the_command(text, message):
    Path("config.yaml").write_text(text)
    finished = CliRunner().invoke(app, ["measure", "demo", "--plan", "config.yaml"], catch_exceptions=False)
    assert finished.exit_code == 2
    assert message in finished.output
