"""Code and scripts written for the last release go on working. Never edit its record to make these pass."""

import json
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from compile_explorer.cli.main import app
from tests.release.surface import broken_promises, parameters, surface

LAST_RELEASE = "e963c1d"
MODEL = "tests.planted:waiting_workload"


def test_every_released_name_signature_flag_and_exit_code_is_kept():
    released = json.loads((Path(__file__).parent / LAST_RELEASE / "surface.json").read_bytes())
    assert broken_promises(released, surface()) == []


@pytest.mark.parametrize(
    ("present", "problems"),
    [
        (lambda a, b=1, c=2, *, d=3, e=4, **more: 0, []),
        (lambda a=0, b=1, d=3, **more: 0, []),
        (lambda a, c=2, b=1, *, d=3, **more: 0, ["b has moved"]),
        (lambda a, *, b=1, d=3, **more: 0, ["b has moved"]),
        (lambda a, b=2, *, d=3, **more: 0, ["the default of b was 1, and is 2"]),
        (lambda a, b=1, *, e, **more: 0, ["d is gone", "e is new and required"]),
        (lambda a, b=1, *, d=3: 0, ["*more is gone"]),
    ],
)
def test_the_check_allows_additions_and_nothing_else(present, problems):
    released = {"f": parameters(lambda a, b=1, *, d=3, **more: 0), "g": None}
    found = broken_promises(released, {"f": parameters(present), "h": None})
    assert found == ["g is gone", *(f"f: {problem}" for problem in problems)]


@pytest.mark.parametrize(
    ("outcome", "code"),
    [("compiles", 0), ("step fails", 1), ("bad plan", 2), ("unfit", 3), ("interrupt", 130)],
)
def test_each_outcome_ends_with_its_released_exit_code(outcome, code, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    arguments = ["--plan", "nowhere" if outcome == "bad plan" else "0", "--backend", "eager"]
    if outcome == "step fails":
        monkeypatch.setattr("tests.planted.Waiting.forward", lambda self, x: sys.exit("It fails."))
    elif outcome == "unfit":  # The region is never called.
        monkeypatch.setattr("torch.nn.Sequential.forward", lambda self, x: x)
    elif outcome == "interrupt":
        monkeypatch.setattr("compile_explorer.sessions.run.Run.wait", interrupt)
    monkeypatch.setattr(sys, "path", list(sys.path))
    quick = ["--in-process", "--sampling-s", "0", "--no-warm-compile"]
    finished = CliRunner().invoke(app, ["measure", MODEL, *arguments, *quick], catch_exceptions=False)
    assert finished.exit_code == code, finished.output
