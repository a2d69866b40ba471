"""Thunder as a backend."""

import importlib
import importlib.util
import linecache
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from compile_explorer.runtime.kernels.listing import GraphNode, Kernel
from compile_explorer.torch_private import compilers

INSTALL_LINE = "pip install lightning-thunder==0.2.6"
_import_failure: str | None = None


class ThunderGraph:
    """One FX graph, split into the pieces that Thunder runs and those that it hands to Inductor."""

    def __init__(self, module: Any, split: Any) -> None:
        self._module = module
        self._split = split
        self._thunder = load()

    def __call__(self, *inputs: Any) -> Any:
        return self._module(*inputs)

    def compilations(self) -> int:
        """Thunder compiles when it is called, and again for each new shape."""
        return sum(self._thunder.cache_misses(piece) for piece in self._split.thunder_compiled_fns)

    def splits(self) -> list[str]:
        described = []
        for graph, piece in self._split.submodule_to_compiled_functions.items():
            if piece.compiler.name == "THUNDER":
                runner = "thunder"
            else:  # Thunder leaves a piece as it is where Inductor refuses it too.
                runner = "eager" if isinstance(piece.compiled_fn, fx.GraphModule) else "inductor"
            operations = sum(node.op.startswith("call") for node in graph.graph.nodes)
            described.append(f"{runner}: {operations} operation{'s' * (operations != 1)}")
        reasons = dict.fromkeys(
            str(reason.info).splitlines()[0] for reason in self._split.split_reasons or ()
        )
        return described + [f"split because: {reason}" for reason in reasons]

    def executors(self) -> list[str]:
        """Those that have an operation in a trace that ran, and Inductor if it got a piece."""
        names = {
            symbol.sym.executor.name
            for _, trace in self._traces()
            for symbol in trace.bound_symbols
            if symbol.sym.executor is not None
        }
        handed_on = {line.split(":")[0] for line in self.splits()} & {"inductor", "eager"}
        return sorted(map(str, names | handed_on))

    def trace_text(self) -> str:
        return "\n\n".join(f"# {title}\n{trace}" for title, trace in self._traces())

    def kernels(self, nodes: Sequence[GraphNode]) -> list[Kernel]:
        """Each step of the traces that ran last. Thunder generates code only where it fuses, which takes a GPU."""
        positions = {node.name: at for at, node in enumerate(nodes)}
        found = []
        for title, trace in self._traces():
            for symbol in filter(self._computes_a_tensor, trace.bound_symbols):
                executor, is_fused = str(symbol.sym.executor.name), bool(symbol.sym.is_fusion)
                parts = symbol.subsymbols if is_fused else [symbol]
                kernel = Kernel(
                    name=symbol.sym.name if is_fused else f"{executor}.{symbol.sym.name}",
                    generated=is_fused,
                    operations=tuple(dict.fromkeys(part.sym.name for part in parts)),
                    code="\n".join(symbol.python(indent=0, print_depth=1 + is_fused)),
                    direction="backward" if title.endswith("backward") else "forward",
                    language=executor * is_fused,
                    nodes=tuple(
                        sorted({positions[name] for name in map(_node_of, parts) if name in positions})
                    ),
                )
                found.append(kernel)
        return found

    def _computes_a_tensor(self, symbol: Any) -> bool:
        is_run = symbol.sym.executor is not None and symbol.sym.executor.name != "python"
        return is_run and any(isinstance(output, self._thunder.TensorProxy) for output in symbol.flat_outs)

    def _traces(self) -> Iterator[tuple[str, Any]]:
        for number, piece in enumerate(self._split.thunder_compiled_fns, start=1):
            statistics = self._thunder.compile_stats(piece)
            if statistics.last_traces:
                yield f"Piece {number}, forward", statistics.last_traces[-1]
            if statistics.last_backward_traces:
                yield f"Piece {number}, backward", statistics.last_backward_traces[-1]


def _node_of(symbol: Any) -> str:
    """Thunder notes the line of the graph's own Python, which starts with the node's name."""
    line = symbol.source_positions and symbol.source_positions.lineno
    return (
        linecache.getline(symbol.source_filename, line).partition("=")[0].partition(":")[0].strip()
        if line
        else ""
    )


def compile_graph(
    graph: fx.GraphModule, inputs: Sequence[Any], *, options: dict[str, Any], nvtx: bool
) -> ThunderGraph:
    load()
    if nvtx and why_no_nvtx_transform() is None:
        transform = importlib.import_module("thunder.dev_utils.nvtx_profile_transform").NvtxProfileTransform()
        options = options | {"transforms": [*options.get("transforms", ()), transform]}
    compiler = importlib.import_module("thunder.dynamo").ThunderCompiler(**options)
    # Thunder cannot trace lazy graph modules ("MappingKeysView has no len()").
    with compilers.without_lazy_graph_modules():
        module = compiler(graph, inputs)
    return ThunderGraph(module, compiler.subgraph_infos[-1])


def why_unavailable() -> str | None:
    """Imports nothing, as that takes seconds. An import that has failed is remembered."""
    if "thunder" not in sys.modules and importlib.util.find_spec("thunder") is None:
        return f"Thunder is not installed. Install it with: {INSTALL_LINE}"
    return _import_failure


def why_no_nvtx_transform() -> str | None:
    if torch.version.cuda is None:
        return "Thunder's NVTX ranges for single operations need a CUDA build of torch; regions still get theirs."
    return None


def load() -> Any:
    """The `thunder` package."""
    global _import_failure
    if "thunder.dynamo" not in sys.modules:
        try:
            from compile_explorer.torch_private import thunder_bridge  # noqa: F401
        except Exception as error:
            _import_failure = (
                f"Thunder fails to import beside torch {torch.__version__} ({type(error).__name__}: {error}). "
                f"The version that we bridge: {INSTALL_LINE}"
            )
            raise ImportError(_import_failure) from error
    return sys.modules["thunder"]
