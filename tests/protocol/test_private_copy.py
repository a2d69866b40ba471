"""A trial in the user's process changes nothing of theirs. What it cannot copy, it refuses to use."""

import contextlib
import contextvars
import functools
import gc
import itertools
import os
import queue
import random
import sys
import tempfile
import threading
import types
import warnings
import weakref

import numpy
import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import WorkloadError
from compile_explorer.protocol.private_copy import private_copy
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


def test_a_model_that_cannot_be_pickled_stays_as_it_was():
    model = Restless()
    before = weights(model)

    with pytest.warns(ce.ExplorerWarning, match="measured in this process"):
        result = ce.measure(ce.Workload(model, rows()), CAPTURED, sampling_s=0, warm_compile=False)

    assert_unchanged(model, before)
    assert (model.memory[0].item(), model.history) == (0, [])
    assert (states(result), result.environment.in_process) == (["compiled", "reused", "reused"], True)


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
    assert len(biases) > 1 or schedule.last_epoch == 1
    return loss
"""


def test_a_step_that_uses_the_notebooks_own_model_and_optimizer_trains_copies_of_them():
    model, biases = stack(), set()
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    cell = {"__name__": "__main__", "model": model, "optimizer": optimizer, "schedule": schedule}
    exec(NOTEBOOK, cell)
    cell |= {"biases": biases, "report": biases.add}
    before = weights(model)

    result = here(ce.Workload(model, rows(), step=cell["step"]))

    assert_unchanged(model, before)
    assert (len(optimizer.state), schedule.last_epoch) == (0, 0)
    assert (biases, result.notes) == (set(), ())
    assert all(status.ran_compiled for status in result.regions.values())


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


def test_a_real_model_under_adapters_and_a_plan_is_copied_without_the_plan():
    peft = pytest.importorskip("peft")
    model = build("llama", num_hidden_layers=2)
    model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    model(input_ids=tokens(), output_hidden_states=True)

    with ce.apply(model, CAPTURED) as applied:
        copy = private_copy(ce.Workload(model, kind="train"))
        copy.workload.model(input_ids=tokens())

    assert {status.calls for status in applied.status().values()} == {0}


def in_a_cell(text, **variables):
    cell = {"__name__": "__main__", "torch": torch, "nn": nn, "functools": functools, **variables}
    exec(text, cell)
    return cell


def helper_module(text):
    module = types.ModuleType("helpers")
    exec(text, vars(module))
    return module


# Each defines `bump()`, which changes something and gives the number of its calls so far.
COUNTERS = {
    "list": "log = []\ndef bump(): log.append(1); return len(log)",
    "iterator": "numbers = iter(range(1, 10**6))\ndef bump(): return next(numbers)",
    "bound method": "numbers = iter(range(1, 10**6))\nbump = numbers.__next__",
    "array": "import numpy\ntotal = numpy.zeros(1)\ndef bump(): total[0] += 1; return total[0]",
    "global": "n = 0\ndef add():\n global n\n n += 1\ndef read(): return n\ndef bump(): add(); return read()",
    "nonlocal": (
        "def make():\n n = 0\n def add():\n  nonlocal n\n  n += 1\n return add, lambda: n\n"
        "add, read = make()\ndef bump(): add(); return read()"
    ),
    "default": "def bump(log=[]): log.append(1); return len(log)",
    "function attribute": "def bump(): bump.n += 1; return bump.n\nbump.n = 0",
    "class attribute": "class Count: n = 0\ndef bump(): Count.n += 1; return Count.n",
    "own class": (
        "class Count:\n n = 0\n def __call__(self): type(self).n += 1; return self.n\nbump = Count()"
    ),
    "base class": (
        "class Base:\n log = []\n def add(self): self.log.append(1)\n"
        "class Count(Base):\n def add(self): super().add(); return len(self.log)\nbump = Count().add"
    ),
    "property": (
        "log = []\nclass Count:\n __slots__ = ('x',)\n @property\n def n(self): log.append(1); return len(log)\n"
        "def bump(): return Count().n"
    ),
    "decorated": "log = []\n@torch.no_grad()\ndef bump(): log.append(1); return len(log)",
    "cached": (
        "import itertools\nlog = []\n@functools.lru_cache(0)\ndef bump(): log.append(1); return len(log)"
    ),
    "cached result": "@functools.cache\ndef log(): return []\ndef bump(): log().append(1); return len(log())",
    "cached by arguments": (
        "@functools.lru_cache(4, typed=True)\ndef log(a, b): return []\nlog(0, 0)\n"
        "def bump(): log(1, b=2).append(1); return len(log(1, b=2))"
    ),
    "globals()": "log = []\ndef bump(): globals()['log'].append(1); return len(globals()['log'])",
    "thread's own": (
        "import threading\nlocal = threading.local(); local.n = 0\ndef bump(): local.n += 1; return local.n"
    ),
    "enum member": (
        "import enum\nclass Split(enum.Enum):\n A = 1\n def __init__(self, _): self.log = []\n"
        "def bump(): Split.A.log.append(1); return len(Split.A.log)"
    ),
    "enum method": (
        "import enum\nlog = []\nclass Split(enum.Enum):\n A = 1\n def n(self): log.append(1); return len(log)\n"
        "def bump(): return Split.A.n()"
    ),
    "operator": (
        "log = []\n@torch.library.custom_op('copied::count', mutates_args=())\n"
        "def count(x: torch.Tensor) -> torch.Tensor: log.append(1); return x * len(log)\n"
        "def bump(): return torch.ops.copied.count(torch.ones(())).item()"
    ),
    "partial": "bump = functools.partial(lambda log: log.append(1) or len(log), [])",
    "weak reference": (
        "import weakref\nclass Count: pass\ncount = Count(); count.n = 0\nweak = weakref.ref(count)\n"
        "def bump(): weak().n += 1; return weak().n"
    ),
    "finalizer": (
        "class Count:\n def __del__(self): closed.append(1)\nclosed, count = [], Count(); count.n = 0\n"
        "def bump(): count.n += 1; return count.n + len(closed)"
    ),
    "locked": (
        "import threading\nlock, log = threading.Condition(), []\n"
        "def bump():\n with lock: log.append(1); return len(log)"
    ),
    "autograd function": (
        "log = []\nclass Noting(torch.autograd.Function):\n forward = staticmethod(lambda ctx, x: x + 1)\n"
        " backward = staticmethod(lambda ctx, gradient: log.append(1) or gradient)\n"
        "def bump(): Noting.apply(torch.ones((), requires_grad=True)).backward(); return len(log)"
    ),
    "list in a module": "def bump(): helpers.log.append(1); return len(helpers.log)",
    "number in a module": "def bump(): helpers.add(); return helpers.n",
}


@pytest.mark.parametrize("kind", COUNTERS)
def test_a_copy_goes_on_from_the_users_state_and_leaves_that_alone(kind):
    helpers = helper_module("log, n = [], 0\ndef add():\n global n\n n += 1")
    cell = in_a_cell(COUNTERS[kind] + "\nstep = lambda model, x: bump()", helpers=helpers)
    assert cell["bump"]() == 1

    copy = private_copy(ce.Workload(nn.Identity(), rows(), step=cell["step"]))
    with copy.in_force():
        counted = [copy.workload.step(None, None) for _ in range(2)]
    copy.discard()

    assert (counted, cell["bump"]()) == ([2, 3], 2)


NOTING = """
shapes, calls = [None], 0

