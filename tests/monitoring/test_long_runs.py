"""The summary of a whole run, and its report."""

import csv
from statistics import median

import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import FileError
from compile_explorer.monitoring import memory, timeline, totals
from compile_explorer.monitoring.digest import digest
from compile_explorer.ui.editing import editor
from compile_explorer.ui.monitor import words
from compile_explorer.ui.monitor.step_plot import steps_figure
from tests.monitoring.loops import EAGER_BACKEND
from tests.toys import rows, stack

X = torch.ones(1)


@torch.no_grad()
def loop(model, clock, milliseconds, x=X):
    for ms in milliseconds:
        model(x)
        clock.now += ms / 1000


def test_every_plan_keeps_its_row_its_mark_and_its_counts(clock, monkeypatch):
    monkeypatch.setattr(timeline, "KEPT_STEPS", 100)
    monkeypatch.setattr(timeline, "KEPT_COMPILES", 1)
    model = stack()
    with ce.monitor(model) as monitor:
        loop(model, clock, [10] * 20 + [5000] + [10] * 9, rows(4))
        monitor.plan = EAGER_BACKEND
        loop(model, clock, [0], rows(4))
        loop(model, clock, [0], rows(6))
        monitor.plan = ce.Plan()
        loop(model, clock, [7] * 2100, rows(4))
    found = digest(monitor._recorder)
    assert [(pace.plan, pace.steps, pace.ms) for pace in found.paces] == [(1, 29, 10), (3, 2100, 7)]
    assert [(tile.value, tile.detail) for tile in words.tiles(found)][1] == ("2,132", "1 pause")
    assert words.tiles(found)[2].detail == "in 2 steps"
    figure = steps_figure(found)
    assert [mark.x for mark in figure.dividers] == [-0.5, 29.5, 31.5]
    assert [(mark.x, mark.labels) for mark in figure.compiles] == [(31, ["2"])]
    assert {point.plan for point in found.points} == {1, 3}


def test_medians_hold_to_three_digits_and_the_plot_misses_no_phase_of_a_cycle(clock):
    model = nn.Identity()
    times = [(30 if index % 8 == 7 else 10) + index * 7 % 100 / 33 for index in range(6000)]
    with ce.monitor(model) as monitor:
        loop(model, clock, times)
    found = digest(monitor._recorder)
    [pace] = found.paces
    assert (pace.ms, pace.p95_ms) == pytest.approx((median(times), sorted(times)[5700]), rel=0.005)
    assert len(found.points) < 1.1 * totals.MOST_POINTS
    assert sum(point.ms >= 30 for point in found.points) / len(found.points) == pytest.approx(1 / 8, abs=0.02)
    assert [point.step for point in digest(monitor._recorder, (40, 90)).points] == list(range(40, 91))
    assert 50 < len(found.memory) <= memory._MOST_READINGS
    assert len(monitor._recorder.timeline._summed[1]) < 400


def test_the_oldest_of_very_many_plans_share_a_row(clock, monkeypatch):
    monkeypatch.setattr(totals, "KEPT_PLANS", 2)
    model = stack()
    with ce.monitor(model) as monitor:
        for number in range(5):
            monitor.plan = ce.Plan().eager(str(number % 2))
            loop(model, clock, [10] * 3, rows())
    table = words.paces_table(digest(monitor._recorder))
    assert [(row[0], row[2]) for row in table.rows] == [("earlier", "9"), ("4", "3"), ("5", "3")]


def test_what_the_loop_asks_of_the_monitor_is_in_no_steps_time(clock, monkeypatch):
    monkeypatch.setattr(editor, "set_plan", lambda *_: setattr(clock, "now", clock.now + 0.3))
    model = stack()
    with ce.monitor(model) as monitor:
        model[0].register_forward_hook(lambda *_: setattr(monitor, "plan", ce.Plan()))
        for _ in range(2):
            loop(model, clock, [10], rows())
            monitor.plan = ce.Plan()
    assert [(step.ms, step.call_ms) for step in monitor.steps] == [pytest.approx((10, 0))] * 2


def test_a_report_has_the_format_of_its_name(clock, tmp_path):
    model = nn.Identity()
    with ce.monitor(model) as monitor:
        loop(model, clock, [10] * 3)
    for _ in range(2):  # It replaces its own kind.
        monitor.save_report(tmp_path / "r.csv")
    [row] = csv.DictReader((tmp_path / "r.csv").read_text("utf-8-sig").splitlines())
    assert list(row.values())[:7] == ["Identity", "0", "1", "0", "eval", "3", "10.0"]
    with pytest.raises(FileError, match=r"\.html or \.csv"):
        monitor.save_report(tmp_path / "r.json")
    assert [file.name for file in tmp_path.iterdir()] == ["r.csv"]
