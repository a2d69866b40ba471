"""From a line of source to its kernel, with real Inductor."""

import importlib.util
import linecache
import sys

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import compile_explorer as ce
from compile_explorer.errors import SelectorError
from compile_explorer.runtime.kernels.inductor_code import kernels_in
from compile_explorer.torch_private.measuring.trials import empty_compile_caches
from tests.runtime.blocks import rows, stack

SOURCE = """
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(8, 8)

    def forward(self, x):
        h = self.up(x)
        h = torch.sin(h)
        return h * x


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(8, 8, bias=False)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)
"""
PRODUCT, FUSED = ["h = self.up(x)"], ["h = torch.sin(h)", "return h * x"]


@pytest.fixture(scope="module")
def model_in(tmp_path_factory):
    """Each model has a file of its own, and all share one disk cache that starts empty."""

    def build(source=SOURCE):
        file = tmp_path_factory.mktemp("source") / "own_model.py"
        file.write_text(source)
        spec = importlib.util.spec_from_file_location(f"own_model_{file.parent.name}", file)
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module.Model(), str(file)

    with empty_compile_caches():
        yield build


def trained(model, plan, **keywords):
    applied = ce.apply(model, plan, **keywords)
    model(torch.ones(2, 4, 8, requires_grad=True)).sum().backward()
    return applied


def test_a_forward_may_call_its_module_by_another_name(model_in):
    model, _ = model_in(SOURCE.replace("self", "this"))
    [graph] = trained(model, ce.Plan.linked()).kernels("layers.0").graphs
    assert any("self.up.weight" in node.text for node in graph.nodes)


def texts(kernel, file):
    """Read from the file, so that a wrong file or number shows."""
    assert {line.file for line in kernel.lines} == {file}
    return [linecache.getline(line.file, line.line).strip() for line in kernel.lines]


def require_a_blocks_kernels(kernels, file):
    product, fused = (kernel for kernel in kernels if kernel.direction == "forward")
    assert (product.name, product.generated, texts(product, file)) == ("addmm", False, PRODUCT)
    assert (fused.generated, fused.operations, texts(fused, file)) == (True, ("aten.sin", "aten.mul"), FUSED)
    assert "sin" in fused.code
    assert "extern_kernels.addmm(" in product.code
    backward = [kernel for kernel in kernels if kernel.direction == "backward"]
    assert [texts(kernel, file) for kernel in backward if not kernel.generated] == [PRODUCT] * 2
    assert any("aten.cos" in k.operations and FUSED[0] in texts(k, file) for k in backward)
    assert not kernels.reason


@pytest.mark.slow
def test_lines_are_the_present_ones_whichever_cache_served(model_in, tmp_path):
    model, file = model_in()
    applied = trained(model, ce.Plan.regional())
    kernels = applied.kernels("layers.1")
    require_a_blocks_kernels(kernels, file)
    (graph,) = kernels.graphs
    assert applied.status()["layers.1"].state == "reused"
    assert (graph.number,) == applied.status()["layers.1"].graphs
    assert graph.serves.startswith("x: float32[2, 4, 8]; on cpu, with gradients")
    assert "h: float32[2, 4, 8] = linear(x, self.up.weight, self.up.bias)" in [n.text for n in graph.nodes]
    assert "own_model.py:13-14" in str(kernels)
    assert {kernel.name for kernel in applied.kernels("layers.1.up") if not kernel.generated} == {
        "addmm",
        "mm",
    }
    applied.save_compiled(tmp_path / "model.compiled")

    moved, renamed = (
        "\n" * 5 + SOURCE,
        SOURCE.replace("(self, x):\n        h", "(self, y):\n        x = y\n        h"),
    )
    for source, cache, hit in (
        (moved, "aot_autograd", "autograd_cache_hit"),
        (renamed, "inductor", "fxgraph_cache_hit"),
    ):
        (model, file), before = model_in(source), counters[cache][hit]
        with torch._functorch.config.patch(enable_autograd_cache=cache == "aot_autograd"):
            require_a_blocks_kernels(trained(model, ce.Plan.regional()).kernels("layers.0"), file)
        assert counters[cache][hit] > before

    with empty_compile_caches():
        model, file = model_in(moved)
        applied = trained(model, ce.Plan.regional(), compiled=tmp_path / "model.compiled")
    assert applied.status()["layers.0"].graphs_from_file
    require_a_blocks_kernels(applied.kernels("layers.0"), file)


@pytest.mark.slow
def test_other_source_with_the_same_operators_does_not_get_the_cached_lines(model_in):
    trained(model_in()[0], ce.Plan.regional())
    model, file = model_in(SOURCE.replace("h = self.up(x)", "x = x.float()\n        h = self.up(x)"))
    require_a_blocks_kernels(trained(model, ce.Plan.regional()).kernels("layers.0"), file)


@pytest.mark.slow
def test_a_linked_model_has_its_blocks_kernels_and_its_own(model_in):
    model, file = model_in()
    applied = trained(model, ce.Plan.linked())
    assert not applied.status()["layers.1"].not_linked
    require_a_blocks_kernels(applied.kernels("layers.1"), file)
    assert "self.up.weight: float32[8, 8]" in [n.text for n in applied.kernels("layers.1").graphs[0].nodes]
    assert applied.kernels("layers.1.up")[0].name == "addmm"
    assert {(k.name, *texts(k, file)) for k in applied.kernels("head")} == {("mm", "return self.head(x)")}


