"""What `Plan.linked` promises: eager's results, a true status, undo, and regional with a reason where it must."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import compile_explorer as ce
from compile_explorer.runtime.status import CudaGraphs
from tests.models import CountingBackend, build, tokens
from tests.runtime.blocks import Block, BreaksInChild, Gated, Stack, gradients, rows, stack, states

PLAN = ce.Plan.linked(backend="eager")


class Headed(Stack):
    def __init__(self, block=Block, depth=3):
        torch.manual_seed(0)
        super().__init__(block(index) for index in range(depth))
        self.head = nn.Linear(8, 2)

    def forward(self, x, through=None):
        x = x.cos()
        for layer in self.layers:
            x = through(layer, x) if through else layer(x)
        return self.head(x)


def notes(applied):
    return {note for status in applied.status().values() for note in status.notes}


def test_each_kind_of_piece_is_compiled_once_and_every_block_is_counted():
    model, backend = Headed(depth=6), CountingBackend()
    expected, applied = model(rows()), ce.apply(model, ce.Plan.linked(backend=backend))
    heard = []
    applied.watch(lambda status, compiling: heard.append((status.path, status.state, compiling)))
    assert_close([model(rows()), model(rows())], [expected] * 2)
    assert (len(backend.graphs), backend.calls, applied.compilations) == (3, 2 * 8, 1)
    first, *others = applied.status().values()
    assert (first.state, first.calls, first.graphs_built, first.compile_s > 0) == ("compiled", 2, 1, True)
    assert {(s.state, s.calls, s.graphs, s.notes) for s in others} == {("reused", 2, first.graphs, ())}
    assert heard == [("layers.0", "pending", True), *((s.path, s.state, False) for s in (first, *others))]
    assert {"FX graph", "Linked graph"} <= applied.artifacts("layers.5").keys()


def test_undo_leaves_nothing_and_the_next_apply_compiles_nothing():
    model, backend = Headed(), CountingBackend()
    plan, before = ce.Plan.linked(backend=backend), [set(vars(module)) for module in model.modules()]
    with ce.apply(model, plan):
        expected = model(rows())
        assert_close(copy.deepcopy(model)(rows()), expected)
    assert_close(model(rows()), expected)
    assert (backend.calls, [set(vars(module)) for module in model.modules()]) == (5, before)
    with ce.apply(model, plan) as again:
        model(rows())
    assert (backend.calls, again.compilations, notes(again)) == (10, 0, set())
    assert ce.apply(model, plan) is not ce.apply(model, ce.Plan.regional(backend=backend))


def test_its_graphs_keep_no_model_alive():
    model = Headed()
    with ce.apply(model, ce.Plan.linked(backend="aot_eager")):
        model(rows())
    alive = [weakref.ref(each) for each in (model, model.layers[0].linear.weight, model.layers[2])]
    del model
    for _ in range(2):
        gc.collect()
    assert [each() for each in alive] == [None] * 3


def under_autocast(layer, x):
    with torch.autocast("cpu"):
        return layer(x).float()


def reshaping_in_place(layer, x):
    return layer(x).unsqueeze_(0)[0]


@pytest.mark.parametrize(
    ("through", "why"),
    [
        (lambda layer, x: torch._dynamo.graph_break() or layer(x), "a graph break at"),
        (lambda layer, x: layer.forward(x), "calls a block's forward directly"),
        (lambda layer, x: checkpoint(layer, x, use_reentrant=False), "inside a checkpoint"),
        (lambda layer, x: layer(x) * x.sum().item(), "depends on a tensor's values"),
        (under_autocast, "enters a mode"),
        (reshaping_in_place, "it calls unsqueeze_"),
    ],
)
def test_a_call_that_cannot_be_linked_runs_as_regional_and_others_stay_linked(through, why, caplog):
    model, twin, backend = Headed(), Headed(), CountingBackend()
    applied = ce.apply(model, ce.Plan.linked(backend=backend))
    for _ in range(2):
        assert_close(model(rows(), through), twin(rows(), through))
    assert (backend.calls, applied.compilations, states(applied)) == (6, 2, {"compiled": 1, "reused": 2})
    model(rows())
    assert backend.calls == 6 + 5
    (note,) = notes(applied)
    assert note.startswith("Not linked in 2 of its 3 calls")
    assert why in note
    assert caplog.text.count(why) == 1


@pytest.mark.parametrize(
    ("plan", "why"),
    [
        (PLAN.eager("head"), "further rules"),
        (ce.Plan.linked(backend="eager", nvtx=True), "nvtx=True"),
        (ce.Plan.linked(backend="eager", dynamic={"x": [0]}), "dynamic= names"),
    ],
)
def test_a_plan_that_cannot_be_linked_says_so_at_once(plan, why):
    model = Headed()
    applied = ce.apply(model, plan)
    assert [why in note for note in notes(applied)] == [True]
    assert_close(model(rows()), Headed()(rows()))
    assert states(applied) == {"compiled": 1, "reused": 2}


def test_a_block_with_a_break_is_partial_as_under_regional():
    model = Headed(BreaksInChild)
    applied = ce.apply(model, PLAN)
    assert_close(model(rows()), Headed(BreaksInChild)(rows()))
    assert states(applied) == {"partial": 3}


def test_a_bad_input_raises_eagers_error_and_the_next_call_is_linked():
    model = Headed()
    applied = ce.apply(model, PLAN)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(rows(width=7))
    model(rows())
    model.layers[1](rows())
    assert notes(applied) == {
        "Not linked in 1 of its 2 calls, which ran block by block. It was called past the model's forward."
    }


@pytest.mark.parametrize("fails_when", ["compiling", "running"])
def test_a_backend_that_fails_outside_the_blocks_leaves_them_compiled(fails_when):
    def fail(*args):
        raise ValueError("no cosines")

    def backend(graph, inputs):
        if "cos" not in graph.code:
            return graph.forward
        return fail if fails_when == "running" else fail()

    model = Headed()
    applied = ce.apply(model, ce.Plan.linked(backend=backend))
    assert_close([model(rows()), model(rows())], [Headed()(rows())] * 2)
    assert states(applied) == {"compiled": 1, "reused": 2}
    assert ["no cosines" in note for note in notes(applied)] == [True]


def test_at_the_recompile_limit_its_graphs_go_on_serving():
    model = Headed()
    applied = ce.apply(model, ce.Plan.linked(backend="eager", dynamic=False, recompile_limit=1))
    for count in (2, 3, 2):
        assert_close(model(rows(count)), Headed()(rows(count)))
    (note,) = notes(applied)
    assert note.startswith("Not linked in 1 of its 3 calls")
    assert "recompile_limit of 1" in note


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_its_graph_serves_again_under_a_mode(mode):
    model, twin = Headed(), Headed()
    applied = ce.apply(model, ce.Plan.linked(backend="aot_eager"))
    with mode():
        for _ in range(2):
            assert_close(model(rows().detach()), twin(rows().detach()))
    assert (applied.compilations, notes(applied)) == (1, set())


def test_one_dynamic_graph_serves_every_size():
    model = Headed()
    applied = ce.apply(model, ce.Plan.linked(backend="aot_eager", dynamic=True))
    for count in (3, 5, 6):
        assert_close(model(rows(count)), Headed()(rows(count)))
    assert (applied.compilations, notes(applied)) == (1, set())


class Counts(Block):
    def __init__(self, index):
        super().__init__(index)
        self.register_buffer("seen", torch.zeros(8))

    def forward(self, x):
        self.seen += x.sum(0)
        return self.linear(x) + self.seen


@torch.no_grad()
def test_writes_to_buffers_are_made_and_counted_for_autograd():
    model, twin = Headed(Counts), Headed(Counts)
    applied = ce.apply(model, ce.Plan.linked(backend="aot_eager"))
    for _ in range(2):
        assert_close((model(rows()), list(model.buffers())), (twin(rows()), list(twin.buffers())))
    assert [buffer._version > 0 for buffer in model.buffers()] == [True] * 3
    assert not any("Not linked" in note for note in notes(applied))


class BindsItsSymbols(CountingBackend):
    """Inductor's code finds a symbolic size only under the name that an input was made with."""

    def __call__(self, graph, inputs):
        bound = {value.node._expr for value in inputs if isinstance(value, torch.SymInt)}
        assert bound >= set(free_symbols(inputs))
        return super().__call__(graph, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_is_linked_in_every_call(cache):
    model = build("llama", num_hidden_layers=4)
    keywords = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "disable_compile": True}
    keywords |= {"cache_implementation": cache, "output_logits": True, "return_dict_in_generate": True}
    keywords |= {"input_ids": tokens(5, 2), "attention_mask": torch.tensor([[0, 1, 1, 1, 1], [1] * 5])}
    expected, backend = copy.deepcopy(model).generate(**keywords), BindsItsSymbols()
    applied = ce.apply(model, ce.Plan.linked(backend=backend))
    assert_close(model.generate(**keywords).logits, expected.logits)
    assert (backend.calls, notes(applied)) == (6 * (4 + 2), set())


