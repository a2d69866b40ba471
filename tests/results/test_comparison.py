import csv
import json
import subprocess
import sys
from base64 import b64decode
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

import compile_explorer as ce
from compile_explorer.errors import FileError, TrialError
from compile_explorer.results import ranking
from tests.planted import HOSTILE, SAMPLE, result


@pytest.fixture(scope="module")
def comparison():
    # An eager step is 100 ms. Regional saves 50 ms for 10 s, and full saves 75 ms for 60 s.
    return ce.Comparison(
        {
            "regional": result(10, 2),
            "full": result(60, 4),
            "slow": result(1, 0.5),
            "wrong": result(1, 100, matches_eager=False),
            "unclear": result(1, 50, verdict="no clear difference"),
            "nvtx": result(1, 50, verdict=None, reason="NVTX ranges were on."),
        },
        {"crashed": "The worker process died.\nIts last output: boom"},
    )


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize(
    ("steps", "winner"),
    [(1, None), (199, None), (201, "regional"), (1999, "regional"), (2001, "full"), (1e9, "full")],
)
def test_the_best_plan_depends_on_the_job_and_is_never_wrong_or_unclear(comparison, steps, winner):
    assert comparison.best(steps) == winner


def test_a_drift_of_the_machine_between_trials_changes_no_ranking():
    drifted = ce.Comparison({"good": result(20, 2, eager_ms=200), "worse": result(10, 1.5, eager_ms=100)})
    assert drifted["good"].step_ms > drifted["worse"].step_ms
    assert drifted.best(10**6) == "good"
    assert [crossing.steps for crossing in ranking.crossings(drifted)] == [200, 300]


@given(
    st.lists(st.tuples(st.integers(1, 500), st.floats(1.05, 5)), min_size=1, max_size=4),
    st.integers(1, 10**6),
)
def test_no_plan_is_quicker_than_the_best(figures, steps):
    found = ce.Comparison({str(index): result(*pair) for index, pair in enumerate(figures)})
    totals = {name: r.compile_s + steps * r.step_ms / 1000 for name, r in found.items()} | {None: steps / 10}
    assert totals[found.best(steps)] == pytest.approx(min(totals.values()))


def test_the_text_has_a_row_for_each_plan_and_a_conclusion(comparison):
    lines = repr(comparison).splitlines()
    assert lines[1].split()[:4] == ["regional", "faster", "2.00×", "(1.98–2.02)"]
    assert lines[4].split()[:3] == ["wrong", "wrong", "outputs"]
    assert "Eager is best for short jobs, then regional from 200 steps, then full from 2,000 steps." in lines
    assert "crashed has no result. The worker process died." in lines


def test_the_plot_marks_each_crossing_on_both_of_its_lines(comparison):
    [axes] = comparison.plot().axes
    marks = [(line.get_marker(), *line.get_xydata()[0]) for line in axes.lines if len(line.get_xdata()) == 1]
    assert marks == [
        ("o", 200, pytest.approx(20)),
        ("o", 800, pytest.approx(80)),
        ("D", 2000, pytest.approx(110)),
    ]
    assert [text.get_text() for text in axes.texts] == ["200", "800", "2,000"]
    assert "wrong (wrong outputs)" in [text.get_text() for text in axes.get_legend().get_texts()]


def test_the_plot_says_when_it_scales_trials_and_cuts_no_name_off(comparison):
    assert comparison.plot().get_supxlabel() == ""
    name, usual = " ".join(f"layers.{n} → not compiled;" for n in range(9)), result(10, 2)
    slow = replace(usual, eager_step_ms=3 * usual.eager_step_ms, eager_mean_step_ms=None)
    canvas = ce.Comparison({name: usual, "on a busy machine": slow}).plot()
    assert "scaled here, by 0.67 to 2.00" in " ".join(canvas.get_supxlabel().split())
    canvas.draw_without_rendering()
    legend = canvas.axes[0].get_legend()
    assert " ".join(legend.get_texts()[1].get_text().split()) == name
    assert all(canvas.bbox.contains(*corner) for corner in legend.get_window_extent().corners())


