"""What a step is, and that watching changes nothing."""

import copy
import io
import pickle
import random
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import compile_explorer as ce
from compile_explorer.errors import ModelError, WorkloadError
from compile_explorer.monitoring import recent_calls, recorder, timeline
from tests.models import build, tokens
from tests.monitoring.loops import EAGER_BACKEND, traces, train
from tests.toys import TRACED, rows, stack


def test_a_step_runs_from_one_call_to_the_next(clock):
    model = stack()
    model[0].register_forward_hook(lambda *_: setattr(clock, "now", clock.now + 0.002))
    with ce.monitor(model) as monitor:
        for count in (4, 6, 4):
            model(rows(count)).sum().backward()
            clock.now += 0.005
        assert len(monitor.steps) == 3
    assert [(s.index, s.kind, s.shapes) for s in monitor.steps] == [
        (index, "train", {"input": (count, 16)}) for index, count in enumerate((4, 6, 4))
    ]
    assert [(s.ms, s.call_ms, s.compile_s) for s in monitor.steps] == [pytest.approx((7, 2, 0))] * 3


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_call_that_is_almost_the_last_one_has_its_own_shapes():
    class Any(nn.Module):
        def forward(self, a=None, b=None):
            return None

    model, x = Any(), rows(4)
    calls = [{"a": x}, {"a": x}, {"b": x}, {"b": [x]}, {"b": [rows(6)]}, {"b": nn.Parameter(x)}]
    calls += [{"b": nn.Parameter(rows(2))}, {"b": 3}]
    calls += [{"a": torch.nested.nested_tensor([x]), "b": rows(count)} for count in (3, 5)]
    with ce.monitor(model) as monitor:
        for call in calls:
            model(**call)
    assert [{name: shape[0] for name, shape in step.shapes.items()} for step in monitor.steps] == [
        {"a": 4}, {"a": 4}, {"b": 4}, {"b[0]": 4}, {"b[0]": 6}, {"b": 4}, {"b": 2}, {}, {"b": 3}, {"b": 5}
    ]  # fmt: skip


def test_evaluation_and_pauses_are_told_apart_and_count_in_no_training_figure(clock):
    model = stack()
    with ce.monitor(model) as monitor:
        for seconds in (0.01, 0.01, 5, 0.01):
            model(rows()).sum().backward()
            clock.now += seconds
        with torch.no_grad():
            model(rows())
        model.eval()(rows())
        model(rows()).sum().backward()  # As after from_pretrained, without model.train().
        clock.now += 0.01
    assert [s.kind for s in monitor.steps] == ["train"] * 4 + ["eval", "eval", "train"]
    assert [s.index for s in monitor.steps if s.paused] == [2]
    assert "7 steps, 10 ms a step (train, median), 1 pause" in repr(monitor)


def test_a_loop_that_is_always_slow_has_no_pause(clock):
    model = stack()
    with ce.monitor(model) as monitor:
        train(model, before_step=lambda _: setattr(clock, "now", clock.now + 3))
    assert [(s.ms, s.paused) for s in monitor.steps[:3]] == [(3000, False)] * 3


def test_generate_is_one_step():
    model = build("llama")
    with ce.monitor(model) as monitor:
        for length in (5, 7):
            model.generate(tokens(length), max_new_tokens=4, min_new_tokens=4)
    assert [(s.kind, s.shapes) for s in monitor.steps] == [("generate", {"inputs": (1, n)}) for n in (5, 7)]
    assert (monitor.workload().kind, len(monitor.workload().batches)) == ("generate", 2)


def test_applied_step_draws_the_bounds_also_after_the_plan_has_changed(clock):
    model = stack()
    with ce.apply(model, ce.Plan()) as applied, ce.monitor(model) as monitor:
        for _ in range(3):
            with applied.step():
                monitor.plan = EAGER_BACKEND
                (model(rows()) * model(rows())).sum().backward()
                clock.now += 0.003
            clock.now += 1
        assert [status.calls for status in monitor.status().values()] == [4] * 3
    assert [(s.kind, s.plan, round(s.ms)) for s in monitor.steps] == [
        ("train", plan, 3) for plan in (1, 2, 2)
    ]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recomputation_or_a_transform_is_no_step(reentrant):
    model = stack()
    with ce.monitor(model) as monitor:
        checkpoint(model, rows().requires_grad_(), use_reentrant=reentrant).sum().backward()
        torch.vmap(model)(rows())
        torch.export.export(model, (rows(),))
    assert [step.kind for step in monitor.steps] == ["train"]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_error_in_the_model_is_the_users_and_the_next_step_is_seen(error):
    def fail(*_):
        raise error

    model = stack()
    with ce.monitor(model) as monitor:
        with model[1].register_forward_hook(fail), pytest.raises(error):
            model(rows())
        model(rows())
    assert len(monitor.steps) == 2


