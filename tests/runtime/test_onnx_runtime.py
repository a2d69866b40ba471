"""Real ONNX Runtime. What it shares with `freeze_weights` is in test_weight_copies.py."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import compile_explorer as ce
from compile_explorer.errors import FileError
from compile_explorer.torch_private.weights import onnx_export, onnx_operators
from tests.models import build, tokens
from tests.runtime.blocks import rows, stack, states

pytestmark = pytest.mark.slow

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
ORT = {"backend": "onnxruntime"}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.mark.parametrize(("scope", "cache"), [(ce.Plan.regional, "static"), (ce.Plan.linked, None)])
def test_generate_gives_eagers_scores_and_alike_blocks_are_exported_once(scope, cache, monkeypatch):
    exported, export = [], onnx_export.to_onnx
    monkeypatch.setattr(onnx_export, "to_onnx", lambda lowered: exported.append(1) or export(lowered))
    model, prompt = build("llama", num_hidden_layers=4), tokens(6, batch=2)
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])

    def scores():
        given = {
            "attention_mask": mask,
            "cache_implementation": cache,
            "pad_token_id": 0,
            "min_new_tokens": 5,
        }
        return model.generate(
            prompt, max_new_tokens=5, output_logits=True, return_dict_in_generate=True, **given
        ).logits

    expected = scores()
    applied = ce.apply(model, scope(**ORT))
    assert_close(scores(), expected, **CLOSE)
    assert states(applied) == {"compiled": 1, "reused": 3}
    status = applied.status()["model.layers.2"]
    assert (status.backend, status.eager_calls, status.notes) == ("onnxruntime", 0, ())
    pieces = 3 if scope(**ORT).is_linked else 1
    assert len(status.graphs) <= len(exported) <= pieces * len(status.graphs)


def test_one_graph_serves_changing_batches_and_lengths_and_tells_its_operators():
    model = build("bert", num_hidden_layers=2)
    batches = [tokens(length, batch) for length, batch in ((5, 2), (9, 3), (12, 7))]
    expected = [model(batch).logits for batch in batches]
    applied = ce.apply(model, ce.Plan.regional(**ORT, dynamic=True))
    assert_close([model(batch).logits for batch in batches], expected, **CLOSE)
    path, status = applied.status().popitem()
    assert len(status.graphs) == 1
    assert "LayerNormalization" in applied.artifacts(path)["ONNX graph"]
    [gelu] = [kernel for kernel in applied.kernels(path) if kernel.name == "onnx.Gelu"]
    assert gelu.lines[0].file.endswith("activations.py")


def test_it_runs_beside_other_backends_in_one_plan():
    model = stack()
    expected = model(rows())
    applied = ce.apply(model, ce.Plan.regional(backend="aot_eager").compile("layers.1", **ORT))
    assert_close(model(rows()), expected, **CLOSE)
    assert [status.backend for status in applied.status().values()] == [
        "aot_eager",
        "onnxruntime",
        "aot_eager",
    ]


def attention(query, mask):
    causal = functional.scaled_dot_product_attention(
        query, query[:, :2], query[:, 2:], is_causal=True, enable_gqa=True
    )
    return functional.scaled_dot_product_attention(query, query, query, mask, scale=0.3), causal


def test_attention_gives_zeros_for_a_row_that_is_all_masked_as_eager_does():
    query, mask = torch.randn(2, 5, 4, 8).transpose(1, 2), torch.ones(5, 5, dtype=torch.bool).tril(-1)
    applied = ce.apply(model := Calls(attention), ce.Plan.full(**ORT))
    assert_close(model(query, mask), attention(query, mask), **CLOSE)
    assert states(applied) == {"compiled": 1}


def odd_outputs(x, counter):
    counter += 1
    doubled = x * 2
    doubled = doubled[None, :, None].squeeze(0).squeeze((1, 2))
    return x, x[1:], doubled, doubled, (x + torch.tensor([1.0, 2.0, 3.0])).t(), x.size(0) + 1, x > 0, None


def test_views_writes_constants_and_sizes_come_back_as_in_eager():
    x, counter = torch.randn(4, 3), torch.zeros(())
    applied = ce.apply(model := Calls(odd_outputs), ce.Plan.full(**ORT, dynamic=True))
    outputs = model(x, counter)
    assert_close(outputs, odd_outputs(x, torch.zeros(())), check_stride=True)
    assert (outputs[1].data_ptr(), counter.item()) == (x[1:].data_ptr(), 1)
    assert states(applied) == {"compiled": 1}
    x.resize_(40)


@pytest.mark.parametrize(
    ("function", "dtype", "cause"),
    [
        (lambda x: functional.dropout(x, 0.5), torch.float32, "random numbers"),
        (lambda x: x * 2, torch.bfloat16, "bfloat16"),
        (lambda x: torch.linalg.qr(x)[1], torch.float32, "cannot translate aten.linalg_qr"),
        (lambda x: torch.atan2(x, x), torch.float32, "atan2.default is not known"),
        (lambda x: functional.avg_pool2d(x[None], 2, divisor_override=1), torch.float32, "divisor_override"),
        (lambda x: (x.long() + 2**30) ** 2, torch.float32, "of whole numbers"),
        (lambda x: x[0] + torch.arange(0.5, 4.5, dtype=torch.int32), torch.float32, "fractions"),
        (lambda x: x.add_(1).long().ceil(), torch.float32, "failed with InvalidGraph"),
        (
            lambda x: functional.interpolate((x.abs() * 50).byte()[None, None], 5, mode="bilinear"),
            torch.float32,
            "resizing of whole numbers",
        ),
        (lambda x: (x * 2).t().as_strided((2, 2), (1, 1)) + 1, torch.float32, "strides"),
    ],
)
def test_what_it_cannot_run_like_eager_falls_back_with_the_cause(function, dtype, cause):
    x = torch.randn(4, 4, dtype=dtype)
    applied = ce.apply(model := Calls(function), ce.Plan.full(**ORT))
    torch.manual_seed(1)
    actual = model(x.clone())
    torch.manual_seed(1)
    assert_close(actual, function(x))
    assert states(applied) == {"fell_back": 1}
    assert cause in applied.status()[""].reason


def elementwise(x, y):
    unary = "abs ceil cos erf exp floor isinf isnan log neg reciprocal relu round rsqrt sigmoid sign sin sqrt tanh"
    binary = "add sub mul div eq ne ge gt le lt maximum minimum logical_and logical_or"
    return {
        **{name: getattr(torch, name)(x) for name in unary.split()},
        **{name: getattr(torch, name)(x, y) for name in binary.split()},
        **{name: getattr(functional, name)(x) for name in ("hardtanh", "leaky_relu", "softplus", "silu")},
        "gelu": [functional.gelu(x.clamp(-9, 9), approximate=kind) for kind in ("none", "tanh")],
        "others": [
            x**2,
            x**0.5,
            torch.ops.aten.div.Scalar(x, 3),
            x.add(y, alpha=2),
            x.clamp(min=0),
            x.logical_not(),
        ],
        "masks": [(x > 0) & (y > 0), (x > 0) | ~(y > 0), x.masked_fill(y > 0, 2), x.where(y > 0, -torch.inf)],
    }


def reductions(x):
    names = "amax amin argmax argmin max min any all mean sum"
    return {
        **{name: [getattr(torch, name)(x), getattr(torch, name)(x, -1, True)] for name in names.split()},
        "others": [x.cumsum(1), x.softmax(-1), x.log_softmax(0), (x > 0).sum(0), x.norm(), x.norm(dim=1)],
    }


def moves(x, ids):
    written, whole = x.clone(), torch.arange(-7, 8)
    written[0], written[:, 1:4:2] = 1, x[:, :2]
    return {
        "views": [x.t() + 1, x[None].transpose(0, 2).permute(2, 0, 1).squeeze(0) + 1, x[:1].squeeze() + 1],
        "joined": [
            torch.cat(x.split(2, 1)[::-1], 1),
            x.repeat(2, 1),
            x[:1].expand(3, -1) + 1,
            x.t().reshape(-1),
        ],
        "moved": [
            x.flip(0),
            x.roll(7, 1),
            x.tril(-1),
            x.triu(1),
            functional.pad(x, (2, -1), value=3),
            written,
        ],
        "unchanged": [x.squeeze(1) + 1, x[0].t() + 1, ids.byte().any()],
        "strided": (x + 1).as_strided((2, 2), (1, 2)) + 1,
        "found": [
            x[ids],
            x[:, -ids],
            x.index_select(1, ids),
            x.gather(1, ids[None]),
            functional.embedding(ids, x),
        ],
        "put": [x.index_put((ids,), x[ids], accumulate=True), x.index_put((ids[:2],), x[0])],
        "made": [
            torch.full((2,), 1.5),
            torch.ones_like(x),
            (x * 3).int(),
            torch.arange(0, 1, 0.3),
            x.detach() + 1,
        ],
        "whole": [
            whole // 3,
            whole // -2,
            (whole + 2**62) // (whole * 2 + 1),
            whole % 3,
            whole % -2,
            whole / 2,
            x % 0.3,
            x.fmod(0.3),
            whole.fmod(4),
        ],
    }


def layers(x, weight):
    vector, rows = weight[:, 0, 0, 0], x[0, 0]
    pooled = ({}, {"ceil_mode": True}, {"padding": 1}, {"padding": 1, "ceil_mode": True})
    return {
        "products": [
            rows @ rows.t(),
            x @ x.transpose(2, 3),
            torch.addmm(rows[:, 0], rows, rows.t(), beta=2, alpha=3),
        ],
        "convolutions": [
            functional.conv2d(x, weight, vector, stride=2, padding=(1, 0), dilation=(1, 2), groups=2),
            functional.conv_transpose2d(x, weight, stride=2, padding=1, output_padding=1),
        ],
        "norms": [
            functional.batch_norm(x, vector, vector.abs(), vector, vector),
            functional.group_norm(x, 2, vector, vector),
            functional.layer_norm(x, x.shape[2:]),
        ],
        "averages": [
            functional.avg_pool2d(x, 3, 2, count_include_pad=p, **k) for k in pooled for p in (True, False)
        ],
        "maxima": [functional.max_pool2d(x, 3, 2, return_indices=True, **keywords) for keywords in pooled],
    }


def test_every_operator_that_it_is_trusted_with_gives_eagers_result(monkeypatch):
    seen, usual = set(), onnx_export.why_not_allowed

    def note(node):
        seen.update(onnx_operators.names_of(node.target) if hasattr(node.target, "namespace") else ())
        return usual(node)

    monkeypatch.setattr(onnx_export, "why_not_allowed", note)
    torch.manual_seed(0)
    special = torch.tensor([0, -0.5, 0.5, 1.5, -2.5, 1e-8, 40, -40, torch.inf, -torch.inf, torch.nan])
    with_nan = torch.tensor([[1, torch.nan, 3, torch.nan], [2, 2, 0, 0], [-torch.inf, 1, -1, 1]])
    cases = {
        elementwise: (special[:, None], special),
        reductions: (with_nan,),
        moves: (torch.randn(4, 6), torch.tensor([2, 0, 2])),
        layers: (torch.randn(2, 4, 8, 6), torch.randn(4, 2, 3, 3)),
    }
    for function, inputs in cases.items():
        ce.apply(model := Calls(function), ce.Plan.full(**ORT, fullgraph=True, on_error="raise"))
        assert_close(model(*inputs), function(*inputs), equal_nan=True, rtol=1e-4, atol=1e-5)
    assert onnx_operators.ALLOWED - seen == set()


def test_a_negative_token_raises_as_in_eager():
    applied = ce.apply(model := nn.Embedding(4, 2), ce.Plan.full(**ORT))
    model(torch.tensor([0, 1]))
    with pytest.raises(IndexError):
        model(torch.tensor([0, -1]))
    assert states(applied) == {"compiled": 1}


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_a_whole_number_divided_by_zero_raises_as_in_eager(divide):
    ce.apply(model := Calls(divide), ce.Plan.full(**ORT))
    model(torch.tensor([4, 5]), torch.tensor([2, 3]))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        model(torch.tensor([4, 5]), torch.tensor([2, 0]))


def test_its_time_counts_as_products_and_a_fallback_has_no_false_reproducer(tmp_path):
    workload = ce.Workload(nn.Linear(512, 512), torch.ones(256, 512))
    result = ce.measure(workload, ce.Plan.full(**ORT), sampling_s=0.1, warm_compile=False, in_process=True)
    assert result.parts["products"] > 0
    assert "cannot tell apart" in result.why

    applied = ce.apply(model := Calls(torch.log1p), ce.Plan.full(**ORT))
    model(torch.ones(2))
    with pytest.raises(FileError, match="this package's own"):
        applied.save_reproducer("", tmp_path / "repro")


def test_it_is_refused_with_its_remedy_where_it_cannot_run(monkeypatch):
    assert "CPU only" in ce.backends("meta")["onnxruntime"].reason
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ce.ExplorerError, match=r"onnxscript.*compile-explorer\[onnxruntime\]"):
        ce.apply(stack(), ce.Plan.regional(**ORT))


def test_its_telemetry_is_off_before_it_is_imported():
    program = """
import os, sys
class Stop:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            sys.exit(os.environ.get("ORT_DISABLE_TELEMETRY", "unset"))
sys.meta_path.insert(0, Stop())
from compile_explorer.runtime import onnx_runtime
onnx_runtime.load()
"""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=False
    )
    assert done.stderr.strip().endswith("1")