@pytest.mark.slow
def test_a_whole_model_tells_one_layers_kernels_and_each_graph_its_shapes(model_in):
    model, _ = model_in()
    applied = ce.apply(model, ce.Plan.full())
    with torch.no_grad():
        model(torch.ones(4, 8)), model(torch.ones(6, 8))
    first, second = applied.kernels("").graphs
    assert first.serves.startswith("x: float32[4, 8]; on cpu, without gradients")
    assert second.serves.startswith("x: float32[s")
    assert [kernel.generated for kernel in first.kernels] == [False, True, False, True, False]
    assert applied.kernels("layers.1").graphs[0].kernels == first.kernels[2:4]


@pytest.mark.slow
def test_each_side_of_a_break_has_its_graph(model_in):
    model, file = model_in(SOURCE.replace("h = torch.sin(h)", "print(end='')\n        h = torch.sin(h)"))
    applied = ce.apply(model, ce.Plan.regional())
    with torch.no_grad():
        model(torch.ones(4, 8))
    kernels = applied.kernels("layers.1")
    assert [[texts(k, file) for k in graph.kernels] for graph in kernels.graphs] == [[PRODUCT], [FUSED]]
    assert "What ran eager is not listed" in kernels.reason


def test_where_no_kernel_is_known_it_says_why():
    model = stack()
    plan = (
        ce.Plan().compile("layers.0", backend="aot_eager").compile("layers.1", backend=lambda graph, _: graph)
    )
    applied = ce.apply(model, plan)
    assert "has not run yet" in applied.kernels("layers.0").reason
    model(rows())
    reasons = {
        "layers.0": "aot_eager generates no kernels",
        "layers.1": "does not tell what it runs",
        "layers.2": "The plan does not compile it",
        "layers": "Ask for a region in it: layers.0, layers.1",
    }
    for path, reason in reasons.items():
        assert not applied.kernels(path)
        assert reason in str(applied.kernels(path))
    assert any(node.stack for node in applied.kernels("layers.0").graphs[0].nodes)
    with pytest.raises(SelectorError, match=r"no module 'layer\.0'.*layers\.0"):
        applied.kernels("layer.0")


def test_tritons_kernels_are_read_in_the_order_of_their_calls():
    """In the form that Inductor writes for a GPU."""
    source = """# AOT ID: ['0_backward']
triton_poi_fused_cos_0 = async_compile.triton('triton_poi_fused_cos_0', \'\'\'
@triton.jit
def triton_poi_fused_cos_0(in_ptr0, out_ptr0, xnumel, XBLOCK : tl.constexpr):
    tmp1 = tl_math.cos(tmp0)
\'\'\', device_str='cuda')

def partition_0(args):
    with torch.cuda._DeviceGuard(0):
        # From the nodes [3, 4] of graph abc: aten.cos aten.mul
        stream0 = get_raw_stream(0)
        triton_poi_fused_cos_0.run(x, buf0, 32, stream=stream0)
        # From the nodes [2] of graph other: aten.mm
        extern_kernels.mm(buf0, w, out=buf1)
"""
    fused, product = kernels_in(source, "abc")
    assert (fused.kind, fused.direction, fused.nodes) == ("Triton", "backward", (3, 4))
    assert fused.code.startswith("@triton.jit")
    assert (product.kind, product.operations, product.nodes) == ("library", ("aten.mm",), ())


def test_code_that_was_cached_for_another_width_of_vectors_is_not_used(model_in, monkeypatch):
    for capability, hits in (("one", 0), ("one", 1), ("another", 0)):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", capability.upper)
        counters.clear()
        with torch.no_grad(), ce.apply(model := model_in()[0], ce.Plan.regional()):
            model(torch.ones(2, 8))
        assert counters["inductor"]["fxgraph_cache_hit"] == hits


@pytest.mark.parametrize("scope", [ce.Plan.regional, ce.Plan.linked])
@torch.no_grad()
def test_a_blocks_convolutions_run_as_products_where_that_copies_little(scope):
    def block():
        pointwise = [nn.Conv2d(4, 6, 1), nn.Conv2d(6, 4, 1, bias=False), nn.ReLU(inplace=True)]
        others = [nn.Conv2d(4, 4, 1, **other) for other in ({"padding": 1}, {"stride": 2}, {"groups": 2})]
        return nn.Sequential(*pointwise, *others)

    model = nn.Sequential(block(), block())
    images = [torch.randn(2, 4, 9, 7), torch.randn(3, 4, 12, 16)]
    expected = [model(image) for image in images]
    applied = ce.apply(model, scope(dynamic=True))
    torch.testing.assert_close([model(image) for image in images], expected, check_stride=True)
    names = [kernel.name for kernel in applied.kernels("1") if not kernel.generated]
    assert names[:5] == ["bmm"] * 2 + ["convolution"] * 3

    wide = [nn.Conv2d(4, 40, (3, 2), (2, 1), (1, 0), (1, 2)), nn.Conv2d(40, 4, 1, 2, 1), nn.Conv2d(4, 2, 3)]
    model, image = nn.Sequential(nn.Sequential(*wide)), torch.randn(2, 4, 7, 7)
    expected = model(image)
    applied = ce.apply(model, ce.Plan().compile("0"))
    torch.testing.assert_close(model(image), expected, check_stride=True)
    assert [k.name for k in applied.kernels("0") if not k.generated] == ["bmm", "bmm", "convolution"]