@pytest.mark.parametrize("plan", [ce.Plan(), TRACED, ce.Plan.full(backend="aot_eager")], ids=repr)
def test_losses_and_generators_are_the_same_bit_for_bit(plan):
    def run(is_watched):
        model = stack(dropout=0.5)
        random.seed(0)
        with ce.apply(model, plan), ce.monitor(model) if is_watched else io.StringIO():
            return train(model, (4, 4, 6, 8)), torch.rand(1), random.random()

    run(False)  # Imports draw from `random`.
    assert run(True) == run(False)


def test_it_reads_no_value_so_nothing_waits_for_a_device():
    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **kwargs or {})

    model, seen, x = nn.Sequential(nn.Identity()), [], rows().requires_grad_()
    with ce.monitor(model) as monitor, Operators():
        for _ in range(3):
            model(x)
        repr(monitor)
    assert set(seen) <= {"detach.default", "clone.default"}
    assert seen.count("clone.default") == 1


@pytest.mark.slow
def test_after_close_nothing_is_left_and_copies_never_had_it():
    model, dynamo = build("llama"), dict(vars(torch._dynamo.convert_frame))
    before, keys = traces(model), list(model.state_dict())
    with ce.monitor(model) as monitor:
        monitor.plan = ce.Plan.full(backend="eager")
        model(tokens())
        twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        assert [traces(twin) for twin in twins] == [before] * 2
        for twin in (copy.copy(model), model._replicate_for_data_parallel()):
            assert {"_call_impl", "generate", "forward"}.isdisjoint(vars(twin))
        twins[0](tokens())
        assert (len(monitor.steps), list(model.state_dict())) == (1, keys)
    assert (traces(model), ce.applied_to(model)) == (before, None)
    assert torch._dynamo.convert_frame._compile is dynamo["_compile"]


def test_a_second_monitor_closes_the_first():
    model = stack()
    first, before = ce.monitor(model), traces(stack())
    with ce.monitor(model) as second:
        train(model)
    assert (len(first.steps), len(second.steps), traces(model)) == (0, 4, before)
    with pytest.raises(ce.ExplorerError, match="closed"):
        first.plan = TRACED


def test_threads_each_make_steps():
    model = stack()
    with ce.monitor(model) as monitor:
        threads = [threading.Thread(target=lambda: [model(rows()) for _ in range(50)]) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [step.index for step in monitor.steps] == list(range(200))


def test_only_the_latest_steps_and_a_few_calls_are_kept(monkeypatch):
    monkeypatch.setattr(timeline, "KEPT_STEPS", 20)
    model = stack()
    with ce.monitor(model) as monitor:
        train(model, range(1, 41))
    assert [step.index for step in monitor.steps] == list(range(20, 40))
    assert len(monitor.workload().batches) == recent_calls.KEPT_SHAPES


def test_a_fault_of_the_monitors_never_stops_training(monkeypatch, caplog):
    model = stack()
    with ce.monitor(model) as monitor:
        monkeypatch.setattr(recorder, "shapes_of", lambda *_: 1 / 0)
        assert train(model) == train(stack())
    assert "records no more" in caplog.text
    assert "ZeroDivisionError" in repr(monitor)
    assert traces(model) == traces(stack())


def test_recent_calls_become_a_workload_that_a_trial_takes(measured):
    model, batch = stack(), rows(4)
    with ce.monitor(model) as monitor:
        with pytest.raises(WorkloadError, match="not been called"):
            monitor.workload()
        with torch.autocast("cpu", torch.bfloat16):
            for inputs in (batch, rows(6), batch):
                model(inputs).sum().backward()
        batch.zero_()
        with torch.no_grad():
            for count in range(10, 30):
                model(rows(count))
        workload = monitor.workload()
        assert (workload.kind, workload.autocast) == ("train", torch.bfloat16)
        assert_close([call.args[0] for call in workload.batches], [rows(4), rows(6), rows(4)])
        assert measured(workload, TRACED).matches_eager
        assert len(monitor.steps) == 23


def test_inputs_past_the_limit_are_not_kept(monkeypatch):
    monkeypatch.setattr(recent_calls, "KEPT_BYTES", 100)
    model = stack()
    with ce.monitor(model) as monitor:
        model(rows())
    with pytest.raises(WorkloadError, match=r"Workload\.capture"):
        monitor.workload()


@pytest.mark.parametrize("model", ["gpt2", object(), nn.Linear])
def test_what_no_loop_can_call_is_refused(model):
    with pytest.raises(ModelError):
        ce.monitor(model)
