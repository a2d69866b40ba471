import random

import pytest

import compile_explorer as ce
from compile_explorer.errors import ModelError
from tests.diagnoses.blocks import Plain, Printing, rows, stack
from tests.diagnoses.faults import scaled, wrong_with
from tests.ui.widgets import HOSTILE, QUICK, click, control, markup, row, send, text, tree

TRACED = ce.Plan().compile("*", backend="eager")


def test_check_works_on_a_model_that_cannot_run_and_saves_a_baseline(explore, tmp_path):
    ex = explore(stack(Plain, Printing).to("meta"), rows(), plan=TRACED)
    with pytest.raises(ModelError, match="a check needs none"):
        ex.run()
    click(ex, "Check")
    assert ex.wait().on_fake_tensors
    assert [status.state for status in ex.status().values()] == ["compiled", "partial"]
    assert "Check: 1 problem" in text(ex)
    assert (tree(ex).bars, ex.results) == ([], [])
    ex.show("export")
    send(ex._shown().panels["export"].link, label="Baseline", path=str(tmp_path / "ok.json"))
    ex.check(tmp_path / "ok.json")
    assert ex.wait().ok
    assert "nothing is worse than in the baseline" in text(ex)


def test_a_name_that_cannot_fit_is_not_loaded_by_merely_showing_it(explore, tmp_path):
    import transformers

    transformers.LlamaConfig(hidden_size=2**18, intermediate_size=2**20, num_hidden_layers=2).save_pretrained(
        tmp_path
    )
    ex = explore(str(tmp_path), plan=ce.Plan.regional(backend="eager"))
    ex._store.warm_up()
    assert ex._store.session is None
    click(ex, "Check")
    assert ex.wait().ok


def test_a_step_that_cannot_be_repeated_can_still_be_compared_layer_by_layer(explore):
    def step(model, x):
        return model(x + random.SystemRandom().random())

    ex = explore(stack(Plain, Plain), rows(), plan=TRACED, step=step)
    ex.run(**QUICK)
    assert ex.wait().matches_eager is None
    click(ex, "Compare layer by layer")
    assert ex.wait().errors == {"0": 0, "1": 0}


def test_wrong_outputs_lead_by_two_clicks_to_a_plan_that_is_right(explore):
    model = stack(Plain, Plain)
    model.add_module(HOSTILE, Plain())
    backend = wrong_with(model, [f"{HOSTILE}.linear"], scaled(1.5))
    ex = explore(model, rows(), plan=ce.Plan().compile("*", backend=backend))
    ex.run(**QUICK)
    assert ex.wait().matches_eager is False
    click(ex, "Find the wrong layer")
    assert ex.wait().culprits == [HOSTILE]
    [column] = tree(ex).bars
    assert [column["rows"][str(row(ex, path))] for path in ("", "0", HOSTILE)] == [
        (1, "✕ 5.0e-01"),
        (0, "0"),
        (1, "✕ 5.0e-01"),
    ]
    assert [line.endswith("wrong") for line in repr(ex).splitlines() if HOSTILE in line] == [True]
    assert HOSTILE in text(ex)
    assert HOSTILE not in markup(ex)
    click(ex, "Leave the culprits eager")
    ex.inspect([HOSTILE])
    assert "aot_eager gets it right" in text(ex)
    ex.run(**QUICK)
    assert (ex.wait().matches_eager, list(ex.status())) == (True, ["0", "1"])
    with pytest.raises(ValueError, match="not enough values"):
        control(ex, "Find the wrong layer")
