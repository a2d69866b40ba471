"""A linked plan that runs block by block."""

import torch
from torch import nn

import compile_explorer as ce
from tests.runtime.blocks import Block, Stack, rows, stack

LINKED = ce.Plan.linked(backend="aot_eager")


class MayBreak(Stack):
    breaks = False

    def forward(self, x):
        if self.breaks:
            torch._dynamo.graph_break()
        return super().forward(x)


def test_a_check_fails_for_it_unless_the_baseline_was_no_better(tmp_path):
    def check(breaks, **keywords):
        model = MayBreak(Block() for _ in range(3))
        model.breaks = breaks
        return ce.check(ce.Workload(model, rows()), LINKED, in_process=True, **keywords)

    linked, broken = check(False), check(True)
    assert (linked.ok, broken.ok) == (True, False)
    assert "not linked" in broken.problems[0]
    for before in (linked, broken):
        before.save(tmp_path / "ok.json")
        assert check(True, baseline=tmp_path / "ok.json").ok is (before is broken)


def test_a_global_hook_that_the_graph_cannot_take_loses_no_call_and_ends_with_the_hook():
    model = stack()
    with ce.apply(model, LINKED) as applied:
        model(rows())
        with nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output * 1.1):
            model(rows())
        model(rows())
    status = applied.status()["layers.1"]
    assert (status.calls, status.eager_calls) == (3, 1)
    assert "Not linked in 1 of its 3 calls" in " ".join(status.notes)


def test_a_training_step_that_cannot_be_linked_is_traced_as_a_whole_only_once():
    model = MayBreak(Block() for _ in range(3))
    model.breaks = True
    applied = ce.apply(model, LINKED)
    model(rows()).sum().backward()
    compilations = applied.compilations
    model(rows()).sum().backward()
    assert applied.compilations == compilations
