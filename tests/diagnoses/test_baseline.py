from collections import OrderedDict
from pathlib import Path

import pytest
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import CheckFailed, FileError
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
        ('"version": 1', '"version": 3', "Upgrade"),
        ("compile_explorer.check", "compile_explorer.plan", "It is no baseline"),
        ('"partial"', '"fine"', "regions.1.state='fine'"),
        ('"breaks"', '"brakes"', "At regions.1: There is no key 'brakes'. Nearest: 'breaks'"),
    ],
)
def test_a_wrong_file_is_refused_with_its_place(tmp_path, old, new, message):
    with pytest.raises(FileError, match=message):
        check(stack(Plain), baseline=edited(tmp_path, old, new))


@pytest.fixture
def against(tmp_path):
    """Checks one model and plan with the baseline of another."""

    def against(before, now, **keywords):
        check(*before).save(tmp_path / "ok.json")
        return check(*now, baseline=tmp_path / "ok.json", **keywords)

    return against


def compiling(selector):
    return ce.Plan().compile(selector, backend="eager")


BLOCKS, FULL, LINKED = compiling("*"), ce.Plan.full(backend="eager"), ce.Plan.linked(backend="eager")
LESS_AND_MORE = [
    (compiling("*.linear"), BLOCKS, "0: left eager: It ran compiled as a whole"),
    (compiling("0"), BLOCKS, "1: left eager"),
    (ce.Plan(), BLOCKS, "0: left eager"),
    (BLOCKS, FULL, "@root: left eager"),
    (BLOCKS, LINKED, "@root: not linked"),
    (ce.Plan.regional(backend="aot_eager"), ce.Plan.regional(backend="inductor"), "0: no code"),
]


@pytest.mark.parametrize(("less", "more", "problem"), LESS_AND_MORE)
def test_compiling_less_is_worse_and_compiling_more_is_not(against, less, more, problem):
    model = stack(Plain, Plain)
    assert against((model, more), (model, less)).problems[0].startswith(problem)
    assert against((model, less), (model, more)).problems == []


def test_a_linked_plan_holds_all_that_a_whole_one_did(against):
    assert against((stack(Plain, Plain), FULL), (stack(Plain, Plain), LINKED)).ok


@pytest.mark.parametrize("plan", [BLOCKS, FULL])
def test_a_known_break_is_known_in_a_new_region_too(against, plan):
    assert against((stack(Printing),), (stack(Printing, Printing), plan)).problems == []
    [problem] = against((stack(Printing),), (stack(Printing, Branching), plan)).problems
    assert "`if x.sum() > 0:`" in problem


def test_a_wider_region_may_not_bring_a_recompile(against):
    [problem] = against((stack(Plain),), (stack(Plain), FULL), batches=[rows(2), rows(3)]).problems
    assert problem.startswith("@root: recompile: the size of")


def test_a_renamed_layer_has_to_stay_compiled(against):
    before, now = (nn.Sequential(OrderedDict(a=Plain(), **{name: Plain()})) for name in "bc")
    assert "left the model: b" in repr(renamed := against((before,), (now,)))
    assert renamed.ok
    assert against((before,), (now, compiling("a"))).problems[0].startswith("b: left eager")


class Routing(Plain):
    """A number that differs by layer makes the later layers trace a part again, and list only its breaks."""

    reads_peak = True

    def forward(self, x):
        x = self.linear(x)
        if x.abs().max() > -1:
            x = x.tanh()
        self.peak = x.max().item() if self.reads_peak else x.max().detach()
        return self.route(x + 1)

    def route(self, x):
        for _ in range(2):
            x = x + x.nonzero().sum()
        return x


class Looping(Plain):
    """A break in its loop leaves all of `forward` eager, so that the last one does not show."""

    prints = True

    def forward(self, x):
        for _ in range(2):
            x = self.part(x)
        return x.relu() if x.sum() > 0 else x.cos()

    def part(self, x):
        x = self.linear(x)
        if self.prints:
            print(end="")
        return x.tanh()


@pytest.mark.parametrize(("kind", "flaw"), [(Routing, "reads_peak"), (Looping, "prints")])
def test_a_mend_passes_and_undoing_it_does_not(against, kind, flaw):
    flawed, mended = stack(kind, kind, kind), stack(kind, kind, kind)
    for block in mended:
        setattr(block, flaw, False)
    assert against((flawed,), (mended,)).problems == []
    assert "graph break" in against((mended,), (flawed,)).problems[0]


def test_a_mend_excuses_no_break_that_could_have_shown(against):
    assert "graph break" in against((stack(Looping),), (stack(Branching),)).problems[0]


class Repeating(Printing):
    def forward(self, x):
        x = x.sin()
        for _ in range(2):
            x = super().forward(x)
        return x


def test_a_known_break_that_now_costs_a_whole_function_is_worse(against):
    [problem] = against((stack(Printing),), (stack(Repeating),)).problems
    assert problem.startswith("0: left eager: Dynamo now skips Repeating.forward")


def test_moving_a_break_out_of_a_loop_is_not_worse(against):
    assert against((stack(Repeating),), (stack(Printing),)).problems == []


def test_a_plan_that_compiles_nothing_is_not_ok():
    report = ce.check(ce.Workload(stack(Plain), rows(2)), ce.Plan(), in_process=True)
    assert (report.ok, report.problems) == (
        False,
        ["no region: The plan compiles nothing of this workload, so nothing was checked."],
    )


def test_a_report_is_true_only_if_it_is_ok_and_require_tells_every_problem():
    good, bad = check(stack(Plain)), check(stack(*[Printing] * 3))
    assert (bool(good), bool(bad), good.require()) == (True, False, None)
    with pytest.raises(CheckFailed) as failure:
        bad.require()
    assert [text for text in (repr(bad), *bad.problems) if text not in failure.exconly()] == []
