import json
from dataclasses import replace
from pathlib import Path
from statistics import median

import pytest
from typer.testing import CliRunner

import compile_explorer as ce
from compile_explorer.cli.main import app
from compile_explorer.errors import CheckFailed, FileError, TrialError
from compile_explorer.results.events import Sample
from compile_explorer.results.statistics import paired_speedup
from compile_explorer.workloads.model_identity import ModelIdentity
from tests.diagnoses.blocks import Plain, stack, workload
from tests.planted import HOSTILE, refusing, result

RELEASED = Path(__file__).parents[1] / "release"


def steps(speedup, eager_ms=100.0, added_ms=lambda index: (0, 0)):
    """`added_ms` gives what disturbs an eager step and a compiled one."""
    pairs = ((index, *added_ms(index)) for index in range(80))
    return tuple(Sample(index, eager_ms + a, eager_ms / speedup + b) for index, a, b in pairs)


def timed(speedup, eager_ms=100.0, added_ms=lambda index: (0, 0), **changes):
    samples = steps(speedup, eager_ms, added_ms)
    found = paired_speedup(samples)
    figures = {"samples": samples, "speedup_interval": (found.low, found.high)}
    typical_ms = median(sample.eager_ms for sample in samples)
    return result(10, found.estimate, eager_ms=typical_ms, **figures | changes)


def busy_neighbour(index):
    return (0, 0) if index % 10 == 0 else (40, 40)


def never_calm(index):
    return (10 * index, 10 * index)


@pytest.mark.parametrize(
    ("new", "speed"),
    [
        (timed(1.5 / 1.1), "slower"),
        (timed(1.5 * 1.1), "faster"),
        (timed(1.5 / 1.02), "same"),  # Though the trials' own intervals do not overlap.
        (timed(1.5, added_ms=busy_neighbour), "same"),  # Its typical speed-up is 1.31.
        (timed(1.5 / 1.1, added_ms=busy_neighbour), "slower"),
        (timed(1.5, added_ms=lambda index: (0, 30 * (index % 10 > 0))), "slower"),  # The plan alone stalls.
        (timed(1.5 / 1.1, eager_ms=300), "unclear"),  # Such a load changes the speed-up too.
        (timed(1.0, eager_ms=300), "slower"),
        (timed(1.5, added_ms=never_calm), "unclear"),
        (timed(1, verdict=None, reason="NVTX ranges were on."), "unclear"),
    ],
)
def test_only_a_real_slowdown_is_a_regression(new, speed):
    found = ce.diff(timed(1.5), new)
    assert (found.speed, found.regressed, bool(found)) == (speed, speed == "slower", speed != "slower")
    assert ("unclear" in repr(found).splitlines()[1]) == (speed == "unclear")


def test_rough_trials_say_how_to_get_sharper_ones():
    assert "larger sampling_s" in repr(ce.diff(timed(1.5, added_ms=never_calm), timed(1.5)))


@pytest.mark.parametrize(
    ("old", "new", "regressed"),
    [
        (True, False, True),
        (True, None, True),
        (None, False, True),
        (None, True, False),
        (False, False, False),
    ],
)
def test_outputs_may_not_become_wrong_or_unknown(old, new, regressed):
    assert ce.diff(timed(1.5, matches_eager=old), timed(1.5, matches_eager=new)).regressed == regressed


@pytest.mark.parametrize(
    ("compile_s", "eager_ms", "regressed"), [(25, 100, False), (40, 100, True), (40, 200, False)]
)
def test_a_far_longer_compile_is_a_regression_unless_the_machine_is_slower(compile_s, eager_ms, regressed):
    assert ce.diff(result(10, 1.5), result(compile_s, 1.5, eager_ms=eager_ms)).regressed == regressed


class Noisy(Plain):
    prints = False

    def forward(self, x):
        x = self.linear(x)
        if Noisy.prints:
            print(end="")
        return x.tanh()


def measured(selector="*", backend="eager", speedup=1.5):
    """Real regions, with a planted speed."""
    plan = ce.Plan().compile(selector, backend=backend)
    real = ce.measure(workload(stack(Noisy, Noisy)), plan, sampling_s=0, warm_compile=False, in_process=True)
    figures = {"speedup": speedup, "speedup_interval": (speedup, speedup), "eager_step_ms": 100.0}
    return replace(real, samples=steps(speedup), compile_s=1.0, **figures)


