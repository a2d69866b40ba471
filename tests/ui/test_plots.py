"""The two live plots."""

import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import compile_explorer as ce
from compile_explorer.present import drawing
from compile_explorer.results.events import PlanChange, Sample
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.plots import figures
from tests.ui.widgets import HOSTILE


def steps(count, ms, first=1, changes=(), zoom=None):
    samples = tuple(Sample(n - 1, ms * (2 + n % 3 / 10), ms) for n in range(first, first + count))
    plans = tuple(PlanChange(ce.Plan(), step - 1, 0, {}) for step in changes)
    return figures.latencies(Activity("live", ce.Plan(), {}, samples=samples, changes=plans), zoom)


def compiles(*spent):
    statuses = {path: RegionStatus(path, state, compile_s=seconds) for path, state, seconds in spent}
    return figures.compile_times(Activity("trial", ce.Plan(), dict.fromkeys(statuses), statuses=statuses))


LATENCIES = [steps(1, 5.0), steps(43, 5.1, changes=(1, 30)), steps(44, 0.004), steps(900, 0.004, first=5000)]


@pytest.mark.parametrize("latencies", LATENCIES)
def test_the_latency_scale_holds_every_step(latencies):
    axes = Figure().add_subplot()
    drawing.draw(axes, latencies)
    (first, last), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    numbers, eager_ms = zip(*latencies.series[0].points, strict=True)
    assert 0 <= first < numbers[0] <= numbers[-1] < last
    assert bottom == 0
    assert max(eager_ms) < top < 2 * max(eager_ms)


@pytest.mark.parametrize("name", [HOSTILE, "a'\"b", r"$\frac$"])
def test_a_regions_name_stays_text_in_the_plot(name):
    assert drawing.png(compiles((name, "compiled", 1.0))).startswith(b"\x89PNG")


def test_the_compile_plot_keeps_every_second_and_every_state():
    slow = [(f"slow.{n}", "compiled", n + 1.0) for n in range(10)]
    folded = compiles(*slow, *((f"fast.{n}", "reused", 0) for n in range(30)), ("head", "pending", 0)).bars
    assert [bar.label.split("   ")[0] for bar in folded] == [
        *(f"slow.{n}" for n in (7, 8, 9)),
        "7 others together",
        "head",
        "30 regions",
    ]
    assert sum(bar.value for bar in folded) == 55
    assert [len(bar.paths) for bar in folded] == [1, 1, 1, 7, 1, 30]


def test_a_zoom_brings_every_step_that_thinning_left_out():
    whole, zoomed = (steps(3000, 5.0, changes=(1, 2990), zoom=zoom) for zoom in (None, (100, 200)))
    assert len(whole.series[0].points) < 320
    assert [step for step, _ in zoomed.series[0].points] == list(range(100, 201))
    assert (zoomed.x, zoomed.series[1].name) == (whole.x, whole.series[1].name)


def test_plans_that_follow_closely_have_shorter_labels_and_the_newest_has_its_own():
    [axes] = drawing.drawn(steps(98, 5.0, changes=(1, 50, 55, 56))).axes
    assert [text.get_text().strip() for text in axes.texts] == ["plan 4", "2", "plan 1"]


@pytest.mark.parametrize("ms", [0.004, 5.0, 12_345.0])
def test_the_legend_touches_no_title_or_label(ms):
    figure = Figure(figsize=(3.8, 2.2))
    axes = figure.add_axes((0.1, 0.2, 0.88, 0.66))
    drawing.draw(axes, steps(40, ms))
    figure.draw_without_rendering()
    legend = axes.get_legend().get_window_extent()
    titles = [child for child in axes.get_children() if isinstance(child, Text) and child.get_text()]
    assert titles
    for label in (*titles, axes.xaxis.label, *axes.get_xticklabels()):
        assert not legend.overlaps(label.get_window_extent())
    assert legend.y0 >= 0
