"""Each save replaces an earlier file of its own kind and no other, unless it is told to overwrite."""

import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import compile_explorer as ce
from compile_explorer.cli.main import app
from compile_explorer.errors import FileError
from tests.diagnoses.blocks import Plain, check, stack, workload
from tests.ui.widgets import answer, click, send

RECORDED = Path(__file__).parent / "release" / "e963c1d"
KINDS = ("plan.json", "result.json", "comparison.json", "check.json", "comparison.csv", "comparison.html")
KINDS += ("run.html", "model.compiled", "trace.json")
USERS_FILES = {
    "config.json": b'{"model_type": "llama", "format": "pt", "plan": {"format": "compile_explorer.plan"}}',
    "list.json": b'["compile_explorer.plan"]',
    "broken.json": b'{"format": "compile_explorer.plan", "version": 1, "rules": [',
    "torchs_trace.json": b'{"schemaVersion": 1, "traceEvents": [{"cat": "cpu_op"}]}',
    "index.html": b"<!doctype html>\n<body>\n<h1>Is it worth compiling?</h1>",
    "people.csv": b"name,verdict\nAda,yes\n",
    "train.py": b'FORMAT = {"format": "compile_explorer.plan"}\n',
    "weights.bin": bytes(range(256)),
    "blank.txt": b"\n",
}


@pytest.fixture(scope="module")
def savers():
    model, comparison = torch.nn.Linear(2, 2), ce.Comparison.load(RECORDED / "comparison.json")
    with ce.monitor(model) as monitor:
        pass
    with ce.apply(model, ce.Plan.full(backend="inductor")) as applied, torch.no_grad():
        model(torch.ones(2, 2))
    profile = ce.profile(workload(stack(Plain)), repeats=1, in_process=True, progress=False)
    saves = [ce.Plan().save, comparison["linked"].save, comparison.save, check(stack(Plain)).save]
    saves += [comparison.save_csv, ce.Comparison({}).save_html, monitor.save_report, applied.save_compiled]
    return dict(zip(KINDS, [*saves, profile.save_trace], strict=True))


@pytest.fixture
def folder(savers, tmp_path):
    shutil.copytree(RECORDED, tmp_path, dirs_exist_ok=True)
    savers["trace.json"](tmp_path / "trace.json")
    for name, content in USERS_FILES.items():
        (tmp_path / name).write_bytes(content)
    torch.save(torch.ones(2), tmp_path / "checkpoint.pt")
    with zipfile.ZipFile(tmp_path / "extension.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("manifest.json", '{"format": "another"}')
    (tmp_path / "link").symlink_to("config.json")
    return tmp_path


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_save_replaces_its_own_kind_and_no_other(savers, folder, kind):
    save, before = savers[kind], contents(folder)
    for name in before.keys() - {kind}:
        with pytest.raises(FileError, match=r"that file exists.*overwrite=True"):
            save(folder / name)
    assert contents(folder) == before

    earlier = (folder / kind).stat().st_ino
    save(folder / kind)
    assert (folder / kind).stat().st_ino != earlier
    (folder / "empty").touch()
    for name in (kind, "empty"):
        save(folder / name)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_overwrite_replaces_any_file(savers, folder, kind):
    savers[kind](folder / "index.html", overwrite=True)
    assert (folder / "index.html").read_bytes() != USERS_FILES["index.html"]


@pytest.mark.slow
def test_a_compiled_file_that_was_cut_off_and_a_plan_that_was_edited_are_replaced(savers, folder):
    os.truncate(folder / "model.compiled", 1000)
    savers["model.compiled"](folder / "model.compiled")
    assert zipfile.is_zipfile(folder / "model.compiled")
    plan = folder / "plan.json"
    plan.write_text("// Tuned in May.\r\n" + plan.read_text(), encoding="utf-16")
    ce.Plan().save(plan)
    assert ce.Plan.load(plan) == ce.Plan()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a named pipe")
def test_a_pipe_is_neither_read_nor_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(FileError, match="a pipe"):
        ce.Plan().save(pipe, overwrite=True)
    assert pipe.is_fifo()


def test_a_profile_refuses_its_traces_path_before_it_runs(tmp_path):
    (file := tmp_path / "config.json").write_text("{}")
    failing = ce.Workload(stack(Plain), step=lambda *_: pytest.fail("it ran"))
    with pytest.raises(FileError, match="overwrite=True"):
        ce.profile(failing, trace=file, in_process=True)


def test_the_monitors_button_overwrites_once_the_user_agrees(tmp_path):
    (file := tmp_path / "index.html").write_text("mine")
    with ce.monitor(stack(Plain)) as monitor:
        click(monitor, "Export")
        send(monitor._shown().panels["export"].link, label="Report", path=str(file))
        assert file.read_text() == "mine"
        answer(monitor, "Overwrite")
    assert "What the program did" in file.read_text()


@pytest.mark.parametrize("name", ["replay-workload.pt", "replay-job.pickle", "report.nsys-rep"])
def test_an_nsys_folder_replaces_only_the_files_of_an_earlier_call(name, tmp_path):
    (tmp_path / name).write_text("mine")
    arguments = (workload(stack(Plain)), ce.Plan.full(backend="eager"), tmp_path)
    with pytest.raises(FileError, match=name):
        ce.nsys_command(*arguments)
    assert contents(tmp_path) == {name: b"mine"}
    assert ce.nsys_command(*arguments, overwrite=True) == ce.nsys_command(*arguments)


@pytest.mark.parametrize(
    "words",
    [
        "measure absent:model --save plan.json",
        "measure absent:model --save-compiled plan.json",
        "compare absent:model --save plan.json",
        "compare absent:model --csv plan.json",
        "compare absent:model --html plan.json",
        "tune absent:model --save-plan train.py",
        "profile absent:model --trace plan.json",
        "profile absent:model --nsys .",
        "check absent:model --plan plan.json --save plan.json",
        "blame absent:model --save-plan train.py",
        "run --report index.html absent.py",
    ],
)
def test_a_command_refuses_before_it_loads_the_model(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    ce.Plan().save("plan.json")
    Path("train.py").write_text("print('training')")
    Path("index.html").write_text("<p>Mine.")
    Path("report.nsys-rep").write_text("Last night's.")
    command, *rest = words.split()
    refused, allowed = (CliRunner().invoke(app, [command, *more, *rest]) for more in ([], ["--overwrite"]))
    assert (refused.exit_code, "--overwrite" in refused.stderr) == (2, True)
    assert ("absent" in refused.stderr, "absent" in allowed.stderr) == (False, True)


def test_a_command_overwrites_when_told_and_takes_no_name_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (file := tmp_path / "config.json").write_text("{}")
    words = ["compare", "absent:model", "--save", str(file), "--csv", f"{tmp_path}/./config.json"]
    refused = CliRunner().invoke(app, [*words, "--overwrite", "--json"])
    assert "is named for both" in json.loads(refused.stdout)["error"]["message"]
    words = ["check", "tests.planted:waiting_workload", "--plan", "eager", "--in-process", "--overwrite"]
    CliRunner().invoke(app, [*words, "--save", str(file)], catch_exceptions=False)
    assert json.loads(file.read_text())["format"] == "compile_explorer.check"
