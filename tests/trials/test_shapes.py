"""Batches of changing size: in results, in the explorer, on the command line and in tuning."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import compile_explorer as ce
from compile_explorer.cli.main import app
from compile_explorer.errors import WorkloadError
from compile_explorer.results.batches import batch_table
from tests.models import build, tokens
from tests.planted import backend, spend, waiting_stack
from tests.ui.widgets import QUICK, click, effect, form, set_field, text

pytestmark = pytest.mark.usefixtures("planted_clock")

ROWS = [2, 2, 3, 5]
PLAN = ce.Plan.regional(backend="eager")
IN_PROCESS = ["--in-process", "--sampling-s", "0", "--no-warm-compile", "--json"]


def changing(rows=ROWS):
    return ce.Workload(waiting_stack(), batches=[torch.ones(number, 8) for number in rows])


def compiled_by_hand():
    model = waiting_stack()
    model[1].compile(backend="eager")
    return model, torch.ones(2, 8)


def trial(workload, plan):
    return ce.measure(workload, plan, in_process=True, **QUICK)


def test_each_batch_has_its_shapes_its_times_and_its_recompile(tmp_path):
    @torch.no_grad()
    def step(model, x):
        spend(0.1 * len(x))
        return model(x)

    result = trial(ce.Workload(waiting_stack(), step=step, batches=changing().batches), PLAN)
    assert [batch.shapes for batch in result.batches] == [{"inputs": (rows, 8)} for rows in ROWS]
    assert [round(batch.step_ms) for batch in result.batches] == [200, 200, 300, 500]
    assert [round(batch.eager_step_ms) for batch in result.batches] == [230, 230, 330, 530]
    assert [batch.recompiled for batch in result.batches] == [False, False, True, False]
    assert [batch.compile_s > 0 for batch in result.batches] == [True, False, True, False]
    assert result.batches[2].recompiles == ("0: the size of x in dimension 0 changed from 2 to 3",)
    assert "4 batches of 3 shapes; 1 caused a recompile" in repr(result)
    assert 'With dynamic={"x": [0]}' in repr(result)
    result.save(tmp_path / "result.json")
    assert ce.Result.load(tmp_path / "result.json") == result


def test_batches_of_text_have_the_shapes_that_the_components_get():
    def step(pipe, text):
        return pipe["net"](torch.ones(len(text), 8))

    result = trial(ce.Workload({"net": waiting_stack()}, step=step, batches=["ab", "abc"]), PLAN)
    assert [batch.shapes for batch in result.batches] == [{"net.input": (2, 8)}, {"net.input": (3, 8)}]


def test_each_rule_gets_the_names_of_its_own_regions_and_no_region_falls_apart():
    def plan(*rules):
        return ce.Plan(tuple(ce.Plan().compile(s, backend="eager", dynamic=d).rules[0] for s, d in rules))

    apart = trial(changing(), plan(("0", None), ("1.linear", None)))
    assert apart.suggested_plan == plan(("0", {"x": 0}), ("1.linear", {"input": 0}))
    nested = trial(changing(), plan(("0", None), ("0.linear", None)))
    assert nested.suggested_plan == plan(("0", {"x": 0}), ("0.linear", {"x": 0}))


def test_batches_past_the_limit_are_marked_and_alike_ones_share_a_row():
    result = trial(
        changing([2, 3, 4, 4, 2]), ce.Plan.regional(backend="eager", dynamic=False, recompile_limit=2)
    )
    assert [batch.ran_eager for batch in result.batches] == [False, False, True, True, False]
    assert [(row[0], row[1]) for row in batch_table(result.batches, 3).rows] == [
        ("0", "input [2, 8]"),
        ("1", "input [3, 8]"),
        ("2 and 1 alike", "input [4, 8]"),
        ("1 more", ""),
    ]
    assert result.suggested_plan == ce.Plan.regional(backend="eager", dynamic={"x": [0]}, recompile_limit=2)


@pytest.mark.slow
def test_the_suggested_plan_spares_a_decoder_its_recompiles(measured):
    batches = [{"input_ids": tokens(length, rows)} for rows, length in [(2, 5), (2, 7), (3, 7), (4, 9)]]
    workload = ce.Workload(build("llama", num_hidden_layers=2), batches=batches)
    first = measured(workload, PLAN)
    assert [batch.recompiled for batch in first.batches] == [False, True, True, False]
    assert first.suggested_plan.rules[0].settings.dynamic["hidden_states"] == [0, 1]
    second = measured(workload, first.suggested_plan)
    assert not any(batch.recompiled for batch in second.batches)
    assert (second.matches_eager, second.suggested_plan) == (True, None)


@pytest.mark.parametrize(
    "batches",
    [[torch.ones(1, 8), torch.ones(4, 8)], [torch.ones(2, 8), torch.ones(2, 8, dtype=torch.float64)]],
)
def test_nothing_is_suggested_where_no_setting_would_help(batches):
    result = trial(ce.Workload(nn.Sequential(nn.Tanh(), nn.Tanh()), batches=batches), PLAN)
    assert (result.batches[1].recompiled, result.suggested_plan) == (True, None)


@pytest.mark.parametrize(("calls", "kept", "finished"), [(1, 1, 0), (200, 200, 199), (500, 300, 300)])
def test_capture_keeps_calls_until_it_has_enough_or_the_program_ends(calls, kept, finished):
    model, outputs, x = nn.Linear(2, 2), [], torch.zeros(2)

    def program():
        for _ in range(300):
            outputs.append(model(x.add_(1)))

    workload = ce.Workload.capture(model, program, calls=calls)
    assert [int(batch.args[0][0]) for batch in workload.batches] == list(range(1, kept + 1))
    assert (len(outputs), len(model._forward_pre_hooks)) == (finished, 0)


@pytest.mark.parametrize("calls", [0, True, 2.5, 1025])
def test_capture_refuses_a_count_that_it_cannot_keep(calls):
    with pytest.raises(WorkloadError, match="from 1 to 1,024"):
        ce.Workload.capture(nn.Tanh(), lambda: None, calls=calls)


def test_capture_stops_before_memory_runs_out(monkeypatch):
    monkeypatch.setattr("compile_explorer.workloads.workload.free_bytes", lambda device: 9 * 2**20)
    model = nn.Tanh()
    with pytest.raises(WorkloadError, match="Pass calls=3"):
        ce.Workload.capture(model, lambda: [model(torch.ones(2**19)) for _ in range(9)], calls=9)


def test_tune_tries_the_dimensions_where_batches_differ():
    candidates = [{"backend": backend("quick", compile_s=0.2)}]
    found = ce.tune(changing(), 10**7, candidates=candidates, in_process=True)
    tried = found.results["regional quick, dynamic dimensions"]
    assert tried.plan == ce.Plan.regional(**candidates[0], dynamic={"x": [0]})
    assert not any(batch.recompiled for batch in tried.batches)


def test_the_shapes_tab_offers_the_setting_and_undo_takes_it_back():
    with ce.explore(changing(), plan=PLAN, in_process=True) as ex:
        ex.show("shapes")
        assert "Press Run" in text(ex)
        ex.run(**QUICK)
        ex.wait()
        ex.show("shapes")
        assert "recompile in 0: the size of x in dimension 0 changed from 2 to 3" in text(ex)
        click(ex, "Use this setting")
        assert ex.plan == ce.Plan.regional(backend="eager", dynamic={"x": [0]})
        assert "Press Run to measure it" in text(ex)
        ex.undo()
        assert ex.plan == PLAN


def test_the_form_takes_dimensions_and_other_modules_do_not_inherit_their_names():
    with ce.explore(changing(), plan=PLAN, in_process=True) as ex:
        ex.inspect("@repeated")
        set_field(ex, "dimensions", '{"x": 0}')
        assert ex.plan == ce.Plan.regional(backend="eager", dynamic={"x": [0]})
        shown = form(ex).shown["values"]
        assert (shown["dynamic"], shown["dimensions"]) == ("by argument", '{"x": [0]}')
        set_field(ex, "dimensions", '{"y": 0}')
        assert "Waiting takes x" in text(ex)
        ex.compile("0.linear", backend="aot_eager")
        assert effect(ex)["0.linear"] == {"backend": "aot_eager"}
        ex.undo()
        ex.preset("full")
        assert ex.plan == ce.Plan.full(backend="eager")


def test_the_report_lists_the_batches(tmp_path):
    result = trial(changing(), PLAN)
    hostile = replace(result.batches[0], shapes={"<img>": (1,)})
    ce.Comparison({"a": replace(result, batches=(hostile, *result.batches))}).save_html(tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text()
    assert "&lt;img&gt; [1]" in page
    assert "dynamic={&quot;x&quot;: [0]}" in page


@pytest.mark.parametrize(
    ("options", "code", "expected"),
    [
        (["changing", "--backend", "eager", "--dynamic-dims", "x=0"], 0, '"dynamic": {"x": [0]}'),
        (["changing", "--dynamic-dims", "x"], 2, "as in x=0,1"),
        (["changing", "--dynamic-dims", "y=0"], 2, "Waiting takes x"),
        (["changing", "--dynamic-dims", "x=0", "--dynamic"], 2, "Give either"),
        (["changing", "--plan", "@own"], 2, "finds nothing compiled"),
        (["compiled_by_hand", "--plan", "@own"], 0, '{"select": ["1"], "compile": {"backend": "eager"}}'),
    ],
)
def test_the_command_line_takes_dimensions_and_the_models_own_plan(options, code, expected):
    model, *rest = options
    finished = CliRunner().invoke(app, ["measure", f"tests.trials.test_shapes:{model}", *rest, *IN_PROCESS])
    assert finished.exit_code == code
    assert expected in json.dumps(json.loads(finished.stdout))
