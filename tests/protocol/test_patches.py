"""The worker runs the user's program, with its patches to libraries, and only for as long as they are there."""

import functools
import math
import sys
import threading
from importlib import import_module

import pytest
import torch
from torch import nn
from transformers.activations import ACT2FN
from transformers.loss import loss_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma import modeling_gemma
from transformers.models.llama import modeling_llama

import compile_explorer as ce
from compile_explorer.protocol.imported_code import catalogue, relevant_modules
from compile_explorer.protocol.patches import find_patches
from compile_explorer.protocol.user_code import is_users_module
from compile_explorer.results.events import Notice
from compile_explorer.sessions.session import write_with_patches
from compile_explorer.sessions.spare_worker import end_spare
from tests import toys
from tests.models import build, tokens
from tests.toys import CallJob, Scaled, rows, stack_workload

pytestmark = pytest.mark.slow
PATCHES = 11


def llama():
    return build("llama", num_hidden_layers=1, initializer_range=0.5)


def in_worker(session, function):
    notices = []
    value = session.start(CallJob(function), notices.append).wait()
    assert [event.text for event in notices if isinstance(event, Notice)] == []
    return value


def doubled(stock):
    return functools.wraps(stock)(lambda *args, **kwargs: 2 * stock(*args, **kwargs))


class ShiftedNorm(modeling_llama.LlamaRMSNorm):
    def forward(self, hidden):
        return super().forward(hidden) + 0.1


def patch_in_every_way(patch):
    """Each changes the loss of a Llama that is built afterwards."""
    norm, rsqrt = modeling_llama.LlamaRMSNorm, torch.rsqrt
    yield patch.setattr(loss_utils, "fixed_cross_entropy", doubled(loss_utils.fixed_cross_entropy))
    yield patch.setattr(torch, "rsqrt", lambda x: 1.1 * rsqrt(x))
    yield patch.setattr(torch.Tensor, "cos", torch.Tensor.sin, raising=False)
    yield patch.setattr(nn.functional, "silu", nn.functional.relu)
    yield patch.setattr(modeling_llama, "rotate_half", torch.no_grad()(torch.neg))
    yield patch.setattr(norm, "forward", doubled(norm.forward))
    unmasked = functools.partial(ALL_ATTENTION_FUNCTIONS["sdpa"], is_causal=False)
    yield patch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", unmasked)
    yield patch.setitem(loss_utils.LOSS_MAPPING, "ForCausalLM", loss_utils.ForMaskedLMLoss)
    yield patch.setattr(modeling_llama, "LlamaRMSNorm", ShiftedNorm)
    yield patch.setattr(modeling_llama, "LlamaMLP", modeling_gemma.GemmaMLP) or patch.setattr(
        modeling_gemma.GemmaMLP, "__call__", lambda self, x: self.forward(x) / 2, raising=False
    )
    stock = dict.__getitem__(ACT2FN, "silu")  # Reading it would build a module.
    ACT2FN["silu"] = nn.Tanh
    try:
        yield
    finally:
        ACT2FN["silu"] = stock


def test_each_kind_of_patch_holds_in_the_worker_until_it_is_removed(session):
    model, inputs = llama(), {"input_ids": tokens(), "labels": tokens()}

    def losses(earlier):
        """Of a model from before the patches, and of one that is built under them."""
        later = build("llama", num_hidden_layers=1, initializer_range=0.5)
        return [each(**inputs).loss.item() for each in (earlier, later)]

    def in_the_worker():
        return pytest.approx(in_worker(session, lambda context: losses(context.subject.model)), rel=1e-5)

    session.workload, seen = ce.Workload(model, inputs), [losses(model)]
    with pytest.MonkeyPatch.context() as patch:
        for _ in patch_in_every_way(patch):
            seen.append(losses(model))
            assert seen[-1] != pytest.approx(seen[-2], rel=1e-4)
            if len(seen) == 1 + PATCHES:
                assert seen[-1] == in_the_worker()
                patched_worker = session.worker_pid
    assert len(seen) == 1 + PATCHES
    assert seen[0] == in_the_worker()
    assert session.worker_pid != patched_worker


def test_patches_to_the_users_code_and_to_a_module_that_only_a_step_imports_are_compiled(
    measured, monkeypatch
):
    late, sqrt = import_module("transformers.models.gemma2.modeling_gemma2"), math.sqrt

    def step(model, x):
        from transformers.models.gemma2.modeling_gemma2 import rotate_half

        assert rotate_half(x) is x
        return model(x)

    monkeypatch.setattr(late, "rotate_half", lambda x: x)
    monkeypatch.setattr(Scaled, "activate", lambda self, x: x.cos())
    monkeypatch.setattr(toys, "shifted", lambda x: x.sin() * math.cbrt(4))
    monkeypatch.setattr(math, "cbrt", lambda x: sqrt(x) + 1)
    model = Scaled()
    model.config = modeling_llama.LlamaConfig()  # So it draws on transformers.

    result = measured(ce.Workload(model, rows(), step=step), ce.Plan.full(backend="eager"))

    assert all(word in result.artifacts[""]["FX graph"] for word in ("cos", "sin", "3.0"))
    assert (result.notes, result.environment.in_process) == ((), False)


def test_a_patch_that_cannot_be_sent_is_measured_here_and_named(measured, monkeypatch):
    lock = threading.Lock()
    monkeypatch.setattr(torch, "tanh", lambda x, lock=lock: x.cos())

    result = measured(stack_workload(), ce.Plan.regional(backend="eager"))

    assert "cos" in result.artifacts["0"]["FX graph"]
    assert result.notes[0].startswith("The patch to torch.tanh cannot be pickled")


def test_what_libraries_do_to_themselves_is_no_patch(session):
    model = llama()
    model.generate(tokens(), max_new_tokens=2)
    with ce.apply(model, ce.Plan().compile("model.layers.0", backend="aot_eager")):
        model(tokens(), labels=tokens()).loss.backward()
    torch.optim.AdamW(model.parameters()).step()
    session.workload = ce.Workload(model, tokens())

    imported = in_worker(session, lambda context: catalogue(relevant_modules(context.worker.module_names)))

    assert list(map(str, find_patches(imported))) == []


def test_a_workload_for_another_process_carries_the_patches(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "tanh", torch.cos)
    write_with_patches(stack_workload(), tmp_path / "workload.pt")
    end_spare()

    _, surroundings, _ = torch.load(tmp_path / "workload.pt", weights_only=False)

    assert {str(patch): patch.value for patch in surroundings.patches}["torch.tanh"] is torch.cos


def test_a_notebooks_progress_bars_and_compiled_library_functions_are_no_patch(measured, monkeypatch):
    import numpy.random
    import tqdm.notebook
    from huggingface_hub import _snapshot_download

    monkeypatch.setattr(_snapshot_download, "base_tqdm", tqdm.notebook.tqdm_notebook)
    result = measured(ce.Workload(llama(), tokens()), ce.Plan())
    assert (result.notes, result.environment.in_process) == ((), False)
    assert not is_users_module(sys.modules[type(numpy.random.default_rng).__module__])
