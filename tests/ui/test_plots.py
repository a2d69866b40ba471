"""The two live plots."""

import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread
from matplotlib.text import Text

import compile_explorer as ce
from compile_explorer.present import drawing
from compile_explorer.present.drawing import DARK, LIGHT, LivePlot
from compile_explorer.results.events import PlanChange, Sample
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.plots import figures
from tests.ui.widgets import HOSTILE


def steps(count, ms, first=1, changes=()):
    samples = tuple(Sample(n - 1, ms * (2 + n % 3 / 10), ms) for n in range(first, first + count))
    plans = tuple(PlanChange(ce.Plan(), step - 1, 0, {}) for step in changes)
    return figures.latencies(Activity("live", ce.Plan(), {}, samples=samples, changes=plans))


def compiles(*spent):
    statuses = {path: RegionStatus(path, state, compile_s=seconds) for path, state, seconds in spent}
    return figures.compile_times(Activity("trial", ce.Plan(), dict.fromkeys(statuses), statuses=statuses))


def bars(*seconds, state="compiled"):
    return compiles(*((f"layers.{n}", state, spent) for n, spent in enumerate(seconds)))


LATENCIES = [
    (steps(0, 0), LIGHT),
    (steps(1, 5.0), LIGHT),
    (steps(41, 5.0), LIGHT),
    (steps(43, 5.1, changes=(1, 30)), LIGHT),
    (steps(44, 5.0), LIGHT),
    (steps(44, 5.0), DARK),
    (steps(44, 0.004), DARK),
    (steps(900, 0.004, first=5000), DARK),
    (steps(0, 0), DARK),
    (steps(900, 0.004, first=5000), DARK),
]
COMPILE_TIMES = [
    (bars(0, state="compiling"), LIGHT),
    (bars(), LIGHT),
    (bars(0.95, state="compiling"), LIGHT),
    (bars(0.9, 0.2), LIGHT),
    (bars(0.9, state="fell_back"), LIGHT),
    (bars(0.9, state="fell_back"), DARK),
    (bars(*range(1, 12)), DARK),
    (bars(0, 0, 0, state="reused"), DARK),
]


@pytest.mark.parametrize(("left", "width", "states"), [(0.09, 0.87, LATENCIES), (0.02, 0.93, COMPILE_TIMES)])
def test_a_live_plot_keeps_nothing_of_its_earlier_drawings(left, width, states):
    plot = LivePlot()
    for shown, theme in states:
        figure = Figure(figsize=(5.2, 2.3), facecolor="none")
        drawing.draw(figure.add_axes((left, 0.19, width, 0.68)), shown, theme)
        pngs = plot.png(shown, theme), drawing.saved(figure, dpi=drawing.DPI, transparent=True)
        live, plain = (imread(io.BytesIO(png)) for png in pngs)
        # The baseline lies below the marks in a live plot, and above them in a plain one.
        differing_rows = np.flatnonzero((live != plain).any(axis=(1, 2)))
        assert all(abs(row - 0.81 * len(live)) < 3 for row in differing_rows)


def test_the_axes_are_drawn_again_only_when_the_scale_changes(monkeypatch):
    plot, drawings, draw = LivePlot(), [], Figure.draw
    monkeypatch.setattr(Figure, "draw", lambda *arguments: drawings.append(draw(*arguments)))
    pictures = {plot.png(steps(count, 5.0), LIGHT) for count in (41, 42, 43)}
    assert (len(pictures), len(drawings)) == (3, 1)
    plot.png(steps(43, 50.0), LIGHT)
    assert len(drawings) == 2


def test_an_interrupted_drawing_leaves_no_mark_in_the_next(monkeypatch):
    interrupted, wanted, draw = bars(0.9, 0.5), bars(0.85), drawing.draw

    def interrupting(axes, shown, theme):
        draw(axes, shown, theme)
        if shown is interrupted:
            raise KeyboardInterrupt

    monkeypatch.setattr(drawing, "draw", interrupting)
    plot = LivePlot()
    before = plot.png(wanted, LIGHT)
    with pytest.raises(KeyboardInterrupt):
        plot.png(interrupted, LIGHT)
    assert plot.png(wanted, LIGHT) == before


@pytest.mark.parametrize("latencies", [shown for shown, _ in LATENCIES if shown.series])
def test_the_latency_scale_holds_every_step(latencies):
    axes = Figure().add_subplot()
    drawing.draw(axes, latencies, LIGHT)
    (first, last), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    numbers, eager_ms = zip(*latencies.series[0].points, strict=True)
    assert 0 <= first < numbers[0] <= numbers[-1] < last
    assert bottom == 0
    assert max(eager_ms) < top < 2 * max(eager_ms)


@pytest.mark.parametrize("name", [HOSTILE, "a'\"b", r"$\frac$"])
def test_a_regions_name_stays_text_in_the_plot(name):
    assert LivePlot().png(compiles((name, "compiled", 1.0)), DARK).startswith(b"\x89PNG")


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


def test_plans_that_follow_closely_have_shorter_labels_and_the_newest_has_its_own():
    [axes] = drawing.drawn(steps(98, 5.0, changes=(1, 50, 55, 56))).axes
    assert [text.get_text().strip() for text in axes.texts] == ["plan 4", "2", "plan 1"]


@pytest.mark.parametrize("ms", [0.004, 5.0, 12_345.0])
def test_the_legend_touches_no_title_or_label(ms):
    figure = Figure(figsize=(3.8, 2.2))
    axes = figure.add_axes((0.1, 0.2, 0.88, 0.66))
    drawing.draw(axes, steps(40, ms), LIGHT)
    figure.draw_without_rendering()
    legend = axes.get_legend().get_window_extent()
    titles = [child for child in axes.get_children() if isinstance(child, Text) and child.get_text()]
    assert titles
    for label in (*titles, axes.xaxis.label, *axes.get_xticklabels()):
        assert not legend.overlaps(label.get_window_extent())
    assert legend.y0 >= 0
