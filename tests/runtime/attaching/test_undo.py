"""A plan leaves nothing behind, and lives beside whatever else changes a model."""

import copy
import functools
import gc
import inspect
import io
import pickle
import threading
import weakref

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn
from torch.testing import assert_close

import compile_explorer as ce
from tests.models import CountingBackend, build, tokens
from tests.runtime.blocks import BranchesOnIndex, BreaksInChild, Stack, rows, stack, states


def saved(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    return buffer.getvalue()


def dynamo_settings():
    return repr((torch._dynamo.config.get_config_copy(), torch._functorch.config.get_config_copy()))


def test_undo_restores_the_model_its_pickle_and_dynamos_settings():
    model, backend = stack(BreaksInChild), CountingBackend()
    torch.compile(torch.sin, backend="eager")(rows())  # Dynamo's first use fills in some of its own settings.
    before = (saved(model), [list(vars(module)) for module in model.modules()], dynamo_settings())
    with ce.apply(model, ce.Plan.regional(backend=backend, nvtx=True)) as applied:
        model(rows())
        assert dynamo_settings() == before[2]
    calls = backend.calls
    model(rows())
    applied.undo()
    assert backend.calls == calls > 0
    assert (saved(model), [list(vars(module)) for module in model.modules()], dynamo_settings()) == before
    assert ce.applied_to(model) is None


def test_identity_class_signature_and_state_dict_are_kept():
    model = build("llama", num_hidden_layers=2)
    layer, state, signature = model.model.layers[0], model.state_dict(), inspect.signature(model.forward)
    ce.apply(model, ce.Plan.regional(backend="eager"))
    assert model.model.layers[0] is layer
    assert type(layer).__name__ == "LlamaDecoderLayer"
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    ce.apply(model, ce.Plan.full(backend="eager"))
    assert inspect.signature(model.forward) == signature


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("selector", ["@repeated", "@root", ":Linear"])
def test_copies_are_independent_and_eager(duplicate, selector):
    model, backend = stack(), CountingBackend()
    ce.apply(model, ce.Plan().compile(selector, backend=backend, nvtx=True))
    expected, calls = model(rows()), backend.calls
    twin = duplicate(model)
    assert_close(twin(rows()), expected)
    for parameter in twin.parameters():
        nn.init.zeros_(parameter)
    assert_close(twin(rows()), rows())
    assert backend.calls == calls
    assert_close(model(rows()), expected)
    assert b"compile_explorer" not in pickle.dumps(model)


def test_the_users_own_compiled_functions_stay_compiled():
    theirs = CountingBackend()
    function = torch.compile(lambda x: x.sin() + 1, backend=theirs)
    function(rows())
    model = stack(BranchesOnIndex, 12)
    with ce.apply(model, ce.Plan.regional(backend="eager")) as applied:
        model(rows())
        applied.status()
    function(rows())
    assert (len(theirs.graphs), theirs.calls) == (1, 2)


def test_applying_twice_compiles_once_and_one_undo_is_enough():
    model, backend = stack(), CountingBackend()
    for _ in range(2):
        applied = ce.apply(model, ce.Plan.regional(backend=backend))
        model(rows())
    assert (len(backend.graphs), backend.calls) == (1, 6)
    applied.undo()
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_new_plan_replaces_the_old_and_a_bad_one_leaves_it_in_place():
    model, old, new = stack(), CountingBackend(), CountingBackend()
    first = ce.apply(model, ce.Plan.full(backend=old))
    second = ce.apply(model, ce.Plan.regional(backend=new))
    first.undo()
    with pytest.raises(ce.ExplorerError, match=r"no backend 'inducter'.*'inductor'"):
        ce.apply(model, ce.Plan.full(backend="inducter"))
    model(rows())
    assert (old.calls, new.calls) == (0, 3)
    assert ce.applied_to(model) is second


def test_paused_runs_eager():
    model, backend = stack(), CountingBackend()
    applied = ce.apply(model, ce.Plan.regional(backend=backend, nvtx=True))
    with applied.paused():
        model(rows())
        assert "forward" not in vars(model.layers[0])
    model(rows())
    assert backend.calls == 3


def test_graphs_do_not_keep_the_model_alive():
    model = stack(BreaksInChild)
    ce.apply(model, ce.Plan.regional(backend="aot_eager"))
    model(rows())
    references = [weakref.ref(part) for part in (model, model.layers[0], model.layers[0].linear.weight)]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None, None]


def double_by_closure(module):
    forward = module.forward
    module.forward = functools.wraps(forward)(lambda x: forward(x) * 2)


def double_by_accelerate_hook(module):
    class Doubles(ModelHook):
        def post_forward(self, module, output):
            return output * 2

    add_hook_to_module(module, Doubles())


@pytest.mark.parametrize("replace", [double_by_closure, double_by_accelerate_hook])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_forward_replaced_by_others_runs_compiled_and_outlives_undo(replace, when):
    model, reference, backend = stack(), stack(), CountingBackend()
    for layer in [*reference.layers, *(model.layers if when == "before" else ())]:
        replace(layer)
    applied = ce.apply(model, ce.Plan.regional(backend=backend))
    for layer in model.layers if when == "after" else ():
        replace(layer)
    assert_close(model(rows()), reference(rows()))
    assert backend.calls >= 3
    assert all(status.ran_compiled for status in applied.status().values())
    applied.undo()
    calls = backend.calls
    assert_close(model(rows()), reference(rows()))
    assert backend.calls == calls


