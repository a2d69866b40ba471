"""The worker measures the user's model as it is now, or says how it differs."""

import sys
import uuid
from importlib import import_module

import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer.protocol.fingerprint import folded
from compile_explorer.worker.stepping.steps import prepared_steps
from tests import toys
from tests.toys import CallJob, Scaled, rows, stack, stack_workload


def in_worker(session, function):
    return session.start(
        CallJob(lambda context: (context.worker.in_process, function(context.subject)))
    ).wait()


def output(subject):
    return subject.model(rows()).tolist()


def fused_step(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
    model(rows()).sum().backward()
    optimizer.step()


def through_numpy(model):
    model[0].linear.bias.detach().numpy()[3] += 1


@pytest.mark.parametrize(
    "write", [fused_step, through_numpy, lambda model: model[2].linear.weight.data.neg_()]
)
def test_writes_that_torch_does_not_count_reach_the_worker(session, write):
    model = stack()
    session.workload = ce.Workload(model, rows())
    before = in_worker(session, output)

    write(model)

    assert before != in_worker(session, output) == (False, model(rows()).tolist())


def test_folding_for_an_accelerator_sees_one_changed_byte_and_swapped_rows():
    content = torch.randn(100, 100)
    one_byte = content.view(torch.uint8).flatten().clone()
    one_byte[-1] += 1
    for changed in (one_byte, content.flip(0).view(torch.uint8).flatten()):
        assert not torch.equal(folded(changed), folded(content.view(torch.uint8).flatten()))


def test_a_global_hook_runs_in_the_worker_until_it_is_removed(session):
    session.workload = stack_workload()
    model = session.workload.model
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output * 2):
        assert in_worker(session, output) == (False, model(rows()).tolist())
    assert in_worker(session, output) == (False, model(rows()).tolist())


def test_a_hook_on_a_gradient_runs_in_the_worker(session):
    def gradient(subject):
        return torch.autograd.grad(subject.model(rows()).sum(), subject.model[0].linear.bias)[0].tolist()

    session.workload = stack_workload()
    session.workload.model[0].linear.bias.register_hook(torch.ones_like)
    assert in_worker(session, gradient) == (False, [1] * 16)


@pytest.mark.parametrize(("owner", "name"), [(Scaled, "scale"), (toys, "SHIFT")])
def test_changed_data_of_a_class_or_its_module_holds_in_the_worker_until_it_is_undone(session, owner, name):
    session.workload = ce.Workload(model := Scaled(), rows())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, 5.0)
        changed = in_worker(session, output)
        assert changed == (False, model(rows()).tolist())
    assert changed != in_worker(session, output) == (False, model(rows()).tolist())


def test_data_that_is_read_from_a_module_of_the_users_holds_in_the_worker(session, monkeypatch):
    monkeypatch.setattr(toys, "SHIFT", 5.0)
    session.workload = stack_workload(step=lambda model, x: toys.SHIFT)
    assert in_worker(session, lambda subject: subject.workload.step(None, None)) == (False, 5.0)


