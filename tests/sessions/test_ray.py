"""A real Ray instance on loopback. It runs in a process of its own, since Ray reads its settings on import."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.models import build

pytestmark = pytest.mark.timed


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    # Without this file Ray asks cloud metadata services where it runs, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    build("llama", num_hidden_layers=2).save_pretrained(home / "llama")
    settings = {
        "HOME": str(home),
        "USERPROFILE": str(home),
        "HF_HUB_OFFLINE": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this keeps Ray on loopback.
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith("RAY_") and k != "CUDA_VISIBLE_DEVICES"
    }
    # A socket's path has to be short.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as sockets:
        command = [sys.executable, "-m", "tests.sessions.ray_driver", str(home), sockets]
        subprocess.run(
            command, env=inherited | settings, cwd=Path(__file__).parents[2], check=True, timeout=900
        )
    return json.loads((home / "seen.json").read_bytes())


def test_ray_stays_on_loopback(seen):
    assert seen["addresses"] == ["127.0.0.1"]


def test_each_device_takes_one_trial_and_pairs_it_with_its_own_eager(seen):
    results = seen["compared"]
    assert sorted(result["place"].rpartition("=")[2] for result in results.values()) == ["0.", "1."]
    assert [result["states"] for result in results.values()] == [["compiled", "reused"], ["compiled"]]
    assert all(result["matches"] and result["pairs"] >= 10 for result in results.values())


def test_tune_finds_the_right_backend_and_survives_a_crash(seen):
    assert seen["winner"] in ("regional quick", "full quick")
    assert seen["winner_has_the_callers_backend"]
    assert "The worker process died" in seen["failures"]["crashing on one block"]


def test_the_devices_are_given_back(seen):
    assert seen["free_gpus"] == 2