def test_a_forward_that_bypasses_the_plan_is_reported_and_applying_again_mends_it():
    model, backend = stack(), CountingBackend()
    plan = ce.Plan.regional(backend=backend)
    applied = ce.apply(model, plan)
    model.layers[0].forward = torch.sin
    model(rows())
    assert applied.status()["layers.0"].state == "pending"
    assert "replaced" in applied.status()["layers.0"].reason
    applied = ce.apply(model, plan)
    model(rows())
    assert backend.calls == 5
    assert all(status.ran_compiled for status in applied.status().values())


@pytest.mark.parametrize("how", ["wrapper", "in place"])
def test_a_plan_takes_over_from_the_users_compile_until_undo(how):
    torch.compiler.reset()  # Torch 2.11 skips a `forward` for good once any test has broken a graph in its loop.
    model, ours, theirs = stack(), CountingBackend(), CountingBackend()
    if how == "wrapper":
        model = torch.compile(model, backend=theirs)
    else:
        model.compile(backend=theirs)
    with pytest.warns(ce.ExplorerWarning, match="already"):
        applied = ce.apply(model, ce.Plan.regional(backend=ours))
    model(rows())
    assert (ours.calls, theirs.calls) == (3, 0)
    assert states(applied) == {"compiled": 1, "reused": 2}
    applied.undo()
    model(rows())
    assert (ours.calls, theirs.calls) == (3, 1)


def test_data_parallel_is_refused():
    with pytest.raises(ce.ExplorerError, match="DistributedDataParallel"):
        ce.apply(nn.DataParallel(stack()), ce.Plan.regional(backend="eager"))


def test_a_compiled_copy_shares_weights_and_leaves_the_original_eager():
    model, backend = build("llama", num_hidden_layers=3), CountingBackend()
    twin = ce.compiled_copy(model, ce.Plan.regional(backend=backend))
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.mul_(3)
    expected = model(tokens()).logits
    assert backend.calls == 0
    assert_close(twin(tokens()).logits, expected)
    assert (len(backend.graphs), backend.calls) == (1, 3)
    assert list(twin.state_dict()) == list(model.state_dict())
    assert all(a is b for a, b in zip(twin.parameters(), model.parameters(), strict=True))
    assert ce.applied_to(twin).original is model
    assert states(ce.applied_to(twin)) == {"compiled": 1, "reused": 2}
    assert ce.applied_to(model) is None


def test_a_compiled_copy_rebinds_methods_keeps_aliases_and_reports_to_the_same_recorder():
    class Recorder:
        def __init__(self):
            self.seen = []

        def record(self, module, inputs):
            self.seen.append(module)

    class Aliased(Stack):
        def note(self, module, inputs):
            self.noted = True

    model, recorder = Aliased(stack().layers), Recorder()
    model.first = model.layers[0]
    model.first.register_forward_pre_hook(model.note)
    model.first.register_forward_pre_hook(recorder.record)
    twin = ce.compiled_copy(model, ce.Plan.regional(backend="eager"))
    twin(rows())
    assert twin.first is twin.layers[0] is not model.first
    assert (twin.noted, hasattr(model, "noted"), recorder.seen) == (True, False, [twin.first])


def test_closures_and_weak_references_in_a_compiled_copy_lead_to_the_copy():
    model, called = stack(), []
    double_by_closure(model)
    first = model.layers[0]
    first.parent, first.outsider, model.lock = weakref.ref(model), weakref.ref(stack), threading.Lock()
    first.register_forward_pre_hook(lambda module, inputs: called.append(first))
    duplicate = ce.compiled_copy(model, ce.Plan.regional(backend="eager"))
    assert_close(duplicate(rows()), model(rows()))
    assert called == [duplicate.layers[0], model.layers[0]]
    assert states(ce.applied_to(duplicate)) == {"compiled": 1, "reused": 2}
    assert (duplicate.layers[0].parent(), duplicate.layers[0].outsider()) == (duplicate, stack)
    assert duplicate.lock is not model.lock


@pytest.mark.parametrize(
    "wrap",
    [
        torch.nn.utils.parametrizations.weight_norm,
        torch.fx.symbolic_trace,
        lambda layer: torch.export.export(layer, (torch.ones(2, 4),)).module(),
        pytest.param(
            lambda layer: torch.jit.script(layer),
            marks=pytest.mark.skipif(
                not hasattr(torch.jit, "script"), reason="This torch has no TorchScript."
            ),
        ),
        lambda layer: torch.compile(layer, backend="eager"),
    ],
    ids=["parametrized", "traced", "exported", "scripted", "compiled"],
)
def test_a_compiled_copy_follows_the_weights_of_torchs_special_modules(wrap):
    model = nn.Sequential(wrap(nn.Linear(4, 4)), nn.Linear(4, 4))
    duplicate = ce.compiled_copy(model, ce.Plan().compile("1", backend="eager"))
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(3)
    assert_close(duplicate(torch.ones(2, 4)), model(torch.ones(2, 4)))


def test_a_model_that_cannot_be_copied_is_refused():
    model = stack()
    model.batches = (batch for batch in range(3))
    with pytest.raises(ce.ExplorerError, match=r"holds a generator.*ce\.apply"):
        ce.compiled_copy(model, ce.Plan.regional(backend="eager"))
