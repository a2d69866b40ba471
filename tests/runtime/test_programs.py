"""Drawn programs run on a model under a plan and on its eager twin, and must not be able to tell them apart."""

import copy
import re
from contextlib import ExitStack

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache

import compile_explorer as ce
from tests.models import CountingBackend
from tests.runtime.blocks import Gated, gradients, rows

DEPTH = 3


class Remembers(Gated):
    def forward(self, x, cache=None):
        if cache is not None:
            keys, _ = cache.update(x[None, None], x[None, None], self.index)
            x = x + keys[0, 0].mean(0)
        return super().forward(x * 0.5 if self.training else x)


def patched_forward(self, x, cache=None):
    return self.linear(x).cos() + x


class Model(nn.Module):
    """Notes for each layer whether the backend ran a graph in its last call."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Remembers(index) for index in range(DEPTH))

    def forward(self, x, graph_runs=lambda: 0, cache=None, checkpointing=None):
        self.ran_a_graph = []
        for layer in self.layers:
            before = graph_runs()
            x = (
                checkpoint(layer, x, use_reentrant=checkpointing == "reentrant")
                if checkpointing
                else layer(x, cache)
            )
            self.ran_a_graph.append(graph_runs() > before)
        return x


def two_steps_with_a_cache(model, x):
    cache = DynamicCache()
    return model(x, cache=cache), model(x, cache=cache), [layer.keys for layer in cache.layers]


def under(mode):
    return lambda model, x: mode()(model)(x.detach())


CALLS = {
    "gradients": lambda model, x: model(x),
    "no_grad": under(torch.no_grad),
    "inference": under(torch.inference_mode),
    "cache": torch.no_grad()(two_steps_with_a_cache),
    "vmap": lambda model, x: torch.vmap(model)(x.detach()[None]),
    "jvp": lambda model, x: torch.func.jvp(model, (x.detach(),), (torch.ones_like(x),)),
    "grad": lambda model, x: torch.func.grad(lambda x: model(x).sum())(x.detach()),
}
sizes = st.sampled_from([2, 3, 5])
layers = st.integers(0, DEPTH - 1)
limits = st.sampled_from([1, 2, 8])
# Eager itself recomputes something else than its forward once the model has changed.
between_steps = precondition(lambda self: not self.losses)


class Programs(RuleBasedStateMachine):
    inner_backend = "aot_eager"
    new_model = Model
    new_plan = ce.Plan.regional

    def __init__(self):
        super().__init__()
        self.model, self.twin = self.both = self.new_model(), self.new_model()
        self.backend = CountingBackend(self.inner_backend)
        self.applied = None
        self.swapped = set()
        self.served = {}
        """For each kind of call since the last change, the layers that ran a graph in it."""
        self.losses = []
        self.changes = ExitStack()

    def teardown(self):
        self.changes.close()
        torch.compiler.reset()

    def run(self, kind, program, size):
        ran = []

        def counted(x, **keywords):
            before = self.status()
            output, ran_a_graph = self.call_model(x, **keywords)
            self.check_status(before, ran_a_graph)
            ran.extend(ran_a_graph)
            return output

        actual, expected = program(counted, rows(size)), program(self.twin, rows(size))
        assert_close(actual, expected)
        was_served = self.served.setdefault((kind, size), ran)
        assert all(now or not then for then, now in zip(was_served, ran, strict=True)), "A graph was lost."
        return actual, expected

    def call_model(self, x, **keywords):
        return self.model(x, lambda: self.backend.calls, **keywords), self.model.ran_a_graph

    def status(self):
        return list(self.applied.status().values()) if self.applied else []

    def check_status(self, before, ran_a_graph):
        assert self.applied or not any(ran_a_graph)
        for index, (then, now, ran) in enumerate(zip(before, self.status(), ran_a_graph, strict=False)):
            if index in self.swapped:
                assert (ran, now.ran_compiled) == (False, False)
                continue
            assert (now.calls - then.calls, now.eager_calls - then.eager_calls) == (1, int(not ran))
            assert ran or (now.reason and not now.ran_compiled)
            assert not ran or now.graphs

    @initialize(limit=limits)
    def start(self, limit):
        self.apply(limit)
        self.call("gradients", 2)

    @rule(limit=limits)
    def apply(self, limit):
        self.applied = ce.apply(self.model, self.new_plan(backend=self.backend, recompile_limit=limit))
        self.swapped.clear()
        self.served.clear()

    @precondition(lambda self: self.applied)
    @rule()
    def undo(self):
        self.applied.undo()
        self.applied = None
        self.served.clear()

    @rule(kind=st.sampled_from(list(CALLS)), size=sizes)
    def call(self, kind, size):
        self.run(kind, CALLS[kind], size)

    @rule()
    def repeat_earlier_calls(self):
        for kind, size in list(self.served):
            if kind in CALLS:
                self.call(kind, size)

    @rule()
    def bad_input(self):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            self.model(rows(2, width=7))

    @rule(
        checkpointing=st.sampled_from(["non-reentrant", "reentrant", None]),
        batches=st.lists(sizes, min_size=1, max_size=3),
    )
    def forward(self, checkpointing, batches):
        for size in batches:
            outputs = self.run(checkpointing, lambda model, x: model(x, checkpointing=checkpointing), size)
            self.losses.append([output.square().mean() for output in outputs])

    @precondition(lambda self: self.losses)
    @rule(times=st.sampled_from([1, 2]))
    def backward(self, times):
        for model, losses in zip(self.both, zip(*self.losses, strict=True), strict=True):
            model.zero_grad()
            for left in reversed(range(times)):
                sum(losses).backward(retain_graph=bool(left))
        self.losses.clear()
        assert_close(gradients(self.model), gradients(self.twin), rtol=1e-4, atol=1e-5)

    @between_steps
    @rule(change=st.sampled_from(["hook", "global hook", "class", "mode", "freeze"]), index=layers)
    def change(self, change, index):
        def negate(module, inputs, output):
            return -output if isinstance(module, nn.Linear) else None

        if change == "global hook":
            self.changes.enter_context(nn.modules.module.register_module_forward_hook(negate))
        elif change == "class":
            self.changes.enter_context(pytest.MonkeyPatch.context()).setattr(
                Remembers, "forward", patched_forward
            )
        for model in self.both:
            if change == "hook":
                self.changes.enter_context(model.layers[index].linear.register_forward_hook(negate))
            elif change == "mode":
                model.train(not model.training)
            elif change == "freeze":
                model.layers[index].linear.requires_grad_(False)
        self.served.clear()
        self.call("gradients", 2)

    @between_steps
    @rule()
    def take_back_hooks_and_patches(self):
        self.changes.close()
        self.served.clear()

    @between_steps
    @rule(index=layers)
    def swap(self, index):
        for model in self.both:
            torch.manual_seed(index)
            model.layers[index] = Remembers(index)
        self.swapped.add(index)
        self.served.clear()
        self.call("gradients", 2)

    @rule(index=layers, is_deep=st.booleans())
    def copy(self, index, is_deep):
        """The copy gets other weights, and must use them."""
        outputs = []
        for model in self.both:
            layer = copy.deepcopy(model).layers[index] if is_deep else copy.copy(model.layers[index])
            torch.manual_seed(0)
            layer._modules = {**layer._modules, "linear": nn.Linear(8, 8)}
            outputs.append(layer(rows()))
        assert_close(*outputs)


class Plain(Model):
    """Notes nothing, since a linked graph would take the notes in."""

    def forward(self, x, cache=None, checkpointing=None):
        x = x * 1.5
        for layer in self.layers:
            x = (
                checkpoint(layer, x, use_reentrant=checkpointing == "reentrant")
                if checkpointing
                else layer(x, cache)
            )
        return x


class LinkedPrograms(Programs):
    new_model = Plain
    new_plan = ce.Plan.linked

    def call_model(self, x, **keywords):
        """The backend's count checks the status: a run for each block, and one for the product if they are linked."""
        before, runs = self.status(), self.backend.calls
        output = self.model(x, **keywords)
        pairs = list(zip(before, self.status(), strict=True))
        ran = [now.calls - now.eager_calls > then.calls - then.eager_calls for then, now in pairs]
        is_linked = bool(pairs) and all(
            calls_not_linked(then) == calls_not_linked(now) for then, now in pairs
        )
        assert self.backend.calls - runs == sum(ran) + (is_linked and not self.swapped >= set(range(DEPTH)))
        return output, ran or [False] * DEPTH

    @initialize(limit=limits)
    def start(self, limit):
        super().start(limit)
        assert not any(map(calls_not_linked, self.status()))


def calls_not_linked(status):
    return sum(int(count) for count in re.findall(r"Not linked in (\d+)", " ".join(status.notes)))


def run_programs(machine, examples, steps):
    # Shrinking would compile for minutes. The failing program is printed as it was drawn.
    quick = {"phases": [Phase.generate], "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=steps, **quick)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("disabled", "examples"), [("", 16), ("shortcut", 6), ("cache_view", 6), ("all", 4)])
def test_any_program_gets_eagers_results_and_a_true_status(disabled, examples, monkeypatch):
    monkeypatch.setenv("COMPILE_EXPLORER_DISABLE", disabled)
    run_programs(Programs, examples, steps=16)


@pytest.mark.slow
def test_so_it_does_under_a_linked_plan():
    run_programs(LinkedPrograms, examples=8, steps=16)


@pytest.mark.slow
def test_so_it_does_with_inductor_and_kernels_built_one_by_one(monkeypatch):
    class WithInductor(Programs):
        inner_backend = "inductor"

    monkeypatch.setenv("COMPILE_EXPLORER_DISABLE", "kernel_batching")
    run_programs(WithInductor, examples=2, steps=6)
