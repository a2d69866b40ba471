"""Changing the plan while the loop runs."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import compile_explorer as ce
from compile_explorer.errors import SelectorError
from compile_explorer.monitoring import backwards, plan_keeper
from compile_explorer.monitoring.backwards import Backwards
from compile_explorer.monitoring.recorder import LONGEST_WAIT_STEPS
from compile_explorer.ui.editing import editor
from tests.models import CountingBackend
from tests.monitoring.loops import EAGER_BACKEND, states, traces, train
from tests.toys import rows, stack


def plans(monitor):
    return [step.plan for step in monitor.steps]


@pytest.mark.parametrize(("preset", "regions"), [(ce.Plan.regional, 3), (ce.Plan.full, 1)])
def test_a_plan_starts_with_the_next_step_and_undo_takes_it_back(preset, regions):
    model, backend = stack(), CountingBackend()
    with ce.monitor(model) as monitor:
        clicks = {
            2: lambda: setattr(monitor, "plan", preset(backend=backend)),
            4: monitor.undo,
            5: monitor.redo,
        }
        losses = train(model, [4] * 6, lambda index: clicks.get(index, list)())
    assert plans(monitor) == [1, 1, 2, 2, 3, 4]
    assert backend.calls == 3 * regions
    assert [bool(step.compile_s) for step in monitor.steps] == [False, False, True, False, False, False]
    assert_close(losses, train(stack(), [4] * 6))


def test_each_compile_has_its_layer_and_cause():
    model = stack()
    with ce.apply(model, EAGER_BACKEND), ce.monitor(model) as monitor:
        with torch.no_grad():
            for count in (4, 4, 6, 8):
                model(rows(count))
        assert states(monitor) == ["compiled", "reused", "reused"]
    assert [(c.step, c.path, c.cause) for step in monitor.steps for c in step.compiles] == [
        (0, "0", "its first call"),
        (2, "0", "the size of x in dimension 0 changed from 4 to 6"),
    ]
    assert sum(step.compile_s for step in monitor.steps) == pytest.approx(monitor.status()["0"].compile_s)


def test_a_plan_never_changes_between_a_forward_and_its_backward():
    model = stack()
    with ce.monitor(model) as monitor:
        for _ in range(2):
            chosen = model(rows())
            monitor.plan = EAGER_BACKEND
            with torch.no_grad():
                reference = model(rows())
            (chosen - model(rows()) * reference).sum().backward()
    assert plans(monitor) == [1, 1, 1, 2, 2, 2]


def test_inference_that_only_lacks_no_grad_is_not_waited_for():
    model = stack()
    with ce.monitor(model) as monitor:
        for index in range(4):
            _output = model(rows())
            if index == 1:
                monitor.plan = EAGER_BACKEND
    assert plans(monitor) == [1, 1, 2, 2]


def test_a_backward_that_never_comes_is_waited_for_only_so_long():
    model = stack()
    with ce.monitor(model) as monitor:
        monitor.plan, kept = ce.Plan(), [model(rows())]
        monitor.plan = EAGER_BACKEND
        kept += [model(rows()) for _ in range(LONGEST_WAIT_STEPS + 1)]
    assert plans(monitor)[-2:] == [1, 2]


def test_the_users_plan_is_back_after_close_and_is_still_theirs_to_undo():
    model, backend = stack(), CountingBackend()
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    with ce.monitor(model) as monitor:
        assert monitor.plan == applied.plan
        monitor.plan = ce.Plan()
        model(rows())
    assert (backend.calls, ce.applied_to(model)) == (0, applied)
    model(rows())
    applied.undo()
    assert (backend.calls, traces(model)) == (3, traces(stack()))


def test_a_plan_that_the_user_undid_meanwhile_does_not_come_back():
    model = stack()
    with ce.monitor(model) as monitor:
        with ce.apply(model, EAGER_BACKEND):
            monitor.plan = ce.Plan.full(backend="eager")
            train(model)
        train(model)
        assert states(monitor) == ["compiled"]
    assert (ce.applied_to(model), traces(model)) == (None, traces(stack()))


def test_it_follows_what_the_user_applies_and_undoes():
    model, own = stack(), ce.Plan().compile("1", backend="eager")
    with ce.monitor(model) as monitor:
        monitor.plan = EAGER_BACKEND
        train(model, [4])
        with ce.apply(model, own):
            train(model, [4])
            assert (monitor.plan, list(monitor.status())) == (own, ["1"])
        train(model, [4])
        assert (monitor.plan, monitor.status()) == (ce.Plan(), {})
        applied = ce.apply(model, own)
    assert (plans(monitor), ce.applied_to(model)) == ([1, 2, 3], applied)


def test_a_plan_that_does_not_fit_is_refused_at_once():
    with ce.monitor(stack()) as monitor:
        with pytest.raises(SelectorError, match="no module 'head'"):
            monitor.plan = ce.Plan().compile("head")
        assert monitor.plan == ce.Plan()


def test_a_fault_in_applying_leaves_the_plan_before_and_training_goes_on(monkeypatch):
    model = stack()
    with ce.apply(model, EAGER_BACKEND), ce.monitor(model) as monitor:
        monkeypatch.setattr(plan_keeper, "apply", lambda *_: 1 / 0)
        monitor.plan = ce.Plan.full(backend="eager")
        train(model)
        assert (monitor.plan, plans(monitor)) == (EAGER_BACKEND, [1] * 4)
        assert [status.calls for status in monitor.status().values()] == [4] * 3


def test_a_plan_that_is_chosen_during_a_switch_is_not_lost(monkeypatch):
    model, later = stack(), ce.Plan.full(backend="eager")

    def apply_and_click(model, plan):
        editor.set_plan(monitor._store, later)
        return ce.apply(model, plan)

    with ce.monitor(model) as monitor:
        monkeypatch.setattr(plan_keeper, "apply", apply_and_click)
        monitor.plan = EAGER_BACKEND
        train(model, [4, 4])
        assert (ce.applied_to(model).plan, plans(monitor)) == (later, [1, 2])
        monitor.undo()
        assert monitor.plan == EAGER_BACKEND


def test_a_plan_that_no_step_has_run_can_be_read_after_closing():
    with ce.monitor(stack()) as monitor:
        monitor.plan = EAGER_BACKEND
        assert "Waiting for a step" in repr(monitor)
    assert monitor.plan == EAGER_BACKEND
    assert "Waiting for a step" not in repr(monitor)


class Policy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = stack()

    def forward(self, x):
        return {"action": torch.distributions.Categorical(logits=self.layers(x))}


def test_a_backward_through_a_distribution_is_waited_for():
    model = Policy()
    with ce.monitor(model) as monitor:
        first = model(rows())
        monitor.plan = EAGER_BACKEND
        (first["action"].entropy() + model(rows())["action"].entropy()).sum().backward()
        model(rows())
    assert plans(monitor) == [1, 1, 2]


@pytest.mark.parametrize("keyword", ["retain_graph", "create_graph"])
def test_a_backward_that_keeps_the_graph_is_not_the_last(keyword):
    model, x = stack(), rows().requires_grad_()
    with ce.monitor(model) as monitor:
        score = model(x).sum()
        torch.autograd.grad(score, x, **{keyword: True})
        monitor.plan = EAGER_BACKEND
        (score + model(x).sum()).backward()
        model(x)
    assert plans(monitor) == [1, 1, 2]


class Checkpointed(Policy):
    forwards = 0

    def forward(self, x):
        return checkpoint(self._counted, x, use_reentrant=False)

    def _counted(self, x):
        self.forwards += 1
        return self.layers(x)


@pytest.mark.parametrize("before", [ce.Plan(), ce.Plan.regional(backend="aot_eager")], ids=repr)
@pytest.mark.parametrize(("backward", "waits"), [("done", 0), ("due", 1), ("kept", 1)])
def test_a_steady_loop_gets_no_hook_and_its_backward_is_still_waited_for(
    before, backward, waits, monkeypatch
):
    model, hooked, hook = Checkpointed(), [], Backwards._hook
    monkeypatch.setattr(Backwards, "_hook", lambda *args: hooked.append(args[-1]) or hook(*args))
    with ce.apply(model, before), ce.monitor(model) as monitor:
        for index in range(6):
            loss = model(rows()).sum()
            if index < 5 or backward != "due":
                loss.backward(retain_graph=index == 5 and backward == "kept")
        assert [step.index for step in hooked] == [0, 1]
        monitor.plan, forwards = EAGER_BACKEND, model.forwards
        with torch.no_grad():
            model(rows())
        assert model.forwards == forwards + 1  # Looking at the graph recomputed nothing.
        if waits:
            loss.backward()
        model(rows())
    assert plans(monitor) == [1] * (6 + waits) + [2] * (2 - waits)


def test_a_graph_that_cannot_be_found_is_waited_for_while_it_lives():
    model = stack()
    with ce.monitor(model) as monitor:
        train(model)
        node = model(rows()).grad_fn
        monitor.plan = EAGER_BACKEND
        train(model, [4])
        del node
        train(model, [4])
    assert plans(monitor) == [1] * 6 + [2]


def test_a_loop_that_keeps_its_losses_changes_its_plan_at_once(monkeypatch):
    monkeypatch.delattr(backwards, "live_nodes")  # A search would go through every graph that it keeps.
    model, losses = stack(), []
    with ce.monitor(model) as monitor:
        for index in range(6):
            losses.append(model(rows()).sum())
            losses[-1].backward()
            if index == 4:
                monitor.plan = EAGER_BACKEND
    assert plans(monitor) == [1] * 5 + [2]
