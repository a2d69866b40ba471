import json
import platform
import sys

import pytest
import torch
from torch._inductor import config
from typer.testing import CliRunner

from compile_explorer.cli import doctor
from compile_explorer.cli.main import app


def checks(system=None):
    return {check.name: check for check in doctor.run_checks(system)}


@pytest.fixture
def _no_compiler():
    with config.patch({"cpp.cxx": ("no-such-compiler",)}):
        yield


def test_a_development_machine_is_healthy():
    found = checks()
    assert [found[name].state for name in ("C++ compiler", "Thunder", "Widget front end")] == ["ok"] * 3
    assert (found["CUDA"].state == "ok") == (found["Triton"].state == "ok") == torch.cuda.is_available()


@pytest.mark.usefixtures("_no_compiler")
@pytest.mark.parametrize(
    ("system", "remedy"),
    [
        ("debian", "apt install g++"),
        ("darwin", "xcode-select"),
        ("win32", "Build Tools"),
        ("freebsd14", "set CXX"),
    ],
)
def test_a_missing_compiler_gets_the_systems_remedy(system, remedy):
    assert remedy in checks(system)["C++ compiler"].remedy


@pytest.mark.usefixtures("_no_compiler")
def test_a_problem_gives_exit_code_3():
    finished = CliRunner().invoke(app, ["doctor", "--json"])
    states = {check["name"]: check["state"] for check in json.loads(finished.stdout)["checks"]}
    assert (finished.exit_code, states["C++ compiler"]) == (3, "problem")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_distribution_counts_as_its_family(monkeypatch):
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"ID": "rocky", "ID_LIKE": "rhel fedora"})
    assert doctor.this_system() == "fedora"


def test_a_driver_beside_a_cpu_build_is_a_problem(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(doctor.shutil, "which", lambda name: name)
    assert "CUDA build" in checks("debian")["CUDA"].remedy


def test_a_missing_lab_extension_is_found(monkeypatch, tmp_path):
    monkeypatch.setattr("jupyter_core.paths.jupyter_path", lambda name: [str(tmp_path)])
    widget = checks()["Widget front end"]
    assert (widget.state, widget.detail) == ("problem", "JupyterLab lacks the extension anywidget.")