@torch.compiler.allow_in_graph
def opaque(x, unused=[]):
    print(end="")
    return x * 2

class Noting(nn.Linear):
    def forward(self, x):
        global calls
        calls = 1
        shapes[0] = x.shape
        return opaque(super().forward(x))
"""


@pytest.mark.parametrize("job", [ce.measure, ce.profile, ce.check, ce.blame])
def test_no_job_changes_what_a_compiled_forward_reaches(job):
    cell = in_a_cell(NOTING)
    workload = ce.Workload(nn.Sequential(cell["Noting"](16, 16)), rows())
    quick = {"sampling_s": 0, "warm_compile": False} if job is ce.measure else {"progress": False}

    found = job(workload, ce.Plan().compile("0", backend="eager"), in_process=True, **quick)

    assert (cell["shapes"], cell["calls"]) == ([None], 0)
    assert (found.regions["0"].state, found.regions["0"].breaks) == ("compiled", ())


def test_code_that_leads_to_no_state_stays_itself():
    copy = private_copy(stack_workload(step=torch.no_grad()(lambda model, x: model(x))))
    assert (type(copy.workload.model[0]), copy.namespaces) == (type(stack()[0]), [])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        ("next(stream)", r"uses stream \(generator\).*batches="),
        ("next(held['train'])", r"uses held\['train'\] \(_SingleProcessDataLoaderIter\).*batches="),
        ("print(1, file=model.log)", r"uses model.log \(TextIOWrapper\).*Leave it out"),
        ("jobs.get()", r"uses jobs \(Queue\)"),
        ("with suppress(Exception): next(stream)", "uses stream"),
        ("import helpers; helpers.log.append(1)", "step imports helpers as it runs"),
        ("import sys; sys.modules['helpers'].log.append(1)", "step looks up helpers by name"),
        ("globals()['HELD'.lower()].clear()", r"uses __main__.held"),
    ],
)
def test_a_step_that_uses_what_cannot_be_copied_is_refused_by_name(use, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "helpers", helpers := helper_module("log = []"))
    model, stream, jobs = nn.Identity(), (number for number in itertools.count()), queue.Queue()
    held = {"train": iter(torch.utils.data.DataLoader(range(9)))}
    variables = {"stream": stream, "held": held, "jobs": jobs, "suppress": contextlib.suppress}
    step = in_a_cell(f"def step(model, x):\n {use}\n return x", **variables)["step"]

    with (tmp_path / "log").open("w") as model.log, pytest.raises(WorkloadError, match=message):
        here(ce.Workload(model, rows(), step=step), ce.Plan())

    assert (next(stream), next(held["train"]), (tmp_path / "log").read_text(), helpers.log) == (0, 0, "", [])


def test_what_cannot_be_copied_does_no_harm_while_the_step_leaves_it_alone(tmp_path):
    model = stack()
    model.stream = (number for number in itertools.count())
    with (tmp_path / "log").open("w") as model.log, tempfile.NamedTemporaryFile() as model.scratch:
        assert here(ce.Workload(model, rows())).matches_eager is True
        gc.collect()
        assert not model.log.closed


def test_the_callers_own_variables_hold_in_a_trial_and_its_settings_come_back():
    local, variable = threading.local(), contextvars.ContextVar("log")
    local.scale = 2
    variable.set([2])

    def step(model, x):
        assert local.scale == variable.get()[0] == 2
        variable.get().append(1)
        os.environ["SET_BY_A_STEP"] = "1"
        torch.set_float32_matmul_precision("medium")
        return model(x)

    here(stack_workload(step=step), ce.Plan())

    assert (variable.get(), os.environ.get("SET_BY_A_STEP")) == ([2], None)
    assert torch.get_float32_matmul_precision() == "highest"


def test_a_mode_around_the_call_is_refused():
    workload = stack_workload()
    with torch.overrides.BaseTorchFunctionMode(), pytest.raises(ce.ExplorerError, match="Mode is active"):
        here(workload)


class Unrepeatable(nn.Linear):
    def __setstate__(self, state):
        raise RuntimeError("one of a kind")


def test_an_object_whose_copy_fails_is_refused_by_its_class():
    with pytest.raises(WorkloadError, match=r"Unrepeatable cannot be copied.*one of a kind.*deepcopy"):
        here(ce.Workload(nn.Sequential(Unrepeatable(16, 16)), rows()), ce.Plan())


def test_a_patch_and_a_global_hook_run_as_copies_and_only_while_their_caller_waits(monkeypatch):
    calls, tanh, workload = [], torch.tanh, stack_workload()
    monkeypatch.setattr(torch, "tanh", patch := lambda x: calls.append("patch") or tanh(x).cos())

    with nn.modules.module.register_module_forward_hook(lambda *_: calls.append("hook")):
        result = here(workload)
        assert (calls, torch.tanh) == ([], patch)
        with (
            Session(workload, in_process=True, in_background=True) as session,
            pytest.raises(WorkloadError, match=r"patch to torch\.tanh holds objects of yours"),
        ):
            session.start(MeasureJob(ce.Plan(), 0)).wait()
        workload.model(rows())

    assert "cos" in result.artifacts["0"]["FX graph"]
    assert set(calls) == {"patch", "hook"}


@pytest.mark.slow
@pytest.mark.parametrize("in_process", [False, True])
def test_a_trainers_own_step_is_measured_on_a_copy_of_the_trainer(measured, in_process, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    from transformers import Trainer, TrainingArguments

    def step(model, batch):
        loss = trainer.training_step(model, batch)
        trainer.optimizer.step()
        trainer.lr_scheduler.step()
        trainer.state.global_step += 1
        model.zero_grad()
        return loss

    def state():
        adam = trainer.optimizer.state[model.lm_head.weight]["step"].item()
        return adam, trainer.lr_scheduler.last_epoch, trainer.state.global_step

    model, batch = build("llama", num_hidden_layers=2), {"input_ids": tokens(), "labels": tokens()}
    arguments = TrainingArguments(tmp_path, max_steps=1, use_cpu=True, bf16=True, save_strategy="no")
    try:
        trainer = Trainer(model, arguments, train_dataset=[{k: v[0] for k, v in batch.items()}] * 16)
        trainer.train()
        before = weights(model)
        result = (here if in_process else measured)(ce.Workload(model, batch, step=step), CAPTURED)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()

    assert (states(result), result.matches_eager, state()) == (["compiled", "reused"], True, (1, 1, 1))
    assert result.environment.in_process == in_process
    assert_unchanged(model, before)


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


def test_beside_a_free_notebook_dropout_is_not_compared_and_its_draws_are_told():
    with Session(ce.Workload(stack(dropout=0.5), rows()), in_process=True, in_background=True) as session:
        result = session.start(MeasureJob(CAPTURED, 0, False)).wait()

    assert (result.matches_eager, "Use the worker" in result.notes[-1]) == (None, True)
    assert "draws them from your own generators" in result.notes[0]


def test_the_copy_is_gone_after_its_trial():
    workload = ce.Workload(stack(24), rows(width=24), "train", loss=torch.mean)
    here(workload, ce.Plan.regional(backend="aot_eager"))

    gc.collect()
    alive = [held for held in gc.get_objects() if type(held) is nn.Parameter and held.shape == (24, 24)]
    assert len(alive) == 3


def test_dynamo_can_still_delete_its_globals_from_a_discarded_copy():
    cell = in_a_cell("log = []\ndef step(model, x):\n x = x + len(log)\n print(end='')\n return x * 2")
    copy = private_copy(ce.Workload(nn.Identity(), rows(), step=cell["step"]))
    torch.compile(copy.workload.step, backend="eager")(None, rows())
    variables = copy.workload.step.__globals__
    added = [name for name in variables if name.startswith("__resume")]

    copy.discard()

    assert added
    assert [variables[name] for name in (*added, "log")] == [None] * (len(added) + 1)
