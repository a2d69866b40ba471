import json
import math
import re
from dataclasses import asdict, replace
from pathlib import Path

import pytest

import compile_explorer as ce
from compile_explorer.errors import FileError
from compile_explorer.results.events import Sample
from compile_explorer.results.result import Generation
from compile_explorer.results.result_file import SavedResult
from compile_explorer.runtime.status import RegionStatus
from tests import planted
from tests.toys import TRACED, sleeping, stack_workload

VERSION_1 = Path(__file__).parent / "samples" / "result_v1.json"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.json"


def test_a_file_of_version_1_loads_for_ever():
    """Never write this sample anew. A new format gets a sample of its own."""
    result = ce.Result.load(VERSION_1)

    assert (result.plan, result.verdict, result.break_even_steps) == (ce.Plan.regional(), "faster", 2841)
    assert (result.speedup, result.speedup_interval) == (1.35, (1.24, 1.39))
    assert [status.state for status in result.regions.values()] == ["compiled", "partial"]
    assert str(result.regions["model.layers.1"].breaks[0]) == "model.py:12: print"
    assert [sample.recompiled for sample in result.samples] == [False, True]
    assert (result.generation.tokens_per_s, result.environment.dtype) == (80.5, "float32")


def test_a_measured_result_comes_back_equal(measured, path):
    result = measured(
        stack_workload(kind="train", loss=lambda y: y.mean()), TRACED.compile_functions(backend="eager")
    )
    result.save(path)
    assert ce.Result.load(path) == result


def test_infinity_and_odd_names_survive_as_strict_json(path):
    result = replace(
        ce.Result.load(VERSION_1), largest_difference=math.inf, workload='<b>"é" // 猫😀\\udce9\n'
    )
    result.save(path)

    json.loads(path.read_text(encoding="utf-8"), parse_constant=pytest.fail)
    assert ce.Result.load(path) == result


def test_a_result_that_names_a_file_which_is_not_utf_8_opens(path):
    replace(ce.Result.load(VERSION_1), notes=("caf\udce9.py:3",)).save(path)
    assert ce.Result.load(path).notes == ("caf\ufffd.py:3",)


def test_a_callable_backend_is_kept_by_name_only(path):
    replace(ce.Result.load(VERSION_1), plan=ce.Plan.regional(backend=sleeping(0))).save(path)
    assert ce.Result.load(path).plan.rules[0].settings.backend.startswith("<callable")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_a_windows_editor_reads_the_same(path, encoding):
    path.write_text("// run 3\n" + VERSION_1.read_text(), encoding=encoding, newline="\r\n")
    assert ce.Result.load(path) == ce.Result.load(VERSION_1)


def test_a_key_of_the_users_own_is_passed_over(path):
    path.write_text(json.dumps(json.loads(VERSION_1.read_text()) | {"remarks": "on the old laptop"}))
    assert ce.Result.load(path) == ce.Result.load(VERSION_1)


def test_whole_numbers_written_with_a_point_read_the_same(path):
    path.write_text(json.dumps(json.loads(VERSION_1.read_text(), parse_int=float)))
    assert ce.Result.load(path) == ce.Result.load(VERSION_1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "format version 3.*Upgrade"),
        ('"version": 1', '"version": true', "version=True"),
        ("compile_explorer.result", "compile_explorer.plan", "ce.Plan.load reads plans"),
        ('"warm_compile_s"', '"warm_compile"', "lacks 'warm_compile_s'"),
        ('"graphs_built"', '"graph_built"', r"regions\.model\.layers\.0\.graph_built"),
        ('"state": "compiled",', "", "regions: 'model.layers.0' lacks 'state'"),
        ('"speedup": 1.35', '"speedup": "1,35"', "speedup='1,35'"),
        ('"speedup": 1.35', '"speedup": NaN', "speedup=nan"),
        ('"step_ms": 9.28', '"step_ms": -9.28', "step_ms=-9.28"),
        ('"verdict": "faster"', '"verdict": "quick"', "verdict='quick'"),
        ('"verdict": "faster"', '"verdict": null', "neither a verdict nor a reason"),
        ('"samples": [', '"samples": [[', "not valid JSON"),
    ],
)
def test_a_damaged_file_names_the_cause(path, old, new, message):
    path.write_text(VERSION_1.read_text().replace(old, new, 1))
    with pytest.raises(FileError, match=message):
        ce.Result.load(path)


def test_a_file_past_the_limit_is_refused(path):
    with path.open("wb") as file:
        file.truncate(SavedResult.MAX_BYTES + 1)
    with pytest.raises(FileError, match="larger than the limit of 67,108,864 bytes"):
        ce.Result.load(path)


@pytest.mark.parametrize(
    ("changes", "place"),
    [
        ({"speedup": math.nan}, "speedup"),
        ({"speedup_interval": (1.0, math.nan)}, "speedup_interval[1]"),
        ({"largest_difference": math.nan}, "largest_difference"),
        ({"samples": (Sample(0, math.inf, 1),)}, "samples[0].eager_ms"),
        ({"generation": Generation(math.nan, 1)}, "generation.first_token_ms"),
        ({"regions": {"a": RegionStatus("a", compile_s=math.nan)}}, "regions.a.compile_s"),
    ],
)
def test_a_figure_that_is_no_number_is_named_on_saving_comparing_and_loading(changes, place, tmp_path):
    odd, file = replace(planted.result(1, 2), **changes), tmp_path / "result.json"
    planted.result(1, 2).save(file)
    written = {name: value for name, value in asdict(odd).items() if name in changes}
    file.write_text(json.dumps(json.loads(file.read_text()) | written))

    for attempt in (lambda: ce.Result.load(file), lambda: odd.save(file), lambda: ce.Comparison({"a": odd})):
        with pytest.raises(ce.ExplorerError, match=rf"{re.escape(place)}(=| is )(nan|inf)"):
            attempt()


def test_wrong_outputs_are_the_headline_of_the_printed_result_and_the_csv(tmp_path):
    wrong = planted.result(1, 2.95, matches_eager=False)
    ce.Comparison({"plan": wrong}).save_csv(tmp_path / "table.csv")

    assert repr(wrong).splitlines()[1].split()[:3] == ["verdict", "wrong", "outputs."]
    assert "faster" not in repr(wrong) + (tmp_path / "table.csv").read_text()
    assert '"plan","wrong outputs"' in (tmp_path / "table.csv").read_text()
