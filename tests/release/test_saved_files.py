"""The files in de117fd/ were written by that release. Never write them again."""

import csv
import json
from pathlib import Path

import pytest

import compile_explorer as ce
from tests.models import build

FOLDER = Path(__file__).parent / "de117fd"
PLAN = (
    ce.Plan.regional(backend="inductor", mode="max-autotune", dynamic=True, recompile_limit=4)
    .compile("model.layers[:2].mlp", backend="thunder", fullgraph=True, nvtx=True, on_error="raise")
    .compile(["lm_head"], options={"cpp_wrapper": True, "pair": (1, 2)})
    .eager("model.layers.1")
    .compile_functions(backend="aot_eager")
)


def as_in(old, new):
    """`new` without the fields that it has gained."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_in(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(as_in, old, new))
    return new


def test_a_plan_opens_fits_and_saves_as_it_was(tmp_path):
    assert ce.Plan.load(FOLDER / "plan.json", build("llama", num_hidden_layers=3)) == PLAN
    PLAN.save(tmp_path / "plan.json")
    assert (tmp_path / "plan.json").read_text() == (FOLDER / "plan.json").read_text()


def test_a_result_opens():
    result = ce.Result.load(FOLDER / "result.json")
    assert (result.plan, result.verdict) == (ce.Plan.regional(backend="eager"), "no clear difference")
    assert (round(result.speedup, 2), len(result.samples), result.matches_eager) == (1.03, 10, True)
    assert [status.state for status in result.regions.values()] == ["compiled", "reused"]
    assert result.generation.tokens_per_s > 0
    assert result.workload in repr(result)


def test_a_comparison_opens_and_gives_the_same_table(tmp_path):
    def rows(file):
        return list(csv.DictReader(file.read_text(encoding="utf-8-sig").splitlines()))

    found = ce.Comparison.load(FOLDER / "comparison.json")
    assert (list(found), list(found.failures)) == (["regional", "fell back"], ["failed"])
    assert (found["fell back"].regions[""].state, found.best(10**9)) == ("fell_back", None)
    found.save_csv(tmp_path / "table.csv")
    old = rows(FOLDER / "comparison.csv")
    assert as_in(old, rows(tmp_path / "table.csv")) == old


@pytest.mark.parametrize(("kind", "name"), [(ce.Result, "result.json"), (ce.Comparison, "comparison.json")])
def test_saving_again_keeps_every_field(kind, name, tmp_path):
    kind.load(FOLDER / name).save(tmp_path / name)
    old, new = (json.loads((folder / name).read_bytes()) for folder in (FOLDER, tmp_path))
    assert as_in(old, new) == old
