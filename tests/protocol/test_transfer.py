"""What reaches the worker is what the user has."""

import linecache
import sys
import threading
import weakref

import pytest
import torch
from torch import nn

import compile_explorer as ce
from tests.models import build, tokens
from tests.toys import TRACED, CallJob, rows, stack, stack_workload, states

CELL = """
import torch
import torch.nn.functional as F

SCALE = 3

class Cell(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.activation = lambda x: F.relu(x) * SCALE

    def forward(self, x):
        return F.gelu(self.activation(x))

model = torch.nn.Sequential(Cell(), Cell())
step = lambda model, x: model(x).sum() + torch.backends.cudnn.benchmark
backend = lambda graph, example_inputs: graph.forward
"""


def in_worker(session, function):
    is_here, value = session.start(
        CallJob(lambda context: (context.worker.in_process, function(context)))
    ).wait()
    assert not is_here
    return value


def test_classes_and_lambdas_of_a_notebook_cell_are_measured(measured):
    cell = {"__name__": "__main__"}
    exec(CELL, cell)
    plan = ce.Plan.regional(backend=cell["backend"])

    result = measured(ce.Workload(cell["model"], rows(), step=cell["step"]), plan)

    assert (states(result), result.environment.in_process) == (["compiled", "reused"], False)
    assert result.plan == plan


def test_a_graph_break_in_a_notebook_cell_shows_its_line(measured, monkeypatch):
    name, cell = "ipykernel/1234.py", {"__name__": "__main__"}
    text = CELL.replace("        return F.gelu", "        print('here')\n        return F.gelu")
    monkeypatch.setitem(
        linecache.cache, name, (len(text), None, text.splitlines(True), name)
    )  # As IPython does.
    exec(compile(text, name, "exec"), cell)

    result = measured(ce.Workload(cell["model"], rows()), ce.Plan.regional(backend="eager"))

    [found] = result.regions["0"].breaks
    assert (found.file, found.source.strip(), result.environment.in_process) == (name, "print('here')", False)


def test_a_backend_registered_in_a_notebook_reaches_the_worker(measured):
    name = "registered_for_the_worker"
    torch._dynamo.register_backend(lambda graph, inputs: graph.forward, name=name)

    result = measured(stack_workload(), ce.Plan.regional(backend=name))

    assert (result.regions["0"].state, result.regions["0"].backend) == ("compiled", name)
    assert not result.environment.in_process


def test_a_model_once_asked_for_hidden_states_still_gives_them_in_the_worker(measured, session):
    model = build("llama", num_hidden_layers=2)
    inputs = {"input_ids": tokens(), "output_hidden_states": True}
    expected = model(**inputs).hidden_states

    result = measured(ce.Workload(model, inputs), ce.Plan.regional(backend="eager"))
    actual = in_worker(
        session, lambda context: torch.stack(context.subject.model(**inputs).hidden_states).tolist()
    )

    assert [status.ran_compiled for status in result.regions.values()] == [True, True]
    assert (result.matches_eager, result.environment.in_process) == (True, False)
    torch.testing.assert_close(torch.tensor(actual), torch.stack(expected))


def test_a_model_prepared_by_accelerate_keeps_its_autocast(measured, session):
    accelerate = pytest.importorskip("accelerate")
    model = stack()
    try:
        accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        loader = accelerator.prepare(torch.utils.data.DataLoader([rows()] * 3, batch_size=None))
        batch = next(iter(loader))  # The optimizer now holds a weak reference to the loader.
        expected = model(batch).tolist()
        workload = ce.Workload(model, batch, "train", loss=lambda y: y.mean(), optimizer=optimizer)
        result = measured(workload, TRACED)
        actual = in_worker(session, lambda context: context.subject.model(rows()).tolist())
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()

    assert result.environment.autocast == "bfloat16"
    assert actual == expected != stack()(rows()).tolist()
    assert all(status.ran_compiled for status in result.regions.values())
    assert (result.matches_eager, result.environment.in_process) == (True, False)


def test_tied_weights_stay_tied(session):
    model = stack()
    model[1].linear.weight = model[0].linear.weight
    session.workload = ce.Workload(model, rows())
    assert in_worker(session, lambda context: len(list(context.subject.model.parameters()))) == 5


def test_a_model_is_sent_again_only_when_it_has_changed(session):
    def look(context):
        subject = context.subject
        subject.model.looks = getattr(subject.model, "looks", 0) + 1
        return subject.model.looks, subject.model.training, subject.model[0].linear.bias.sum().item()

    model = stack()
    nn.init.zeros_(model[0].linear.bias)
    session.workload = ce.Workload(model, rows())
    assert [in_worker(session, look), in_worker(session, look)] == [(1, True, 0), (2, True, 0)]
    nn.init.ones_(model[0].linear.bias)
    assert in_worker(session, look) == (1, True, 16)
    model.eval()
    assert in_worker(session, look) == (1, False, 16)


def test_a_model_that_cannot_be_pickled_is_measured_here_with_a_notice(measured):
    model = stack()
    model.lock = threading.Lock()

    result = measured(ce.Workload(model, rows()), TRACED)

    assert (result.environment.in_process, result.matches_eager) == (True, True)
    assert "cannot pickle '_thread.lock'" in result.notes[0]
    assert "measured in this process" in result.notes[0]


def test_a_class_that_the_worker_cannot_import_is_measured_here(measured, monkeypatch):
    module = type(sys)("made_at_run_time")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(CELL, vars(module))

    result = measured(ce.Workload(module.model, rows()), TRACED)

    assert result.environment.in_process
    assert "No module named 'made_at_run_time'" in result.notes[0]


def test_the_callers_torch_settings_hold_in_the_worker_until_they_are_undone(session):
    def settings(context):
        return (
            torch.get_float32_matmul_precision(),
            torch.backends.cuda.flash_sdp_enabled(),
            torch._dynamo.config.capture_scalar_outputs,
        )

    session.workload = stack_workload()
    torch.set_float32_matmul_precision("high")
    try:
        with (
            nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
            torch._dynamo.config.patch(capture_scalar_outputs=True),
        ):
            assert in_worker(session, settings) == ("high", False, True)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert in_worker(session, settings) == ("highest", True, False)


def test_a_step_that_prints_does_not_disturb_the_worker(measured):
    workload = stack_workload(step=lambda model, x: print("\x80 chatter", flush=True) or model(x))
    assert measured(workload, ce.Plan()).matches_eager is True


def test_lora_with_checkpointing_trains_in_the_worker_under_a_plan_for_the_bare_model(measured):
    peft = pytest.importorskip("peft")
    model = build("llama", num_hidden_layers=2)
    model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))

    result = measured(
        ce.Workload(model, kind="train"), ce.Plan().compile("model.layers", backend="aot_eager")
    )

    assert list(result.regions) == ["base_model.model.model.layers.0", "base_model.model.model.layers.1"]
    assert (states(result), result.matches_eager, result.notes) == (["compiled", "reused"], True, ())


def test_a_weak_reference_to_the_optimizer_follows_it_to_the_worker(measured):
    model = stack()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    reference = weakref.ref(optimizer)

    def step(model, batch):
        assert reference() is optimizer
        return model(batch)

    assert not measured(ce.Workload(model, rows(), step=step), TRACED).environment.in_process
