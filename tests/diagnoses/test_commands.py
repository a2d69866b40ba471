import json
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import compile_explorer as ce
from compile_explorer.cli.main import app
from tests.diagnoses.blocks import Plain, Printing, rows, stack


class Undefined(Plain):
    def forward(self, x):
        return super().forward(x) * (torch.nan if torch.compiler.is_compiling() else 1)


class Scaled(Plain):
    def forward(self, x):
        return super().forward(x) * x.max().item()


def with_a_scalar():
    return stack(Scaled, Scaled), rows()


def with_a_break():
    return stack(Plain, Printing), rows()


def with_a_fault():
    return stack(Plain, Undefined), rows()


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    monkeypatch.chdir(tmp_path)

    def run(command, model, *arguments, code=0):
        model = model if isinstance(model, str) else f"tests.diagnoses.test_commands:{model.__name__}"
        finished = CliRunner().invoke(
            app, [command, model, "--in-process", *arguments], catch_exceptions=False
        )
        assert finished.exit_code == code, finished.output
        return finished.stdout

    return run


def test_check_exits_3_until_the_baseline_knows_the_problem(run):
    assert 'print(end="")' in run("check", with_a_break, "--plan", "*", "--save", "ok.json", code=3)
    data = json.loads(run("check", with_a_break, "--plan", "*", "--baseline", "ok.json", "--json"))
    assert (data["ok"], data["problems"], data["graphs"], data["regions"]["1"]["state"]) == (
        True,
        [],
        3,
        "partial",
    )
    run("check", with_a_break, "--plan", "*", "--baseline", "absent.json", code=2)


def test_a_remedy_is_a_plan_file_in_json_and_an_option(run):
    [found] = json.loads(run("check", with_a_scalar, "--json", code=3))["regions"]["1"]["breaks"]
    Path("plan.json").write_text(json.dumps(found["remedy"]["plan"]))
    assert ce.Plan.load("plan.json") == ce.Plan.regional(dynamo={"capture_scalar_outputs": True})
    run("check", with_a_scalar, "--dynamo", *found["remedy"]["settings"])
    run("check", with_a_scalar, "--dynamo", "capture_scalar_outputs=perhaps", code=2)


def test_a_check_that_is_worse_does_not_replace_its_own_baseline(run):
    run("check", with_a_break, "--plan", "0", "--save", "ok.json")
    before = Path("ok.json").read_text()
    run("check", with_a_break, "--plan", "*", "--baseline", "ok.json", "--save", "./ok.json", code=3)
    assert Path("ok.json").read_text() == before


def test_check_takes_a_name_and_layers(run, config_only):
    assert (
        len(json.loads(run("check", config_only, "--layers", "2", "--backend", "eager", "--json"))["regions"])
        == 2
    )


def test_blame_exits_3_for_a_culprit_and_saves_a_plan_without_one(run):
    arguments = ["--plan", "*", "--backend", "eager", "--save-plan", "plan.json", "--json"]
    data = json.loads(run("blame", with_a_fault, *arguments, code=3))
    assert (data["culprits"], data["errors"]) == (["1"], {"0": 0, "1": "Infinity"})
    assert ce.Plan.load("plan.json") == ce.Plan().compile("*", backend="eager").eager("1")
    assert "no culprit among 1 region" in run("blame", with_a_fault, "--plan", "plan.json", "--rtol", "1e-3")


def test_blame_saves_a_reproducer_or_says_why_not(run):
    def halving(graph, example_inputs):
        return lambda *inputs: [output / 2 for output in graph(*inputs)]

    torch._dynamo.register_backend(halving, name="halving_for_blame_TESTING_ONLY")
    run("blame", with_a_fault, "--plan", "1", "--backend", "eager", "--save-reproducer", "repro", code=3)
    assert not Path("repro").exists()
    arguments = ["--plan", "0", "--backend", "halving_for_blame_TESTING_ONLY", "--save-reproducer", "repro"]
    assert json.loads(run("blame", with_a_fault, *arguments, "--json", code=3))["why_no_reproducer"] == ""
    assert "'0.linear' is wrong in the forward" in Path("repro/repro.py").read_text()


def alike_blocks():
    return stack(Plain, Plain), rows()


@pytest.mark.slow
def test_kernels_lists_alike_blocks_once_and_exits_3_where_none_is_known(run):
    printed = run("kernels", alike_blocks, "--code")
    assert printed.count("Kernels of") == 1
    assert all(text in printed for text in ("0 and 1 more", "tanh, add", "blocks.py:15", 'extern "C"'))
    (found,) = json.loads(run("kernels", alike_blocks, "--select", "1.linear", "--json"))["modules"]
    first = found["graphs"][0]["kernels"][0]
    assert (found["paths"], first["name"], first["lines"][0]["line"]) == (["1.linear"], "addmm", 15)
    assert "generates no kernels" in run("kernels", alike_blocks, "--backend", "eager", code=3)
    run("kernels", alike_blocks, "--select", "**.absent", code=2)