@pytest.mark.slow
def test_inductor_gives_eagers_gradients_where_nested_regions_do_not():
    model = build("llama", num_hidden_layers=2).train()
    twin, applied = copy.deepcopy(model), ce.apply(model, ce.Plan.linked(backend="inductor"))
    for each in (model, twin):
        each(tokens(batch=2), labels=tokens(batch=2), use_cache=False).loss.backward()
    assert_close(gradients(model), gradients(twin), rtol=1e-4, atol=1e-6)
    assert notes(applied) == set()


@torch.no_grad()
def test_cuda_graphs_record_the_step_as_one(recorder):
    model, batches = Headed(), [rows().detach() * step for step in range(4)]
    expected = list(map(model, batches))
    applied = ce.apply(model, ce.Plan.linked(backend="cudagraphs"))
    assert_close(list(map(model, batches)), expected)
    assert recorder.steps == 4
    found = [status.cuda_graphs for status in applied.status().values()]
    assert found == [CudaGraphs(recorded, 2, 0, "") for recorded in (1, 0, 0)]


def test_with_gradients_cuda_graphs_are_recorded_for_each_block(recorder):
    model, twin = stack(Gated), stack(Gated)
    applied = ce.apply(model, ce.Plan.linked(backend="cudagraphs"))
    for each in (model, twin):
        each(rows()).sum().backward()
    assert_close(gradients(model), gradients(twin))
    assert any("CUDA graphs with gradients" in note for note in notes(applied))


