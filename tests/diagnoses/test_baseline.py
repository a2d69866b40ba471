from pathlib import Path

import pytest

import compile_explorer as ce
from compile_explorer.errors import FileError
from tests.diagnoses.blocks import Branching, Counting, Plain, Printing, check, rows, stack

VERSION_1 = Path(__file__).parent / "ok.json"
"""Of `stack(Plain, Printing)`. Never write it anew."""


def edited(tmp_path, old, new):
    text = VERSION_1.read_text()
    assert old in text
    (tmp_path / "ok.json").write_text(text.replace(old, new))
    return tmp_path / "ok.json"


def test_a_known_break_is_no_problem():
    assert not check(stack(Plain, Printing)).ok
    assert check(stack(Plain, Printing), baseline=VERSION_1).ok


def test_the_file_is_the_same_in_every_run_with_a_line_for_each_region(tmp_path):
    for name in ("a.json", "b.json"):
        check(stack(Plain, Printing, Counting), batches=[rows(2), rows(3)]).save(tmp_path / name)
    text = (tmp_path / "a.json").read_text()
    assert text == (tmp_path / "b.json").read_text()
    assert [line.split('"')[1] for line in text.splitlines() if '"state"' in line] == ["0", "1", "2"]
    assert str(Path(__file__).parent) not in text


def test_only_what_is_new_is_listed():
    [problem] = check(stack(Printing, Printing), baseline=VERSION_1).problems
    assert problem.startswith("0: graph break")


def test_another_break_in_place_of_the_known_one_is_worse():
    [problem] = check(stack(Plain, Branching), baseline=VERSION_1).problems
    assert "1: graph break" in problem
    assert "`if x.sum() > 0:`" in problem


def test_a_reworded_line_is_the_same_break(tmp_path):
    assert check(stack(Plain, Printing), baseline=edited(tmp_path, "print(end", "print( end")).ok


@pytest.mark.parametrize("kinds", [(Plain, Plain), (Plain,)])
def test_a_mended_or_removed_layer_is_no_problem(kinds):
    assert check(stack(*kinds), baseline=VERSION_1).ok


def test_a_fallback_is_worse_than_a_break():
    plan = ce.Plan().compile("*", backend="eager", fullgraph=True)
    [problem] = check(stack(Plain, Printing), plan, baseline=VERSION_1).problems
    assert problem.startswith("1: fell back")


def test_a_new_recompile_is_worse_and_names_its_cause():
    report = check(stack(Plain, Printing), baseline=VERSION_1, batches=[rows(2), rows(3)])
    assert report.problems[0].startswith("0: more graphs: It runs 2 graphs, and ran 1: the size of x")
    assert "The baseline's workload was Sequential, forward, float32[2, 8]" in repr(report)


def test_layers_that_stop_sharing_a_graph_are_worse(tmp_path):
    check(stack(Plain, Plain)).save(tmp_path / "ok.json")
    plan = ce.Plan().compile("0", backend="eager").compile("1", backend="aot_eager")
    found = check(stack(Plain, Plain), plan, baseline=tmp_path / "ok.json")
    assert found.problems == ["more graphs: 2 in all; the baseline has 1."]


def test_a_layer_that_the_plan_has_lost_is_worse():
    [problem] = check(stack(Plain, Printing), ce.Plan().compile("1"), baseline=VERSION_1).problems
    assert problem.startswith("0: left eager")


def test_a_check_that_stopped_is_never_ok_and_makes_no_baseline(tmp_path):
    report = check(stack(Plain, Branching).to("meta"), baseline=VERSION_1)
    assert not report.ok
    with pytest.raises(FileError, match="stopped early"):
        report.save(tmp_path / "ok.json")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "Upgrade"),
        ("compile_explorer.check", "compile_explorer.plan", "It is no check"),
        ('"partial"', '"fine"', "At regions.1.state"),
        ('"breaks"', '"brakes"', "At regions.1.brakes"),
    ],
)
def test_a_wrong_file_is_refused_with_its_place(tmp_path, old, new, message):
    with pytest.raises(FileError, match=message):
        check(stack(Plain), baseline=edited(tmp_path, old, new))
