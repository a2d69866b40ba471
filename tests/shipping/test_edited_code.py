"""After an edit that Dynamo's graph does not show, neither a file nor torch's caches run the old code."""

from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch._inductor import decomposition, lowering, virtualized

import compile_explorer as ce
from compile_explorer.runtime.shipping import opening_files
from compile_explorer.torch_private import cache_keys
from compile_explorer.torch_private.measuring.trials import empty_compile_caches
from tests.release import programs

pytestmark = pytest.mark.slow
PLAN = ce.Plan.full(backend="inductor", on_error="raise")
# Products need no C++ kernel, which keeps these tests quick.
OLD, NEW = (lambda x: x @ x), (lambda x: x @ x @ x)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@contextmanager
def operator(function, key="CPU", fake=torch.empty_like, backward=lambda gradient: gradient):
    with torch.library._scoped_library("edited", "FRAGMENT") as library:
        library.define("act(Tensor x) -> Tensor")
        library.impl("act", function, key)
        if key == "CPU":
            torch.library.register_fake("edited::act", fake, lib=library)
            torch.library.register_autograd("edited::act", lambda _, given: backward(given), lib=library)
        yield torch.ops.edited.act


def composite(code):
    return operator(code, "CompositeImplicitAutograd")


def backward(code):
    return operator(torch.clone, backward=code)


@contextmanager
def fake(code):
    """The traced graph stays the same: only the layout of the operator's result changes."""
    result = torch.clone if code is OLD else lambda x: x.T.contiguous().T
    with operator(result, fake=result) as act:
        yield lambda x: act(x).detach() @ x.detach() @ x


@contextmanager
def function_class(code):
    class Function(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x @ x)
        backward = staticmethod(lambda ctx, gradient: code(gradient))

    yield lambda x: Function.apply(x)


def in_graph(x):
    return in_graph.helper(x)


@contextmanager
def allowed_in_graph(code):
    in_graph.helper = code
    yield torch.compiler.allow_in_graph(in_graph)


@contextmanager
def decomposed(code):
    with operator(code) as act, patch.dict(decomposition.decompositions, {act.default: code}):
        decomposition.fast_random_decomps.cache_clear()
        yield act
    decomposition.fast_random_decomps.cache_clear()


@contextmanager
def overridden(code):
    """Dynamo's graph names only an operator of torch's own."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("matrix_exp", code, "AutogradCPU")
        yield torch.matrix_exp


def step(model):
    x = torch.arange(9.0).view(3, 3).requires_grad_()
    output = model(x)
    return output, torch.autograd.grad(output, x, x.detach())


@contextmanager
def agreeing_with_eager(kind, code, file=None):
    with kind(code) as function:
        model = Calling(function)
        expected = step(model)
        with ce.apply(model, PLAN, compiled=file) as applied:
            torch.testing.assert_close(step(model), expected)
            yield applied


@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
@pytest.mark.parametrize(
    "kind", [composite, backward, fake, function_class, allowed_in_graph, decomposed, overridden]
)
def test_a_file_serves_the_code_that_it_was_traced_from_and_no_other(kind, tmp_path):
    with empty_compile_caches(), agreeing_with_eager(kind, OLD) as applied:
        applied.save_compiled(file := tmp_path / "file")
    with empty_compile_caches():
        with agreeing_with_eager(kind, OLD, file) as applied:
            assert applied.status()[""].graphs_from_file
        with agreeing_with_eager(kind, NEW, file) as applied:
            assert not applied.status()[""].graphs_from_file
            assert "was not in" in applied.status()[""].notes[0]


@pytest.mark.parametrize("kind", [composite, backward, fake])
def test_without_a_file_torchs_disk_cache_runs_no_old_operator_either(kind):
    with empty_compile_caches():
        for code in (OLD, NEW):
            with agreeing_with_eager(kind, code):
                pass


def test_an_earlier_releases_file_runs_no_old_code_and_leaves_none_in_the_cache(monkeypatch):
    if not torch.__version__.startswith("2.13.0"):
        pytest.skip("only the torch that saved it reads it")
    monkeypatch.setattr(opening_files, "difference", lambda *_: None)  # It holds no machine code.
    file, x = Path(programs.__file__).parent / "e963c1d" / "model.compiled", torch.rand(4, 4)
    with empty_compile_caches(), programs.defining_product(lambda x: x.T @ x):
        with ce.apply(model := programs.Product(), programs.COMPILED, compiled=file) as applied:
            assert not list(Path(torch._inductor.runtime.runtime_utils.cache_dir()).iterdir())
            torch.testing.assert_close(model(x), x.T @ x)
        assert "was not in" in applied.status()[""].notes[0]


@torch.no_grad()
def test_a_graph_with_a_custom_lowering_is_never_cached(tmp_path):
    with empty_compile_caches(), patch.dict(lowering.lowerings):
        for name, file in (("sin", None), ("cos", tmp_path / "file")):
            with operator(getattr(torch, name)) as act:
                pointwise = lowering.make_pointwise(lambda x, name=name: getattr(virtualized.ops, name)(x))
                lowering.register_lowering(act.default)(pointwise)
                model, x = Calling(act), torch.rand(4)
                with pytest.warns(ce.ExplorerWarning, match="no graph") if file else nullcontext():
                    applied = ce.apply(model, PLAN, compiled=file)
                with applied:
                    torch.testing.assert_close(model(x), getattr(torch, name)(x))
                    with pytest.warns(ce.ExplorerWarning, match="custom lowering of edited.act"):
                        applied.save_compiled(tmp_path / "file")


def test_none_of_inductors_own_lowerings_is_taken_for_a_custom_one():
    others = [op for op, function in lowering.lowerings.items() if not cache_keys.is_torchs_own(function)]
    assert [op for op in others if op.namespace != "compile_explorer"] == []
