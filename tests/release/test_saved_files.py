"""The files in each folder were written by the release that it is named after. Never write them again."""

import csv
import json
import warnings
from pathlib import Path

import pytest
import torch

import compile_explorer as ce
from tests.models import build
from tests.release import programs

FIRST, SECOND = (Path(__file__).parent / release for release in ("de117fd", "e963c1d"))
PLAN = (
    ce.Plan.regional(backend="inductor", mode="max-autotune", dynamic=True, recompile_limit=4)
    .compile("model.layers[:2].mlp", backend="thunder", fullgraph=True, nvtx=True, on_error="raise")
    .compile(["lm_head"], options={"cpp_wrapper": True, "pair": (1, 2)})
    .eager("model.layers.1")
    .compile_functions(backend="aot_eager")
)


def as_in(old, new):
    """`new` without the fields that it has gained, and in the old version."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: old[key] if key == "version" else as_in(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(as_in, old, new))
    return new


def rows(file):
    return list(csv.DictReader(file.read_text(encoding="utf-8-sig").splitlines()))


@pytest.mark.parametrize(("folder", "plan"), [(FIRST, PLAN), (SECOND, programs.LINKED)])
def test_a_plan_opens_fits_and_saves_as_it_was(folder, plan, tmp_path):
    assert ce.Plan.load(folder / "plan.json", build("llama", num_hidden_layers=3)) == plan
    plan.save(tmp_path / "plan.json")
    old, new = (json.loads((place / "plan.json").read_bytes()) for place in (folder, tmp_path))
    assert new | {"version": old["version"]} == old


def test_a_result_opens():
    result = ce.Result.load(FIRST / "result.json")
    assert (result.plan, result.verdict) == (ce.Plan.regional(backend="eager"), "no clear difference")
    assert (round(result.speedup, 2), len(result.samples), result.matches_eager) == (1.03, 10, True)
    assert [status.state for status in result.regions.values()] == ["compiled", "reused"]
    assert result.generation.tokens_per_s > 0
    assert result.workload in repr(result)


def test_a_comparison_opens():
    found = ce.Comparison.load(FIRST / "comparison.json")
    assert (list(found), list(found.failures)) == (["regional", "fell back"], ["failed"])
    assert (found["fell back"].regions[""].state, found.best(10**9)) == ("fell_back", None)


def test_results_with_batches_and_a_linked_plan_open():
    found = ce.Comparison.load(SECOND / "comparison.json")
    assert found["regional"] == ce.Result.load(SECOND / "result.json")
    assert found["linked"].plan == ce.Plan.linked(backend="aot_eager")
    assert [len(result.batches) for result in found.values()] == [2, 2]


@pytest.mark.parametrize("folder", [FIRST, SECOND])
def test_a_comparison_gives_the_same_table(folder, tmp_path):
    ce.Comparison.load(folder / "comparison.json").save_csv(tmp_path / "table.csv")
    old = rows(folder / "comparison.csv")
    assert as_in(old, rows(tmp_path / "table.csv")) == old


@pytest.mark.parametrize("folder", [FIRST, SECOND])
@pytest.mark.parametrize(("kind", "name"), [(ce.Result, "result.json"), (ce.Comparison, "comparison.json")])
def test_saving_again_keeps_every_field(folder, kind, name, tmp_path):
    kind.load(folder / name).save(tmp_path / name)
    old, new = (json.loads((place / name).read_bytes()) for place in (folder, tmp_path))
    assert as_in(old, new) == old


def test_a_baseline_still_excuses_what_it_recorded():
    workload, quietly = programs.checked_workload(), {"in_process": True, "progress": False}
    assert not ce.check(workload, programs.CHECKED, **quietly).ok
    assert ce.check(workload, programs.CHECKED, baseline=SECOND / "check.json", **quietly).ok


def test_a_compiled_file_serves_or_says_that_it_is_from_another_machine():
    model, x = programs.Product(), torch.rand(4, 4)
    with programs.defining_product(lambda x: x @ x.T), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ce.ExplorerWarning)
        with ce.apply(model, programs.COMPILED, compiled=SECOND / "model.compiled") as applied:
            torch.testing.assert_close(model(x), x @ x.T)
    status = applied.status()[""]
    assert status.state == "compiled"
    assert bool(status.graphs_from_file) != bool(status.notes)
    assert all("saved for another" in str(w.message) for w in caught if w.category is ce.ExplorerWarning)