def test_a_new_break_is_a_regression_and_its_mend_is_not(monkeypatch):
    whole = measured()
    monkeypatch.setattr(Noisy, "prints", True)
    worse, mended = ce.diff(whole, broken := measured()), ce.diff(broken, whole)
    assert [line[:14] for line in worse.regressions[:2]] == ["0: graph break", "1: graph break"]
    assert "0 and 1 more: compiled → partial" in repr(worse)
    assert (mended.regressed, "break gone" in repr(mended), mended.require()) == (False, True, None)
    with pytest.raises(CheckFailed, match="1: graph break"):
        worse.require()


def test_compiling_less_is_a_regression_unless_another_plan_is_faster_for_it():
    old = measured()
    assert ce.diff(old, measured(backend=refusing)).regressions[0].startswith("0: fell back")
    assert ce.diff(old, measured("0")).regressions[0].startswith("1: left eager")
    trade = ce.diff(old, measured("0", speedup=2))
    assert (trade.regressed, "left eager" in repr(trade)) == (False, True)


def test_a_lost_cuda_graph_is_a_regression_and_a_gained_one_is_not(recorder, tmp_path):
    measured(backend="cudagraphs").save(old := tmp_path / "old.json")
    assert not ce.diff(old, measured(backend="cudagraphs")).regressed
    assert "no plan asks" in ce.diff(old, measured(backend="aot_eager")).regressions[-1]
    recorder.refuses = lambda is_backward: True
    worse = ce.diff(old, refused := measured(backend="cudagraphs"))
    assert [line[:37] for line in worse.regressions] == [
        f"{path}: no CUDA graph: It replayed one, an" for path in "01"
    ]
    assert not ce.diff(refused, old).regressed


def test_the_environment_is_shown_as_text_and_is_no_regression():
    old = timed(1.5)
    found = ce.diff(old, replace(old, environment=replace(old.environment, torch=HOSTILE)))
    assert (found.environment, found.regressed) == ({"torch": (old.environment.torch, HOSTILE)}, False)
    assert "torch: " in repr(found)
    assert "\x1b" not in repr(found)


def test_a_changed_setting_is_named():
    old, new = (replace(timed(1.5).environment, settings=each) for each in ({}, {"freezing": True}))
    assert "freezing: torch's default → True" in repr(
        ce.diff(timed(1.5, environment=old), timed(1.5, environment=new))
    )


@pytest.mark.parametrize("release", ["de117fd", "e963c1d"])
def test_a_released_result_is_like_itself(release):
    assert not ce.diff(RELEASED / release / "result.json", str(RELEASED / release / "result.json")).regressed


def test_what_cannot_be_compared_is_refused():
    with pytest.raises(TrialError, match="different workloads"):
        ce.diff(timed(1.5), timed(1.5, workload="another"))
    with pytest.raises(TrialError, match="different models"):
        ce.diff(*(timed(1.5, model=ModelIdentity("Net", size, str(size))) for size in (1, 2)))
    with pytest.raises(TrialError, match=r"speedup_interval\[0\] is 0"):
        ce.diff(timed(1.5), replace(timed(1.5), speedup_interval=(0, 2)))
    with pytest.raises(TrialError, match="got a dict"):
        ce.diff(timed(1.5), {})
    with pytest.raises(FileError, match="It is no result"):
        ce.diff(timed(1.5), RELEASED / "e963c1d" / "check.json")


def test_the_command_exits_3_for_a_regression_and_2_for_files_that_do_not_fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, each in {"old": timed(1.5), "new": timed(1.2), "other": timed(1.2, workload="another")}.items():
        each.save(name)
    ran = [
        CliRunner().invoke(app, ["diff", "old", new, "--json"]) for new in ("old", "new", "other", "absent")
    ]
    assert [each.exit_code for each in ran] == [0, 3, 2, 2]
    data = json.loads(ran[1].stdout)
    assert (data["regressed"], data["speed"], round(data["new"]["speedup"], 2)) == (True, "slower", 1.2)
    assert "1.50× → 1.20×, slower" in CliRunner().invoke(app, ["diff", "old", "new"]).stdout
