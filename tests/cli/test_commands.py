import json
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import pytest
from typer.testing import CliRunner

import compile_explorer as ce
from compile_explorer.cli.main import app, main
from tests.models import build

ROOT = Path(__file__).parents[2]
WAITING = "tests.planted:waiting_workload"
QUICK = ["--in-process", "--sampling-s", "1", "--no-warm-compile"]
OWN_MODEL = """
import torch

class Block(torch.nn.Linear):
    pass

def build():
    print("building")
    return torch.nn.Sequential(Block(4, 4), Block(4, 4)), torch.ones(4)
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(ROOT), *sys.path])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    build("llama", num_hidden_layers=3).save_pretrained(folder)
    return str(folder)


def run(*arguments, code=0):
    finished = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert finished.exit_code == code, finished.output
    return finished


def test_the_installed_command_is_this_one():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["scripts"]
    assert resolve_name(scripts["compile-explorer"]) is main


@pytest.mark.slow
def test_a_real_process_measures_a_model_from_a_file_and_prints_json_alone(tmp_path):
    (tmp_path / "own model.py").write_text(OWN_MODEL)
    arguments = ["measure", f"{tmp_path / 'own model.py'}:build", "--backend", "eager", *QUICK[1:], "--json"]
    finished = subprocess.run(
        [sys.executable, "-m", "compile_explorer", *arguments], cwd=ROOT, capture_output=True
    )
    assert finished.returncode == 0, finished.stderr
    (tmp_path / "printed.json").write_bytes(finished.stdout)
    result = ce.Result.load("printed.json")
    assert [status.state for status in result.regions.values()] == ["compiled", "reused"]
    assert not result.environment.in_process
    assert b"building" in finished.stderr


def test_tree_folds_repeats_and_lists_matches(llama):
    rows = [line.strip("+ ").split() for line in run("tree", llama).stdout.splitlines()]
    assert ["0", "…", "2", "(×3)", "LlamaDecoderLayer", "30.8K", "@repeated"] in rows
    data = json.loads(run("tree", llama, "--select", "**.mlp", "--json").stdout)
    assert [module["path"] for module in data["modules"]] == [f"model.layers.{i}.mlp" for i in range(3)]
    assert data["repeats"][0]["class_name"] == "LlamaDecoderLayer"


def test_measure_takes_a_model_by_name_and_a_selector(llama):
    run(
        "measure",
        llama,
        "--plan",
        "**.mlp",
        "--backend",
        "eager",
        "--kind",
        "train",
        *QUICK,
        "--save",
        "r.json",
    )
    result = ce.Result.load("r.json")
    assert list(result.regions) == [f"model.layers.{i}.mlp" for i in range(3)]
    assert ", train, " in result.workload


@pytest.mark.usefixtures("planted_clock")
def test_compare_writes_each_kind_of_file():
    ce.Plan.full(backend="eager").save("mine.json")
    plans = ["--plan", "regional", "--plan", "mine.json", "--backend", "eager"]
    finished = run(
        "compare", WAITING, *plans, *QUICK, "--save", "c.json", "--csv", "c.csv", "--html", "c.html"
    )
    assert list(ce.Comparison.load("c.json")) == ["regional eager", "mine.json"]
    assert "Eager is best for short jobs, then" in finished.stdout
    assert "[2/2] mine.json: faster" in finished.stderr
    assert all("mine.json" in Path(name).read_text(encoding="utf-8") for name in ("c.csv", "c.html"))


@pytest.mark.usefixtures("planted_clock")
def test_tune_saves_the_plan_that_it_prints():
    arguments = [
        "--steps",
        "1000000",
        "--backend",
        "eager",
        "--in-process",
        "--save-plan",
        "p.json",
        "--json",
    ]
    data = json.loads(run("tune", WAITING, *arguments).stdout)
    assert data["name"] in data["results"]
    assert ce.Plan.load("p.json") in (ce.Plan.regional(backend="eager"), ce.Plan.full(backend="eager"))
    assert data["plan"] == json.loads(Path("p.json").read_bytes())


@pytest.mark.timed
def test_profile_gives_times_a_trace_and_an_nsys_line():
    files = ("--trace", "t.json", "--save-plan", "p.json")
    data = json.loads(run("profile", WAITING, "--backend", "eager", "--in-process", *files, "--json").stdout)
    assert ce.Plan.load("p.json") == ce.Plan.linked()
    assert data["advice"][0]["plan"] == json.loads(Path("p.json").read_bytes())
    assert data["ceiling"] >= data["layers"]["*"]["eager"]["ceiling"] > 2
    assert data["eager"]["0"]["host_ms"] > data["planned"]["0"]["host_ms"] > 0
    assert json.loads(Path("t.json").read_bytes())["traceEvents"]
    words = shlex.split(run("profile", WAITING, "--backend", "eager", "--nsys", "run").stdout)
    assert "3 of 3 regions ran compiled" in run(*words[words.index("replay") :]).stdout


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (
            ["measure", WAITING, "--plan", "nowhere"],
            2,
            "nowhere",
        ),
        (["measure", WAITING, "--backend", "inductr"], 2, "Nearest: 'inductor'"),
        (["measure", WAITING, "--plan", "gone.json"], 2, "Cannot read gone.json"),
        (["measure", WAITING, "--plan", "eager", "--mode", "default"], 2, "leave out --backend and --mode"),
        (["measure", WAITING, "--kind", "train"], 2, "returns a Workload"),
        (["measure", "tests.planted:waiting_stack"], 2, "inputs"),
        (["tree", "tests.planted:nothing"], 2, "has no attribute 'nothing'"),
        (["tree", "no_such_module:build"], 2, "No module named"),
        (["tree", "gone.py:build"], 2, "no file gone.py"),
        (["tree", "model.py"], 2, "model.py:build"),
        (["tree", "builtins:dict"], 2, "gave a dict"),
        (["tree", "."], 2, "Cannot load the model"),
        (["tree", WAITING, "--select", "x*"], 2, "matches nothing"),
        (["measure", WAITING, "--backend", "eager", "--time-limit-s", "0"], 1, "time limit"),
    ],
)
def test_an_error_has_its_cause_and_its_exit_code(arguments, code, message):
    finished = run(*arguments, "--json", code=code)
    assert message in finished.stderr
    assert message in json.loads(finished.stdout)["error"]["message"]


@pytest.mark.parametrize(
    "arguments", [["measure", "--save", "nowhere/r.json"], ["tune", "--max-memory", "lots"]]
)
def test_a_bad_option_is_refused_before_the_model_is_built(arguments):
    assert arguments[1] in run(*arguments, "no_such_module:build", code=2).stderr


@pytest.mark.parametrize("backend", ["refusing", "wrong"])
def test_a_plan_that_is_unfit_gives_exit_code_3(backend):
    import torch._dynamo

    from tests import planted

    compiler = planted.refusing if backend == "refusing" else planted.backend("wrong", error=1)
    torch._dynamo.register_backend(compiler, name=f"cli_{backend}")
    data = json.loads(run("measure", WAITING, "--backend", f"cli_{backend}", *QUICK, "--json", code=3).stdout)
    assert data["verdict"] is None if backend == "refusing" else data["matches_eager"] is False


def test_sizes_and_settings_reach_the_trial(llama):
    options = [
        "--batch-size",
        "2",
        "--sequence-length",
        "5",
        "--backend",
        "eager",
        "--dynamic",
        "--fullgraph",
    ]
    run("measure", llama, *options, *QUICK, "--save", "result.json")
    result = ce.Result.load("result.json")
    assert result.workload.endswith("int64[2, 5]")
    assert result.plan == ce.Plan.regional(backend="eager", dynamic=True, fullgraph=True)
    assert "has its own settings" in run("measure", llama, "--plan", "eager", "--no-dynamic", code=2).output


def test_a_search_that_confirms_nothing_leaves_the_plan_file_alone():
    (mine := ce.Plan.full()).save("plan.json")
    finished = run("tune", WAITING, "--in-process", "--budget-s", "0", "--save-plan", "plan.json", code=3)
    assert "Nothing was confirmed" in finished.stdout
    assert ce.Plan.load("plan.json") == mine


def test_a_library_that_the_models_file_lacks_is_to_be_installed():
    Path("needy.py").write_text("import no_such_library")
    assert "Install the library that provides 'no_such_library'" in run("tree", "needy:build", code=2).output
    assert "Install" not in run("tree", "misspelt:build", code=2).output
