"""Real jobs, started and read through the explorer."""

import gc
import json
import re
import threading
import time
import weakref
from functools import partial

import ipywidgets
import psutil
import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer import errors
from tests.models import CountingBackend
from tests.ui.widgets import QUICK, Block, click, on_row, row, stack, text, tree

AOT = ce.Plan.regional(backend="aot_eager")


class Breaks(Block):
    def forward(self, x):
        x = self.linear(x)
        if x.sum() > 1e9:
            x = x * 2
        return x.relu()


class Counts(Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return self.linear(x) + self.calls


class SkipsOne(nn.Module):
    def __init__(self):
        super().__init__()
        self.breaks, self.counts, self.unused = Breaks(), Counts(), Block()

    def forward(self, x):
        return self.counts(self.breaks(x))


def measured(ex):
    ex._shown()
    ex.run(**QUICK)
    return ex.wait(120)


def chip(ex, path):
    return tree(ex).chips.get(str(row(ex, path)), [None, None])[1]


def test_a_trial_shows_what_ran_and_forgets_it_where_the_plan_changes(explore):
    ex = explore(plan=AOT)
    result = measured(ex)
    assert ex.results == [result]
    assert ex.status() == result.regions
    assert [chip(ex, f"model.layers{n}") for n in ("", ".0", ".1")] == [
        "✓ 4 compiled",
        "✓ compiled",
        "↺ reused",
    ]
    assert "1 compiled, 3 reused; 1 graph" in text(ex)
    assert "match eager" in text(ex)

    on_row(ex, "inspect", "model.layers.1")
    assert "Shares its graph with model.layers.0, model.layers.2, model.layers.3." in text(ex)
    assert "mlp" in str(ex._shown().kernels.link.shown["columns"])

    on_row(ex, "backend", "model.layers.1", name="eager")
    assert (chip(ex, "model.layers"), chip(ex, "model.layers.1")) == ("✓ 3 compiled", None)
    ex.show("results")
    assert "These figures are of another plan: @repeated → aot_eager" in text(ex)


def test_the_detail_pane_explains_breaks_guards_and_unused_modules(explore):
    ex = explore(
        SkipsOne(), torch.ones(2, 8), plan=ce.Plan().compile("*", backend="eager", recompile_limit=2)
    )
    measured(ex)
    for path, expected in {
        "breaks": ["◐ partial", "test_jobs.py:", "if x.sum() > 1e9:", "Next: Mend the line at"],
        "counts": ["✕ fell back", "Recompiles", "calls", "raise recompile_limit"],
        "unused": ["– never called", "Next: Switch it off"],
    }.items():
        ex.inspect(path)
        assert [phrase for phrase in expected if phrase not in text(ex)] == []
    ex.collapse()
    assert repr(ex).endswith("✕ 1/3 fell back")


@pytest.mark.slow
def test_thunders_splits_executors_and_trace_are_shown(explore):
    ex = explore(*stack(), plan=ce.Plan.regional(backend="thunder"))
    result = measured(ex)
    ex.inspect("@repeated")
    status = result.regions["0"]
    assert status.splits[0] in text(ex)
    assert f"Executors that ran {', '.join(status.executors)}" in text(ex)
    assert "linear" in str(ex._shown().kernels.link.shown["columns"][2])


def test_history_compares_goes_back_and_reports(explore, tmp_path):
    ex = explore(*stack(), plan=AOT)
    first = measured(ex)
    ex.preset("full")
    measured(ex)
    click(ex, "History")
    history = ex._shown().panels["history"]
    assert [(t["cells"][0], t["current"]) for t in history.table.trials] == [
        ("@repeated → aot_eager", False),
        ("@root → aot_eager", True),
    ]
    assert "0: @repeated → aot_eager" in history.plot.link.figure
    ex.compare(-1)
    assert [trial["picked"] for trial in history.table.trials] == [False, True]
    assert "0: @repeated" not in history.plot.link.figure
    ex.save_report(tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text("utf-8")
    assert "1: @root" in report
    assert "0: @repeated" not in report
    with pytest.raises(errors.FileError, match=r"End it in \.html"):
        ex.save_report(tmp_path / "report.pdf")
    measured(ex)
    ex.show("history")
    assert [trial["picked"] for trial in history.table.trials] == [False, True, True]
    ex.restore(0)
    assert (ex.plan, ex.status()) == (AOT, first.regions)


def test_live_mode_follows_switches_and_compiles_only_what_changed(explore):
    backend = CountingBackend()
    ex = explore(*stack(Block(), Block(), nn.Tanh()), plan=ce.Plan().compile("0", backend=backend))
    click(ex, "Live")
    graphs = []
    on = partial(ex.compile, backend=backend)
    for switch, path in ((on, "1"), (on, "2"), (ex.eager, "0"), (on, "0")):
        ex.wait(120)
        graphs.append(len(backend.graphs))
        switch(path)
    ex.wait(120)
    assert [*graphs, len(backend.graphs)] == [1, 1, 2, 2, 2]
    assert all(status.ran_compiled for status in ex.status().values())
    assert "Step, plan 5" in text(ex)
    numbered = re.findall(r" (\d) (\S+) → CountingBackend\(\)[^.]*? [\d.]+ .s", text(ex))
    assert numbered[-3:] == [("3", "@repeated"), ("2", "@repeated"), ("1", "0")]
    with pytest.raises(errors.TrialError, match="cancel it first"):
        ex.run()
    click(ex, "Stop")
    assert ex.wait(120) is None
    assert not ex.running
    assert "Stopped." in text(ex)


@pytest.mark.slow
def test_a_profile_becomes_heat_bars_a_table_and_a_trace(explore, tmp_path):
    ex = explore(plan=AOT)
    click(ex, "Profile")
    profile = ex.wait(120)
    ceiling, eager, planned, *_ = tree(ex).bars
    assert (eager["title"], planned["title"]) == ("Eager time", "Plan time")
    inner, outer = (str(row(ex, path)) for path in ("model.layers.0.mlp", "model.layers"))
    share = profile.eager["model.layers.0.mlp"].ms / profile.eager["model.layers"].ms
    assert eager["rows"][inner][0] / eager["rows"][outer][0] == pytest.approx(share)
    assert inner not in planned["rows"]
    assert ceiling["rows"][outer][1] == f"{profile.layers['model.layers.*'].eager.ceiling:.2f}×"
    assert "model.layers.*.self_attn LlamaAttention × 4" in text(ex)
    ex.save_trace(tmp_path / "trace.json")
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert profile.advice[0].why in text(ex)
    number, advised = next((at, entry.plan) for at, entry in enumerate(profile.advice, 1) if entry.plan)
    click(ex, f"Take advice {number}")
    assert ex.plan == advised != AOT


@pytest.mark.timed
def test_tuning_fills_the_history_and_takes_the_best_plan(explore):
    mine = ce.Plan().compile("0", backend="eager")
    ex = explore(*stack(), plan=mine)
    ex._shown()
    ex.tune(steps=10**9, candidates=[{"backend": "aot_eager"}])
    tuning = ex.wait(120)
    assert ex.results == list(tuning.results.values()) != []
    assert ex.plan == tuning.plan != mine
    assert tuning.reason in text(ex)
    ex.undo()
    assert ex.plan == mine


def test_inputs_that_the_model_rejects_are_shown_and_raised(explore):
    ex = explore(stack()[0], torch.ones(2, 5), plan=AOT)
    click(ex, "Run")
    with pytest.raises(errors.WorkloadError, match="cannot be multiplied") as raised:
        ex.wait(120)
    assert str(raised.value) in text(ex)
    assert ex.results == []


def test_out_of_memory_is_shown_and_the_next_trial_works(explore):
    elements = [2**60]

    def step(model, inputs):
        torch.empty(elements[0], dtype=torch.uint8)
        return model(inputs)

    ex = explore(*stack(), step=step, plan=AOT)
    with pytest.raises(errors.TrialError, match="out of memory"):
        measured(ex)
    assert "out of memory" in text(ex)
    elements[0] = 1
    assert measured(ex).matches_eager
    assert "out of memory" not in text(ex)


@pytest.mark.slow
def test_with_a_worker_cancel_stops_a_compile_and_close_frees_everything(monkeypatch):
    def never_ends(graph, inputs):
        time.sleep(3600)

    def open_widgets():
        return {o for o in gc.get_objects() if issubclass(type(o), ipywidgets.Widget) and o.comm}

    senders = set()
    send = ipywidgets.Widget._send
    monkeypatch.setattr(
        ipywidgets.Widget, "_send", lambda *a, **k: (senders.add(threading.get_ident()), send(*a, **k))
    )
    before = open_widgets(), set(threading.enumerate()), set(psutil.Process().children(recursive=True))
    model, inputs = stack()
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    ex = ce.explore(
        model, inputs, kind="train", loss=lambda y: y.sum(), plan=ce.Plan.full(backend=never_ends)
    )
    click(ex, "Run")
    deadline = time.monotonic() + 120
    while "Compiling the model" not in text(ex):
        assert time.monotonic() < deadline
        with pytest.raises(errors.StillRunning):
            ex.wait(0.1)
    click(ex, "Cancel")
    assert ex.wait(60) is None
    assert "Cancelled." in text(ex)
    ex.inspect("@root")
    assert "■ stopped The job ended before a call of it had finished." in text(ex)
    ex.show("results")

    ex.plan = AOT
    assert measured(ex).matches_eager
    assert senders == {threading.get_ident()}  # Colab drops what other threads send.
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert not any("forward" in vars(module) for module in model.modules())

    ex.live()
    ex.wait(120)
    started = set(psutil.Process().children(recursive=True)) - before[2]
    assert started
    ex.close()
    assert psutil.wait_procs(started, timeout=30)[1] == []
    assert open_widgets() <= before[0]
    assert set(threading.enumerate()) <= before[1]
    assert len(ex.results) == 1
    with pytest.raises(errors.TrialError, match="closed"):
        ex.run()
    held = weakref.ref(model)
    del ex, model
    gc.collect()
    assert held() is None
