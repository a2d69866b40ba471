import pytest
import torch
import transformers
from accelerate.state import AcceleratorState

import compile_explorer as ce
from compile_explorer.errors import RecipeError


def load(config, model=None):
    return ce.recipes.load(config, "trainer", model)


@pytest.fixture
def compiled_by_trainer(llama, monkeypatch):
    """The keywords with which the real Trainer calls torch.compile on the model; None if it does not."""

    def prepare(arguments):
        calls = []
        monkeypatch.setattr(torch, "compile", lambda module, **keys: calls.append((module, keys)) or module)
        transformers.Trainer(llama, arguments).accelerator.prepare_model(llama)
        assert [module for module, _ in calls] in ([], [llama])
        return calls[0][1] if calls else None

    yield prepare
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    ("given", "environment"),
    [
        ({"torch_compile": False}, {}),
        ({"torch_compile": True}, {}),
        ({"torch_compile_backend": "aot_eager"}, {}),
        ({"torch_compile": False, "torch_compile_mode": "reduce-overhead"}, {}),
        ({"torch_compile": True, "torch_compile_backend": "no"}, {}),
        ({"torch_compile": True}, {"BACKEND": "eager", "MODE": "max-autotune", "USE_DYNAMIC": "1"}),
        ({"torch_compile": False}, {"BACKEND": "eager", "USE_FULLGRAPH": "true"}),
    ],
    ids=str,
)
def test_the_plan_is_what_the_real_trainer_compiles(
    compiled_by_trainer, monkeypatch, tmp_path, given, environment
):
    for name, value in environment.items():
        monkeypatch.setenv(f"ACCELERATE_DYNAMO_{name}", value)
    arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[], **given)
    (tmp_path / "arguments.json").write_text(arguments.to_json_string())
    plans = [load(form) for form in (given, arguments, arguments.to_dict(), tmp_path / "arguments.json")]
    keywords = compiled_by_trainer(arguments)
    if keywords is None:
        expected = ce.Plan()
    else:
        mode = keywords.pop("mode", "default")
        backend = keywords.pop("backend").lower()
        expected = ce.Plan.full(backend=backend, mode=None if mode == "default" else mode, **keywords)
    assert plans == [expected] * 4


def test_the_whole_model_is_one_region_whose_sizes_may_turn_dynamic(recorder):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    with ce.apply(model, load({"training": {"torch_compile_backend": "recorder"}}, model)) as applied:
        for length in (4, 5, 6):
            model(torch.ones(length, 2))
    assert [(path, status.graphs_built) for path, status in applied.status().items()] == [("", 2)]


def test_the_older_key_and_the_launchers_regional_compilation(monkeypatch):
    assert load({"torchdynamo": "eager", "torch_compile": False}) == ce.Plan.full(backend="eager")
    monkeypatch.setenv("ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION", "true")
    assert load({"torch_compile": True}) == ce.Plan().compile("@repeated, @rest", backend="inductor")


def test_keys_that_trainer_does_not_have_are_named():
    with pytest.raises(RecipeError, match="no key 'torch_compile_dynamic'"):
        load({"torch_compile": True, "torch_compile_dynamic": True})
    with pytest.warns(ce.ExplorerWarning, match="It has 'torch_complie_mode'.*'torch_compile_mode'"):
        assert load({"torch_compile": True, "torch_complie_mode": "x"}) == ce.Plan.full(backend="inductor")


def test_tf32_is_mentioned_where_trainer_turns_it_on(monkeypatch):
    monkeypatch.setattr("compile_explorer.recipes.loading._check_backends", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.warns(ce.ExplorerWarning, match="Trainer turns TF32 on"):
        load({"torch_compile": True, "bf16": True})
    for keys in ({"fp16": True}, {"tf32": False}, {"use_cpu": True}):
        assert load({"torch_compile": True, **keys}).rules
