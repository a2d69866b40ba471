import pickle

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import compile_explorer as ce
from tests.models import CountingBackend
from tests.runtime.blocks import rows, stack


def loss(x, power=2):
    """Mean of a power."""
    return x.pow(power).mean()


@pytest.mark.parametrize(
    "function", [loss, torch.sin, functional.gelu, stack().forward], ids=lambda f: f.__name__
)
def test_a_function_runs_compiled(function):
    backend = CountingBackend()
    compiled = ce.compile_function(function, backend=backend)
    assert compiled.status().state == "pending"
    assert_close(compiled(rows()), function(rows()))
    assert (backend.calls, compiled.status().state, compiled.__name__) == (1, "compiled", function.__name__)


def test_compiling_twice_compiles_once():
    backend = CountingBackend()
    once = ce.compile_function(loss, backend=backend)
    once(rows()), ce.compile_function(once, backend=backend)(rows())
    assert (len(backend.graphs), backend.calls) == (1, 2)


def test_a_failure_falls_back_with_side_effects_once():
    calls = []
    compiled = ce.compile_function(lambda x: calls.append(1) or x.sin(), backend=lambda graph, inputs: 1 / 0)
    assert_close(compiled(rows()), rows().sin())
    assert (calls, compiled.status().state) == ([1], "fell_back")
    assert "ZeroDivisionError" in compiled.status().reason


def test_a_plan_carries_settings_for_functions():
    backend = CountingBackend()
    ce.compile_function(loss, ce.Plan().compile_functions(backend=backend))(rows(), power=3)
    left_eager = ce.compile_function(loss, ce.Plan.full(backend=backend))
    assert_close(left_eager(rows()), loss(rows()))
    assert (backend.calls, left_eager.status().ran_compiled) == (1, False)


def test_it_works_as_a_method_and_pickles_as_the_eager_function():
    class Scales:
        factor = 3
        scale = ce.compile_function(lambda self, x: x * self.factor, backend="eager")

    assert_close(Scales().scale(rows()), rows() * 3)
    restored = pickle.loads(pickle.dumps(ce.compile_function(torch.sin, backend="eager")))
    assert_close(restored(rows()), rows().sin())


@pytest.mark.parametrize(("given", "remedy"), [(stack(), "ce.apply"), ("loss", "takes a function")])
def test_what_is_no_function_is_refused(given, remedy):
    with pytest.raises(ce.ExplorerError, match=remedy):
        ce.compile_function(given)
