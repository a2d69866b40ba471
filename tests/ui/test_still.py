"""What the saved picture holds."""

import pytest

import compile_explorer as ce
from compile_explorer.present.sheet import Sheet
from compile_explorer.ui.plots.still import still_document
from tests.ui.widgets import QUICK, Block, stack


def drawn(ex):
    figure = Sheet("Title", still_document(ex._store.outline, ex._store.state)).canvas
    return [text.get_text().strip() for text in figure.texts], len(figure.axes)


def test_compiled_rows_stay_however_far_down_they_are(explore):
    ex = explore(*stack(*(Block() for _ in range(200))), plan=ce.Plan().compile("[100::2], [:50]"))
    ex.expand("@root")
    ex.inspect("0")
    texts, _ = drawn(ex)
    rows = [text.split("+ ")[1] for text in texts if text.startswith("[x]")]
    assert rows == ["0 … 49", *map(str, range(100, 200, 2))]
    assert "… and 100 more rows" in texts


@pytest.mark.slow
def test_a_profile_joins_the_trial_and_figures_of_another_plan_say_so(explore):
    ex = explore(*stack(), plan=ce.Plan.regional(backend="eager"))
    ex.run(**QUICK)
    ex.wait(120)
    ex.profile()
    ex.wait(120)
    texts, plots = drawn(ex)
    assert {"Measured, with this plan:", "Verdict", "Profiled, with this plan:"} <= set(texts)
    assert "Plan: @repeated → eager" in texts
    assert any("Share" in text for text in texts)
    assert plots == 2
    ex.preset("full")
    assert {"Plan, not run yet: @root → eager", "Measured, with another plan: @repeated → eager"} <= set(
        drawn(ex)[0]
    )