def test_an_optimizers_hooks_run_in_the_worker(session):
    def bias_after_a_step(context):
        with prepared_steps(context) as steps:
            return context.worker.in_process, steps.model[0].linear.bias[0].item()

    model = stack()
    optimizer = torch.optim.SGD(model.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.register_step_post_hook(lambda *_: model[0].linear.bias.data.fill_(7))
    session.workload = ce.Workload(model, rows(), "train", loss=torch.mean, optimizer=optimizer)
    assert session.start(CallJob(bias_after_a_step)).wait() == (False, 7)


def test_what_one_trial_leaves_in_the_workers_model_is_gone_for_the_next(measured, session):
    def clamp(model, x):
        model[0].linear.weight.data = model[0].linear.weight.data.clamp(0, 0)
        return model(x)

    measured(stack_workload(step=clamp), ce.Plan())
    assert in_worker(session, output) == (False, stack()(rows()).tolist())


def test_marked_sizes_stay_dynamic(measured):
    batches = [rows(4), rows(5)]
    for batch in batches:
        torch._dynamo.mark_dynamic(batch, 0)

    status = measured(ce.Workload(stack(), batches=batches), ce.Plan.full(backend="eager")).regions[""]

    assert (len(status.graphs), status.recompiles) == (1, ())


def test_autocast_that_a_step_turns_on_is_recorded(measured):
    def step(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x)

    assert measured(stack_workload(step=step), ce.Plan()).environment.autocast == "bfloat16"


def test_autocast_around_the_call_holds_in_its_trials():
    workload = stack_workload()
    with torch.autocast("cpu", torch.bfloat16):
        compared = ce.compare(workload, {"eager": ce.Plan()}, sampling_s=0, in_process=True, progress=False)
    assert (compared["eager"].environment.autocast, workload.autocast) == ("bfloat16", None)


SETTINGS = """
import dataclasses, enum, functools, pathlib, threading

@dataclasses.dataclass
class Config:
    scale: float = 1.0
    out: pathlib.Path = pathlib.Path("runs")

class Plain:
    scale = 1.0

class Flags:
    scale = 1.0

class Split(enum.Enum):
    TRAIN = 1
    def __init__(self, _): self.scale = 1.0

config, plain, lock, held = Config(), Plain(), threading.Lock(), Plain()

@functools.lru_cache
def cached(name): return Config()

def step(model, x):
    with lock:
        return [holder.scale for holder in (config, plain, Flags, Split.TRAIN, cached(name="a"), held)]
"""


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Makes a module of the user's that the worker can import too."""
    names = []

    def make(text):
        names.append(name := f"helper_{uuid.uuid4().hex}")
        (tmp_path / f"{name}.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        return import_module(name)

    yield make
    for name in names:
        del sys.modules[name]


def stepped(subject):
    return subject.workload.step(None, torch.ones(()))


def test_changed_objects_of_a_helper_module_hold_in_the_worker(session, imported):
    settings = imported(SETTINGS)
    session.workload = stack_workload(step=settings.step)
    assert in_worker(session, stepped) == (False, [1] * 6)

    own = (settings.config, settings.plain, settings.Flags, settings.Split.TRAIN, settings.cached(name="a"))
    for scale, holder in enumerate((*own, settings.Plain), 2):
        holder.scale = scale

    assert in_worker(session, stepped) == (False, [2, 3, 4, 5, 6, 7])


def test_a_modules_variable_that_is_read_by_a_computed_name_holds_in_the_worker(session, imported):
    settings = imported("SCALE = 1")
    caller = imported(f"import {settings.__name__} as s\nstep = lambda model, x, n='SCALE': getattr(s, n)")
    settings.SCALE, session.workload = 2, stack_workload(step=caller.step)
    assert in_worker(session, stepped) == (False, 2)


@pytest.mark.parametrize("read", ["globals()[n]", "eval(n)", "getattr(sys.modules[__name__], n)"])
def test_also_a_variable_of_the_functions_own_module(session, imported, read):
    own = imported(f"import sys\nSCALE = 1\ndef step(model, x): n = 'scale'.upper(); return {read}")
    own.SCALE, session.workload = 2, stack_workload(step=own.step)
    assert in_worker(session, stepped) == (False, 2)


def test_also_a_variable_of_a_module_that_the_model_holds(session, imported):
    settings, session.workload = imported("SCALE = 1"), stack_workload()
    settings.SCALE, session.workload.model.settings = 2, settings
    assert in_worker(session, lambda subject: subject.model.settings.SCALE) == (False, 2)


def test_an_object_of_a_helper_module_that_cannot_be_sent_is_named(session, imported):
    settings, events = imported(SETTINGS), []
    settings.plain.scale, settings.plain.lock = 2, settings.lock
    session.workload = stack_workload(step=settings.step)

    assert session.start(CallJob(lambda context: stepped(context.subject)), events.append).wait()[1] == 2
    assert f"{settings.__name__}.plain cannot be pickled" in str(events)


@pytest.mark.parametrize(
    "text",
    [
        "@torch.library.custom_op('NS::twice', mutates_args=())\n"
        "def twice(x: torch.Tensor) -> torch.Tensor: return x * 2",
        "library = torch.library.Library('NS', 'DEF')\nlibrary.define('twice(Tensor x) -> Tensor')\n"
        "library.impl('twice', lambda x: x * 2, 'CPU')",
        "torch.library.define('NS::twice', '(Tensor x) -> Tensor')\n"
        "torch.library.impl('NS::twice', 'cpu', lambda x: x * 2)",
    ],
    ids=["custom_op", "Library", "define"],
)
@pytest.mark.parametrize("in_a_cell", [False, True])
def test_an_operator_of_the_users_is_there_for_the_trial(session, imported, text, in_a_cell):
    namespace = f"own_{uuid.uuid4().hex}"
    text, cell = "import torch\n" + text.replace("NS", namespace), {"__name__": "__main__"}
    exec(text, cell) if in_a_cell else imported(text)
    caller = imported(f"import torch\ndef step(model, x): return torch.ops.{namespace}.twice(x).item()")
    session.workload = stack_workload(step=caller.step)

    assert in_worker(session, stepped) == (in_a_cell, 2)
