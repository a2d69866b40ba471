"""A torch that lacks a private name costs speed, and the status or the error says so."""

import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import compile_explorer as ce
from compile_explorer.cli import doctor
from compile_explorer.errors import BackendError
from compile_explorer.torch_private import support
from compile_explorer.torch_private.optimisations import kernel_batches, shortcuts
from tests.models import CountingBackend, build, tokens
from tests.runtime.blocks import rows, stack, states


@pytest.fixture
def without(monkeypatch):
    """Makes one of our modules fail to import, as it does when torch drops a name that it needs."""

    def drop(module):
        monkeypatch.setitem(sys.modules, f"compile_explorer.torch_private.{module}", None)
        support.why_unusable.cache_clear()

    yield drop
    support.why_unusable.cache_clear()


@torch.no_grad()
def llama_under_a_plan():
    model, backend = build("llama", num_hidden_layers=2), CountingBackend()
    expected = model(tokens()).logits
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    assert_close([model(tokens()).logits for _ in range(2)], [expected] * 2)
    assert backend.calls == 4
    return " ".join(applied.status()["model.layers.1"].notes), len(backend.graphs)


def doctors_row(name):
    return next(check for check in doctor.run_checks() if name in f"{check.name} {check.detail}")


@pytest.mark.parametrize("name", support.OPTIMISATIONS)
@pytest.mark.parametrize("cause", ["COMPILE_EXPLORER_DISABLE names it", "it does not fit torch"])
def test_an_optimisation_steps_aside_with_a_note(name, cause, without, monkeypatch):
    if "DISABLE" in cause:
        monkeypatch.setenv("COMPILE_EXPLORER_DISABLE", name)
    else:
        without(support.OPTIMISATIONS[name])
    notes, graphs = llama_under_a_plan()
    assert f"{name} is off" in notes
    assert cause in notes
    assert notes.count("is off") == 1
    assert graphs == (2 if name == "cache_view" else 1)
    assert cause in doctors_row(name).detail


def test_a_misspelt_optimisation_is_refused_and_the_plan_in_force_stays(monkeypatch):
    model = stack()
    applied = ce.apply(model, ce.Plan.regional(backend="eager"))
    monkeypatch.setenv("COMPILE_EXPLORER_DISABLE", "shortcuts")
    with pytest.raises(BackendError, match="'shortcut'"):
        ce.apply(model, ce.Plan.full(backend="eager"))
    assert ce.applied_to(model) is applied


def test_a_shortcut_that_fails_in_a_call_steps_aside(monkeypatch):
    monkeypatch.setattr(shortcuts.Shortcut, "holds", lambda *_: 1 / 0)
    notes, _ = llama_under_a_plan()
    assert "shortcut is off" in notes
    assert "ZeroDivisionError" in notes


def test_a_cache_view_that_fails_while_tracing_steps_aside(monkeypatch):
    monkeypatch.setattr(
        "compile_explorer.torch_private.optimisations.cache_containers.Container.get", lambda *_: 1 / 0
    )
    notes, graphs = llama_under_a_plan()
    assert ("cache_view is off" in notes, graphs) == (True, 2)


@pytest.mark.slow
def test_a_batch_that_fails_to_build_is_built_kernel_by_kernel(monkeypatch):
    monkeypatch.setattr(kernel_batches, "_joined", lambda kernels: "#error A newer compiler refuses this.")
    torch._inductor.utils.clear_caches()
    model = stack()
    applied = ce.apply(model, ce.Plan.regional(backend="inductor"))
    assert_close(model(rows()), stack()(rows()))
    assert states(applied) == {"compiled": 1, "reused": 2}
    assert "kernel_batching is off" in applied.status()["layers.0"].notes[0]


def test_a_fault_of_ours_is_not_laid_on_the_model_or_the_compiler(monkeypatch):
    monkeypatch.setattr("compile_explorer.runtime.compiling.entry.Version", None)
    model = stack()
    applied = ce.apply(model, ce.Plan.regional(backend="eager"))
    assert_close(model(rows()), stack()(rows()))
    status = applied.status()["layers.0"]
    assert status.state == "fell_back"
    assert status.reason.startswith("compile_explorer")


NO_FRAME_HOOK = """
import torch._dynamo.types
del torch._dynamo.types.FrameExecStrategy
import compile_explorer as ce
from compile_explorer.cli import doctor
from compile_explorer.errors import BackendError
from tests.runtime.blocks import stack
print([check.state for check in doctor.run_checks() if check.name == "Frame hook"])
try:
    ce.apply(stack(), ce.Plan.regional())
except BackendError as error:
    print(error)
"""


@pytest.mark.slow
def test_without_the_frame_hook_the_error_names_the_versions_that_work_and_doctor_runs():
    printed = subprocess.check_output([sys.executable, "-c", NO_FRAME_HOOK], text=True)
    assert "['problem']" in printed
    assert f"They work on torch {support.TESTED_TORCH}" in printed