def test_names_stay_text_in_the_report_and_the_terminal(tmp_path):
    one = result(10, 2, workload=HOSTILE, notes=(HOSTILE,), plan=ce.Plan().compile([HOSTILE]))
    found = ce.Comparison({HOSTILE: one, "_hidden": one}, {f"</pre>{HOSTILE}": f"</pre><script>{HOSTILE}"})
    found.save_html(tmp_path / "report.html")
    for html in (found._repr_html_(), (tmp_path / "report.html").read_text(encoding="utf-8")):
        page = Page(html)
        assert HOSTILE in page.texts
        [(tag, image)] = [
            (tag, given) for tag, given in page.tags if tag == "script" or {"src", "href"} & set(given)
        ]
        assert (tag, set(image)) == ("img", {"src", "alt", "width", "style"})
        assert b64decode(image["src"].removeprefix("data:image/png;base64,")).startswith(b"\x89PNG")
    assert "\x1b" not in repr(found)
    assert len(found.plot().axes[0].get_legend().get_texts()) == 3


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("=1+1", "'=1+1"),
        ("+1", "'+1"),
        ("-1", "'-1"),
        ("@repeated", "'@repeated"),
        ("  =A1", "'  =A1"),
        ("a;=A1", "a;'=A1"),
        ("a\n=A1", "a\n'=A1"),
        ('größe, "groß" = 模型', 'größe, "groß" = 模型'),
    ],
)
def test_names_stay_text_in_csv(tmp_path, name, cell):
    ce.Comparison({name: result(10, 2)}, {"gone": "=B2"}).save_csv(tmp_path / "table.csv")
    with (tmp_path / "table.csv").open(encoding="utf-8-sig", newline="") as file:
        first, second = csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC)
    assert (first["name"], first["speedup"], first["compile_s"], first["break_even_steps"]) == (
        cell,
        2,
        10,
        200,
    )
    assert (second["name"], second["speedup"], second["failure"]) == ("gone", "", "'=B2")


def test_it_loads_as_it_was_saved(comparison, tmp_path):
    comparison.save(tmp_path / "saved.json")
    loaded = ce.Comparison.load(tmp_path / "saved.json")
    assert list(loaded.items()) == list(comparison.items())
    assert loaded.failures == comparison.failures


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1_still_loads(tmp_path, encoding):
    (tmp_path / "kept.json").write_text(SAMPLE.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    loaded = ce.Comparison.load(tmp_path / "kept.json")
    assert (list(loaded), list(loaded.failures)) == (["regional"], ["strict"])
    assert (loaded["regional"].verdict, len(loaded["regional"].samples)) == ("faster", 10)
    assert loaded["regional"].plan == ce.Plan.regional(backend="eager")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.update(version=3, extra=1), "format version 3"),
        (lambda data: data.update(format="compile_explorer.result"), "ce.Result.load"),
        (lambda data: data.update(results=[]), r"results=\[\]"),
        (lambda data: data.pop("failures"), "lacks 'failures'"),
        (lambda data: data["results"]["regional"].update(speedup="fast"), "results.regional.speedup='fast'"),
        (lambda data: data["results"]["regional"].update(speedup=0), "results.regional.speedup=0"),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(tmp_path, change, message):
    data = json.loads(SAMPLE.read_bytes())
    change(data)
    (tmp_path / "damaged.json").write_text(json.dumps(data))
    with pytest.raises(FileError, match=message):
        ce.Comparison.load(tmp_path / "damaged.json")


def test_without_a_result_it_still_tells_why(tmp_path):
    found = ce.Comparison({}, {"only": "It ran out of memory."})
    found.save_html(tmp_path / "report.html")
    assert "only has no result. It ran out of memory." in repr(found)
    assert found.best(10) is None
    with pytest.raises(KeyError, match="out of memory"):
        found["only"]
    with pytest.raises(TrialError, match="nothing to plot"):
        found.plot()


def test_results_of_different_workloads_are_refused():
    with pytest.raises(TrialError, match="different workloads"):
        ce.Comparison({"a": result(1, 2), "b": result(1, 2, workload="another")})


@pytest.mark.slow
def test_a_script_that_draws_nothing_imports_no_front_end():
    code = (
        f"import sys, compile_explorer as ce, compile_explorer.cli.main; ce.tune, ce.profile; "
        f"repr(ce.Comparison.load({str(SAMPLE)!r})); "
        "print({'matplotlib', 'ipywidgets', 'anywidget', 'ray'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_plan_whose_outputs_were_not_compared_is_never_recommended():
    unchecked = result(1, 100, matches_eager=None)
    assert ce.Comparison({"unchecked": unchecked, "checked": result(10, 2)}).best(10**6) == "checked"
    alone = ce.Comparison({"unchecked": unchecked})
    assert (alone.best(10**6), ranking.crossings(alone)) == (None, [])
    assert "the outputs of unchecked were not compared" in repr(alone)
    assert alone.plot().axes[0].get_legend().get_texts()[1].get_text() == "unchecked (not compared)"
