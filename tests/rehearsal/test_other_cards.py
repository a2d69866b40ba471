"""A compiled file on cards that are not there. Inductor, its caches and Triton's compiler are real.

The generated code runs on fake tensors. Only loading a binary, launching it and timing its candidates are planted.
"""

import re
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest
import torch

import compile_explorer as ce
from compile_explorer.torch_private.measuring.trials import empty_compile_caches
from tests.rehearsal.blocks import Plain, stack

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*data pointer of FakeTensor"),
    pytest.mark.usefixtures("cuda_build"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="its cards are ones that are not there"),
]
PLAN = ce.Plan.regional(backend="inductor", on_error="raise")


@dataclass
class Seen:
    built: int = 0
    """How often Triton's compiler got as far as a binary."""
    tuned: int = 0
    cards: set = field(default_factory=set)
    """Of each launch's kernel, stream and tensors."""
    choices: dict = field(default_factory=dict)


@contextmanager
def on_card(index, model, file=None):
    """As a new process with empty caches. Gives the applied plan, an input, and what the card has seen."""
    from torch._inductor import config
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch.compiler._cache import CacheArtifactManager
    from triton.backends.nvidia.compiler import CUDABackend

    from compile_explorer.torch_private.rehearsing.absent_card import some_card
    from compile_explorer.torch_private.rehearsing.fakes_with_values import FakesWithValues
    from compile_explorer.torch_private.rehearsing.unlaunched import _OPTIONS
    from compile_explorer.worker.diagnosing.fake_steps import _swap_in_fakes

    card, fakes, seen = torch.device("cuda", index), FakesWithValues(has_weights=False), Seen()
    make_cubin, guards = CUDABackend.make_cubin, torch._C._dynamo.guards

    def build(*args):
        seen.built += 1
        return make_cubin(*args)

    def launch(kernel, *args, stream):
        if len(kernel.compile_results) > 1:
            seen.tuned += 1
            kernel.compile_results = kernel.compile_results[-1:]
            kernel.save_cache_hook(kernel.compile_results[0].config, 0)
        seen.choices[kernel.inductor_meta["kernel_name"]] = str(kernel.compile_results[0].config)
        tensors = (each.device.index for each in args if isinstance(each, torch.Tensor))
        seen.cards |= {kernel.device_props.index, stream, *tensors}

    def allocate(size, stride, dtype):
        return torch.empty_strided(size, stride, dtype=dtype, device=card)

    torch.compiler.reset()
    with (
        empty_compile_caches(),
        CacheArtifactManager.with_fresh_cache(),
        some_card(index),
        pytest.MonkeyPatch.context() as patch,
        config.patch(_OPTIONS | {"dynamic_scale_rblock": False}),  # It reads a loaded binary's registers.
        torch.autograd.set_multithreading_enabled(False),
    ):
        patch.delenv("TRITON_CACHE_DIR", raising=False)  # As by default, each card has a folder of its own.
        patch.setattr(CUDABackend, "make_cubin", build)
        patch.setattr(triton_helpers, "set_driver_to_gpu", lambda: None)
        patch.setattr(CachingAutotuner, "_make_launchers", lambda kernel: None)
        patch.setattr(CachingAutotuner, "run", launch)
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: index)
        patch.setattr(guards, "_empty_strided_cuda", allocate)
        patch.setattr(
            guards, "_reinterpret_tensor", lambda tensor, size, stride, at=0: tensor.as_strided(size, stride)
        )
        _swap_in_fakes(model, fakes, card, card)
        x = fakes.like(torch.ones(512, 8), card)
        with fakes.mode, ce.apply(model, PLAN, compiled=file) as applied:
            yield applied, x, seen


def train(index, file=None, save=None, block=Plain):
    model = stack(block, block)
    with on_card(index, model, file) as (applied, x, seen):
        model(x.requires_grad_()).sum().backward()
        if save:
            applied.save_compiled(save)
        return applied.status()["0"], seen


@pytest.fixture
def saved(tmp_path):
    _, first = train(0, save=tmp_path / "file")
    assert (first.built > 0, first.tuned > 0, first.cards) == (True, True, {0})
    return tmp_path / "file", first


def test_no_card_of_the_kind_builds_or_tunes_a_kernel_and_each_launches_only_on_itself(saved, tmp_path):
    file, first = saved
    status, same = train(0, file)
    assert (same.built, same.tuned, same.cards, same.choices) == (0, 0, {0}, first.choices)
    assert (status.graphs_from_file, status.notes) == (status.graphs, ())

    status, other = train(1, file, save=(again := tmp_path / "again"))
    assert (other.built, other.tuned, other.cards, other.choices) == (0, 0, {1}, first.choices)
    assert status.graphs_from_file == ()
    assert re.search(
        r"on cuda:0, .* again for cuda:1\. The file held ([1-9]\d*) of its \1 built", status.notes[0]
    )

    _, back = train(0, again)
    assert (back.built, back.tuned, back.cards, back.choices) == (0, 0, {0}, first.choices)


class Edited(Plain):
    def forward(self, x):
        return self.linear(x).sin()


def test_an_edited_kernel_is_built_anew_on_another_card(saved):
    status, seen = train(1, saved[0], block=Edited)
    held, needed = map(int, re.search(r"held (\d+) of its (\d+)", status.notes[0]).groups())
    assert (needed - held, seen.cards) == (seen.built, {1})
    assert seen.built > 0


def test_kernels_that_cannot_be_taken_over_cost_a_normal_compile(saved, monkeypatch):
    from compile_explorer.torch_private import other_cards

    monkeypatch.delattr(other_cards, "_OnTheHost")
    status, seen = train(1, saved[0])
    assert (status.state, seen.built, seen.cards) == ("compiled", saved[1].built, {1})
    assert "could not be used (NameError" in status.notes[0]
