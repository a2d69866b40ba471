"""The two live plots."""

import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread
from matplotlib.text import Text

from compile_explorer.reports.theme import DARK, LIGHT, png
from compile_explorer.ui.plots import figures
from compile_explorer.ui.plots.figures import CompileBar, Latencies
from compile_explorer.ui.plots.live_plot import LivePlot
from tests.ui.widgets import HOSTILE


def steps(count, ms, first=1, changes=()):
    numbers = tuple(range(first, first + count))
    return Latencies(numbers, tuple(ms * (2 + n % 3 / 10) for n in numbers), (ms,) * count, changes)


def bars(*seconds, state="compiled"):
    return [CompileBar(f"layers.{n}", state, spent) for n, spent in enumerate(seconds)]


LATENCIES = [
    (Latencies(), LIGHT),
    (steps(1, 5.0), LIGHT),
    (steps(41, 5.0), LIGHT),
    (steps(43, 5.1, changes=((1, "1"), (30, "plan 2"))), LIGHT),
    (steps(44, 5.0), LIGHT),
    (steps(44, 5.0), DARK),
    (steps(44, 0.004), DARK),
    (steps(900, 0.004, first=5000), DARK),
    (Latencies(), DARK),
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


@pytest.mark.parametrize(
    ("draw", "states"), [(figures.draw_latencies, LATENCIES), (figures.draw_compile_times, COMPILE_TIMES)]
)
def test_a_live_plot_keeps_nothing_of_its_earlier_drawings(draw, states):
    plot = LivePlot(draw, left=0.09, width=0.87)
    for shown, theme in states:
        figure = Figure(figsize=(5.2, 2.3), facecolor="none")
        draw(figure.add_axes((0.09, 0.19, 0.87, 0.68)), shown, theme)
        live, plain = (imread(io.BytesIO(png)) for png in (plot.png(shown, theme), png(figure)))
        # The baseline lies below the marks in a live plot, and above them in a plain one.
        differing_rows = np.flatnonzero((live != plain).any(axis=(1, 2)))
        assert all(abs(row - 0.81 * len(live)) < 3 for row in differing_rows)


def test_an_interrupted_drawing_leaves_no_mark_in_the_next():
    interrupted, wanted = bars(0.9, 0.5), bars(0.85)

    def draw(axes, shown, theme):
        figures.draw_compile_times(axes, shown, theme)
        if shown is interrupted:
            raise KeyboardInterrupt

    plot = LivePlot(draw, left=0.02, width=0.93)
    before = plot.png(wanted, LIGHT)
    with pytest.raises(KeyboardInterrupt):
        plot.png(interrupted, LIGHT)
    assert plot.png(wanted, LIGHT) == before


@pytest.mark.parametrize("latencies", [shown for shown, _ in LATENCIES if shown.steps])
def test_the_latency_scale_holds_every_step(latencies):
    axes = Figure().add_subplot()
    figures.draw_latencies(axes, latencies, LIGHT)
    (first, last), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    assert 0 <= first < latencies.steps[0] <= latencies.steps[-1] < last
    assert bottom == 0
    assert max(latencies.eager_ms) < top < 2 * max(latencies.eager_ms)


@pytest.mark.parametrize("name", [HOSTILE, "a'\"b", r"$\frac$"])
def test_a_regions_name_stays_text_in_the_plot(name):
    plot = LivePlot(figures.draw_compile_times, left=0.02, width=0.93)
    assert plot.png([CompileBar(name, "compiled", 1.0)], DARK).startswith(b"\x89PNG")


def test_the_compile_plot_keeps_every_second_and_every_state():
    bars = [CompileBar(f"slow.{n}", "compiled", n + 1.0) for n in range(10)]
    bars += [
        *(CompileBar(f"fast.{n}", "reused", 0) for n in range(30)),
        CompileBar("head", "never_called", 0),
    ]
    folded = figures._folded(bars)
    assert [bar.path for bar in folded] == [
        *(f"slow.{n}" for n in (7, 8, 9)),
        "7 others together",
        "head",
        "30 regions",
    ]
    assert sum(bar.seconds for bar in folded) == 55


@pytest.mark.parametrize("ms", [0.004, 5.0, 12_345.0])
def test_the_legend_touches_no_title_or_label(ms):
    figure = Figure(figsize=(3.8, 2.2))
    axes = figure.add_axes((0.1, 0.2, 0.88, 0.66))
    figures.draw_latencies(axes, steps(40, ms), LIGHT)
    figure.draw_without_rendering()
    legend = axes.get_legend().get_window_extent()
    titles = [child for child in axes.get_children() if isinstance(child, Text) and child.get_text()]
    assert titles
    for label in (*titles, axes.xaxis.label, *axes.get_xticklabels()):
        assert not legend.overlaps(label.get_window_extent())
    assert legend.y0 >= 0
