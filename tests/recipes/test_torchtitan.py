from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

import compile_explorer as ce
from compile_explorer.errors import FileError, RecipeError
from compile_explorer.plans.regions import resolve
from tests.models import tokens

JOB = """\
# Größe: small
[job]
dump_folder = "./out"

[training]
steps = 10

[checkpoint]
enable = false

[compile]
enable = true
components = ["model", "loss"]  # both
"""
SCALARS = {"capture_scalar_outputs": True}
LAYERS = ce.Plan().compile("@layers", backend="inductor", fullgraph=True, dynamo=SCALARS)
BOTH = LAYERS.compile_functions(backend="inductor")


def loads(text, model=None):
    return ce.recipes.loads(text, "torchtitan", model)


def test_each_layer_is_one_graph_and_the_loss_compiles_too(llama, recorder):
    expected = llama(tokens()).logits
    plan = loads(JOB + 'backend = "recorder"', llama)
    with ce.apply(llama, plan) as applied:
        torch.testing.assert_close(llama(tokens()).logits, expected)
    assert [status.state for status in applied.status().values()] == ["compiled", "reused", "reused"]
    assert list(applied.status()) == [f"model.layers.{index}" for index in range(3)]
    assert ce.compile_function(lambda x: x * 2, plan)(torch.ones(1)) == 2
    assert len(recorder.graphs) == 2


def test_keys_and_defaults():
    assert loads(JOB) == loads("[compile]\nenable = true") == loads("compile.enable = true") == BOTH
    assert loads(JOB.replace(', "loss"', "")) == LAYERS
    assert loads(JOB.replace('["model", "loss"]', '"model,loss"')) == BOTH
    assert loads(JOB.replace('"model", ', "")) == ce.Plan().compile_functions(backend="inductor")
    assert loads(JOB.replace("true", "false")) == loads(JOB.replace('"model", "loss"', "")) == ce.Plan()


def test_the_older_switch():
    older = ce.Plan().compile("@layers", backend="inductor", fullgraph=True)
    assert loads("[training]\ncompile = true") == older.compile_functions(backend="inductor")
    assert loads("[training]\ncompile = false") == ce.Plan()
    with pytest.warns(ce.ExplorerWarning, match="training.compile is not used"):
        assert loads("[training]\ncompile = true\n[compile]\nenable = false") == ce.Plan()


def test_slips_are_named():
    with pytest.warns(ce.ExplorerWarning, match=r"'modle' is not used. Nearest: 'model'"):
        assert not loads(JOB.replace('"model"', '"modle"')).rules
    with pytest.warns(ce.ExplorerWarning, match="no 'enable = true'"):
        assert loads(JOB.replace("enable = true", "")) == ce.Plan()
    with pytest.raises(RecipeError, match=r"no key 'enabled'. Nearest: 'enable'"):
        loads(JOB.replace("enable = true", "enabled = true"))


@dataclass(slots=True)
class NewerCompile:
    enable: bool = True
    enable_async_tensor_parallel: bool = False
    components: list = field(default_factory=lambda: ["model"])
    backend: str = "inductor"


def holding(**children):
    module = nn.Identity()
    for name, child in children.items():
        setattr(module, name, child)
    return module


def test_a_block_of_experts_compiles_around_them_until_0_3():
    experts = holding(router=nn.Linear(2, 2), experts=nn.Linear(2, 2))
    blocks = {"0": holding(attention=nn.Linear(2, 2)), "1": holding(attention=nn.Linear(2, 2), moe=experts)}
    blocks["1"].moe_enabled = True
    model = holding(layers=nn.ModuleDict(blocks))
    assert list(resolve(model, loads(JOB, model))) == [
        "layers.0",
        "layers.1.attention",
        "layers.1.moe.router",
    ]
    newer = ce.recipes.load(NewerCompile(), "torchtitan", model)
    assert list(resolve(model, newer)) == ["layers.0", "layers.1"]


def test_flux_has_two_lists_of_blocks():
    model = holding(**{name: nn.ModuleList([nn.Linear(2, 2)]) for name in ("double_blocks", "single_blocks")})
    assert list(resolve(model, loads(JOB, model))) == ["double_blocks.0", "single_blocks.0"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_toml_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "job.TOML").write_bytes(JOB.replace("\n", "\r\n").replace("true", '"True"').encode(encoding))
    assert ce.recipes.load(tmp_path / "job.TOML", "torchtitan") == BOTH


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (JOB.replace("true", "True").encode(), "line 12.*lower case"),
        ((JOB + "enable = false").encode(), "not valid TOML: Cannot overwrite"),
        (JOB.replace("= true", "=\xa0true").encode(), r"in 'enable =\\xa0true'"),
        (JOB.encode("cp1252"), "not UTF-8"),
        (b"a = " + b"[" * 100_000, "limit of 64 levels"),
        (b"a = " + b"[" * 65 + b"]" * 65, "limit of 64 levels"),
        (b"a" + b'.a . "b"' * 100_000 + b" = 1", "limit of 64 levels"),
        (b"a = " + b"1" * 10_000, "not valid TOML"),
        (b"#" * 2**20 + b"\na = 1", "limit of 1,048,576 bytes"),
    ],
    ids=lambda value: repr(value)[-24:],
)
def test_damaged_or_outsize_toml_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "job.toml").write_bytes(content)
    with pytest.raises(FileError, match=message):
        ce.recipes.load(tmp_path / "job.toml", "torchtitan")