def test_each_model_of_a_pipeline_is_linked_by_itself():
    class Pipeline:
        def __init__(self):
            self.first, self.second = stack(), Headed(Gated)

    pipeline, backend = Pipeline(), CountingBackend()
    expected = pipeline.second(pipeline.first(rows()))
    applied = ce.apply(pipeline, ce.Plan.linked(backend=backend))
    assert_close(pipeline.second(pipeline.first(rows())), expected)
    assert (backend.calls, applied.compilations, notes(applied)) == (3 + 5, 2, set())
    assert ce.Plan.from_model(pipeline) == applied.plan


def test_it_is_written_as_code_and_as_a_file(tmp_path):
    plan, path = PLAN.compile_functions(), tmp_path / "plan.json"
    assert repr(PLAN) == 'ce.Plan.linked(backend="eager")'
    plan.save(path)
    assert (ce.Plan.load(path), eval(repr(plan))) == (plan, plan)
    assert "cannot link" in plan.to_code(Headed())
    for old, new, problem in [
        ("true", "3", "linked=3: Input should be a valid boolean"),
        ("@repeated", "head", "first rule"),
    ]:
        plan.save(path)
        path.write_text(path.read_text().replace(old, new))
        with pytest.raises(ce.ExplorerError, match=problem):
            ce.Plan.load(path)
