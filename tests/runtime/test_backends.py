import importlib.util

import pytest
import torch
from torch.testing import assert_close

import compile_explorer as ce
from compile_explorer.cli import doctor
from compile_explorer.runtime import thunder
from tests.runtime.blocks import rows, stack, states


def test_auto_is_inductor_and_shows_its_code():
    model, x = stack(), rows().detach()
    with torch.no_grad():
        expected = model(x)
        applied = ce.apply(model, ce.Plan.regional())
        assert_close(model(x), expected)
    assert states(applied) == {"compiled": 1, "reused": 2}
    assert {status.backend for status in applied.status().values()} == {"inductor"}
    artifacts = applied.artifacts("layers.2")
    assert "tanh" in artifacts["FX graph"]
    assert "def call(" in artifacts["Inductor code"]


def test_without_a_cpp_compiler_auto_is_aot_eager_and_says_why():
    model = stack()
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        inductor = ce.backends("cpu")["inductor"]
        applied = ce.apply(model, ce.Plan.regional(mode="max-autotune"))
        with pytest.raises(ce.ExplorerError, match=r"C\+\+ compiler"):
            ce.apply(model, ce.Plan.regional(backend="inductor"))
    model(rows())
    status = applied.status()["layers.0"]
    assert (status.state, status.backend, inductor.available) == ("compiled", "aot_eager", False)
    assert "C++ compiler" in status.notes[0]
    assert "takes no mode" in status.notes[1]


def test_a_backend_registered_by_name_gets_its_mode_and_options():
    received = []

    @torch._dynamo.register_backend(name="receives_keywords")
    def backend(graph, inputs, **keywords):
        received.append(keywords)
        return graph.forward

    model = stack()
    plan = ce.Plan.regional(backend="receives_keywords", mode="fast")
    ce.apply(model, plan.compile("layers.2", backend="receives_keywords", options={"level": 3}))
    model(rows())
    assert received == [{"mode": "fast"}, {"options": {"level": 3}}]
    assert ce.backends()["receives_keywords"].available


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "inductr"}, "Nearest: 'inductor'"),
        ({"mode": "max_autotune"}, "modes are .*max-autotune"),
        ({"options": {"max_autotun": True}}, "Nearest: 'max_autotune'"),
        ({"options": {"max_autotune": "yes"}}, "max_autotune.*bool"),
    ],
)
def test_bad_settings_are_refused_before_anything_changes(settings, message):
    model = stack()
    with pytest.raises(ce.ExplorerError, match=message):
        ce.apply(model, ce.Plan.regional(**settings))
    assert "forward" not in vars(model.layers[0])


def test_without_a_c_compiler_for_triton_auto_is_aot_eager_on_a_card_and_doctor_has_the_remedy(monkeypatch):
    thunder.load()  # Or its first import would take the planted Triton for real, and fail for good.
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: find_spec("torch" if name == "triton" else name, *rest),
    )
    monkeypatch.setattr(doctor, "find_spec", importlib.util.find_spec)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setenv("CC", "no-such-cc")
    assert "aot_eager here" in ce.backends("cuda")["auto"].reason
    [triton] = [check for check in doctor.run_checks("debian") if check.name == "Triton"]
    assert "Triton needs a C compiler, and no-such-cc is not on PATH" in triton.detail
    assert (triton.state, triton.remedy) == ("problem", "sudo apt install g++ python3-dev")


def test_the_backends_of_torchs_own_tests_are_not_listed_but_work_by_name():
    hidden = [name for name in torch.compiler.list_backends(()) if name.endswith("_TESTING_ONLY")]
    assert hidden
    assert set(hidden).isdisjoint(ce.backends())
    assert len(ce.apply(stack(), ce.Plan.regional(backend=hidden[0])).status()) == 3
