"""What the explorer shows of a card and of CUDA graphs."""

import compile_explorer as ce
from compile_explorer.results.events import CardMemory
from compile_explorer.ui.model.activity import Activity
from compile_explorer.ui.plots import summary
from tests.toys import rows, stack
from tests.ui.widgets import text


def test_the_card_is_named_and_its_memory_shown_while_a_job_runs():
    activity = Activity("trial", ce.Plan(), {}).after(CardMemory("Card", 3 * 2**30, 80 * 2**30), None)
    assert summary.facts(activity) == ["Card: 3.0 of 80.0 GiB in use"]
    assert summary.facts(activity.ended("")) == ["Card"]


def test_cuda_graphs_are_in_the_results_the_module_tab_and_the_saved_file(explore, recorder, tmp_path):
    ex = explore(stack(), rows())
    ex.plan = ce.Plan.regional(backend="cudagraphs")
    ex.run(sampling_s=0, warm_compile=False)
    result = ex.wait()
    assert "CUDA graphs: 1 recorded, 3 of 3 regions replay whole" in text(ex)
    assert "1 recorded, 3 of 3 regions replay whole" in repr(result)
    ex.inspect("1")
    assert str(result.regions["1"].cuda_graphs) in text(ex)
    result.save(tmp_path / "result.json")
    assert ce.Result.load(tmp_path / "result.json") == result
