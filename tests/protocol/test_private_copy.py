"""A trial in the user's process changes nothing of theirs, or names what it may change."""

import gc
import random
import threading
import warnings
import weakref

import numpy
import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import TrialError
from compile_explorer.protocol.private_copy import NeedsConsent, private_copy
from compile_explorer.sessions.session import Session
from compile_explorer.worker.jobs.measure_job import MeasureJob
from tests.models import build, tokens
from tests.toys import rows, stack, stack_workload, states

CAPTURED = ce.Plan.regional(backend="eager")


def here(workload, plan=CAPTURED):
    with warnings.catch_warnings(action="ignore", category=ce.ExplorerWarning):
        return ce.measure(workload, plan, sampling_s=0, warm_compile=False, in_process=True)


def weights(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def assert_unchanged(module, before):
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


class Restless(nn.Module):
    """It writes in each way that a probe of one step misses."""

    def __init__(self):
        super().__init__()
        self.blocks, self.lock = stack(), threading.Lock()
        self.register_buffer("codebook", torch.ones(1024, 512))
        self.memory, self.history = [torch.zeros(1)], []

    def forward(self, x):
        weight = self.blocks[0].linear.weight
        weight.data = weight.data.clamp(-0.1, 0.1)
        self.memory[0].add_(1)
        self.history.append(1)
        if len(self.history) > 9:
            self.codebook.mul_(0.9)
        return self.blocks(x)


def test_a_model_that_cannot_be_pickled_stays_as_it_was_and_what_is_shared_is_named():
    model = Restless()
    before = weights(model)

    with pytest.warns(ce.ExplorerWarning) as caught:
        result = ce.measure(ce.Workload(model, rows()), CAPTURED, sampling_s=0, warm_compile=False)

    assert_unchanged(model, before)
    assert (model.memory[0].item(), model.history) == (0, [])
    assert (states(result), result.environment.in_process) == (["compiled", "reused", "reused"], True)
    assert str(caught[-1].message).endswith("shares what cannot be copied: lock (lock).")


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.register_buffer("centre", torch.zeros(16))

    def forward(self, output):
        self.centre.lerp_(output.detach().mean(0), 0.1)
        return ((output - self.centre) * self.scale).square().mean()


def test_training_leaves_the_loss_and_a_pending_backward_alone():
    model, loss = stack(), Centred()
    pending = model(rows()).sum()

    result = here(ce.Workload(model, rows(), "train", loss=loss))

    assert (result.matches_eager, result.notes) == (True, ())
    assert (loss.centre.count_nonzero(), loss.scale.grad) == (0, None)
    pending.backward()


NOTEBOOK = """
def update():
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()

def step(_, x):
    loss = model(x).square().mean()
    loss.backward()
    update()
    report(float(model[0].linear.bias.detach().sum()))
    return loss
"""


def test_a_step_that_uses_the_notebooks_own_model_and_optimizer_trains_copies_of_them():
    model, biases = stack(), set()
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    cell = {"__name__": "__main__", "model": model, "optimizer": optimizer, "schedule": schedule}
    exec(NOTEBOOK, cell)
    cell["report"] = biases.add
    before = weights(model)

    result = here(ce.Workload(model, rows(), step=cell["step"]))

    assert_unchanged(model, before)
    assert (len(optimizer.state), schedule.last_epoch) == (0, 0)
    assert len(biases) > 10
    assert all(status.ran_compiled for status in result.regions.values())
    risk, remark = result.notes
    assert risk.startswith("Your code reaches report through a closure")
    assert "model, optimizer, schedule through a closure" in remark


def test_a_hook_and_a_loss_that_share_a_table_share_its_copy():
    class Distilling(nn.Module):
        def forward(self, output):
            return self.features["hidden"].square().mean() + output.mean()

    model, loss, features = stack(), Distilling(), {}
    loss.features = features
    model[1].register_forward_hook(lambda module, inputs, output: features.update(hidden=output))

    assert here(ce.Workload(model, rows(), "train", loss=loss), ce.Plan()).matches_eager is True
    assert features == {}


def test_a_compiled_loss_reads_the_copy_of_a_global():
    cell = {"__name__": "__main__", "head": nn.Linear(16, 1)}
    exec("loss = lambda output: head(output).mean()", cell)

    result = here(
        stack_workload(kind="train", loss=cell["loss"]), ce.Plan().compile_functions(backend="eager")
    )

    assert (result.loss.state, result.matches_eager, cell["head"].weight.grad) == ("compiled", True, None)


class Tagged(nn.Parameter):
    pass


def test_a_copy_keeps_ties_views_classes_hooks_and_weak_references():
    model = stack()
    model[1].linear.weight = model[0].linear.weight
    model.row, model.owner = model[0].linear.weight.detach()[0], weakref.ref(model)
    model[2].linear.bias = Tagged(torch.ones(16))
    model[0].linear.bias.register_hook(torch.zeros_like)
    nn.utils.parametrizations.weight_norm(model[2].linear)

    twin = private_copy(ce.Workload(model, rows())).workload.model
    twin(rows()).sum().backward()

    assert twin[1].linear.weight is twin[0].linear.weight
    assert twin.row.data_ptr() == twin[0].linear.weight.data_ptr() != model.row.data_ptr()
    assert (twin.owner(), type(twin[2].linear.bias)) == (twin, Tagged)
    assert twin[0].linear.bias.grad.count_nonzero() == 0
    assert torch.equal(twin(rows()), model(rows()))
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_the_optimizer_of_a_copy_holds_its_scripted_parameters():
    model = nn.Sequential(torch.jit.script(nn.Linear(16, 16)))
    workload = ce.Workload(model, rows(), "train", optimizer=torch.optim.SGD(model.parameters()))

    twin = private_copy(workload).workload

    assert set(twin.optimizer.param_groups[0]["params"]) == set(twin.model.parameters())
    assert twin.model[0].weight.data_ptr() != model[0].weight.data_ptr()


def test_a_real_model_under_adapters_and_a_plan_is_copied_without_a_word():
    peft = pytest.importorskip("peft")
    model = build("llama", num_hidden_layers=2)
    model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    model(input_ids=tokens(), output_hidden_states=True)

    with ce.apply(model, CAPTURED) as applied:
        copy = private_copy(ce.Workload(model, kind="train"))
        copy.workload.model(input_ids=tokens())

    assert (copy.remarks, copy.risks) == ((), ())
    assert {status.calls for status in applied.status().values()} == {0}


def test_a_caller_that_asks_first_gets_the_question_before_any_step():
    log = []
    with Session(stack_workload(step=lambda model, x: log.append(1) or model(x)), in_process=True) as session:
        session.asks_first = True
        with pytest.raises(NeedsConsent, match="reaches log through a closure"):
            session.start(MeasureJob(ce.Plan(), 0)).wait()
    assert log == []


class Unrepeatable(nn.Linear):
    def __setstate__(self, state):
        raise RuntimeError("one of a kind")


def test_what_cannot_be_copied_at_all_runs_only_while_its_caller_waits():
    workload = ce.Workload(Unrepeatable(16, 16), rows())

    assert "runs on your own objects" in here(workload, ce.Plan()).notes[0]
    with (
        Session(workload, in_process=True, in_background=True) as session,
        pytest.raises(TrialError, match=r"one of a kind.*Use ce\.measure"),
    ):
        session.start(MeasureJob(ce.Plan(), 0)).wait()


def draw():
    return torch.rand(()).item(), random.random(), numpy.random.rand()


def seed():
    for set_seed in (torch.manual_seed, random.seed, numpy.random.seed):
        set_seed(7)


def test_beside_a_free_notebook_no_generator_is_seeded_or_wound_back():
    workload, drawn = stack_workload(), []

    def drawing_in_a_compile(graph, example_inputs):
        user = threading.Thread(target=lambda: drawn.append(draw()))
        user.start()
        user.join()
        return graph.forward

    seed()
    with Session(workload, in_process=True, in_background=True) as session:
        result = session.start(MeasureJob(ce.Plan.regional(backend=drawing_in_a_compile), 0)).wait()
    drawn.append(draw())

    seed()
    assert drawn == [draw() for _ in range(3)]
    assert (result.matches_eager, result.notes) == (True, ())


def test_beside_a_free_notebook_dropout_is_still_compared_and_its_draws_are_told():
    with Session(ce.Workload(stack(dropout=0.5), rows()), in_process=True, in_background=True) as session:
        result = session.start(MeasureJob(CAPTURED, 0, False)).wait()

    assert result.matches_eager is True
    assert "draws them from your own generators" in result.notes[0]


def test_the_copy_is_gone_after_its_trial():
    workload = ce.Workload(stack(24), rows(width=24), "train", loss=torch.mean)
    here(workload, ce.Plan.regional(backend="aot_eager"))

    gc.collect()
    alive = [held for held in gc.get_objects() if type(held) is nn.Parameter and held.shape == (24, 24)]
    assert len(alive) == 3
