"""ONNX Runtime as a backend. A graph is exported once, and each layer that runs it gets a session with its weights."""

import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy
import torch
from torch import Tensor, fx, nn

from compile_explorer.errors import BackendError
from compile_explorer.runtime.kernels.listing import GraphNode, Kernel
from compile_explorer.torch_private.current import current

if TYPE_CHECKING:
    from compile_explorer.torch_private.weights.onnx_export import Lowered

NAME = "onnxruntime"
INSTALL_LINE = 'pip install "compile-explorer[onnxruntime]"'
_PACKAGES = ("onnxruntime", "onnx", "onnxscript")
_ONLY_FATAL = 4
"""Its errors are raised too, and become a region's reason."""


def why_unavailable(device_type: str) -> str | None:
    """Imports nothing."""
    if missing := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        return f"It needs the {missing[0]} package. Install it with: {INSTALL_LINE}"
    return None if device_type == "cpu" else f"It runs on the CPU only, and not on {device_type}."


@cache
def load() -> Any:
    """The `onnxruntime` package, which would otherwise report to Microsoft from the moment that it is imported."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def compile_graph(
    traced: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    copies_weights: bool = False,
    saved: Mapping[str, bytes] | None = None,
    on_export: Callable[["OnnxGraph"], object] = id,
) -> Callable[..., Any]:
    """`saved` has the models of a compiled file, by digest."""
    from compile_explorer.torch_private.weights import onnx_export

    load()
    for value in inputs:
        if isinstance(value, Tensor) and (value.device.type != "cpu" or value.dtype is torch.bfloat16):
            raise BackendError(f"ONNX Runtime cannot run on {value.dtype} tensors on {value.device.type}")
    onnx_export.refuse_resizing_of_integers(traced)

    def compile_lowered(lowered: "Lowered") -> Callable[[list[Any]], Any]:
        # For inputs that share their memory, AOTAutograd makes a graph with other inputs.
        is_in_order = len(lowered.inputs) == len(inputs) + len(lowered.constants)
        given = zip(inputs if is_in_order and copies_weights else (), lowered.inputs, strict=False)
        weights = [at for at, (value, node) in enumerate(given) if _is_worth_a_copy(value, node)]
        digest = lowered.digest()
        graph = OnnxGraph(lowered, (saved or {}).get(digest) or onnx_export.to_onnx(lowered), digest, weights)
        on_export(graph)
        return graph.run

    return onnx_export.lowering(compile_lowered)(traced, inputs)  # type: ignore[no-any-return]


class OnnxGraph:
    def __init__(self, lowered: "Lowered", model: bytes, digest: str, weights: list[int]) -> None:
        from compile_explorer.torch_private.weights.onnx_export import profiler_range
        from compile_explorer.torch_private.weights.writes import for_reading

        self.model, self.digest = model, digest
        """It holds no weight."""
        self._for_reading, self._constants = for_reading, lowered.constants
        inputs, results = lowered.inputs, lowered.results
        self._names, self._weights = [node.name for node in inputs], weights
        self._fed = [at for at, node in enumerate(inputs) if node.users and at not in weights]
        operators = " ".join(str(node.target) for node in lowered.module.graph.nodes)
        work = "convolution" if "convolution" in operators else "product" if "mm." in operators else NAME
        self._in_range = partial(profiler_range, f"generated::{work}")
        """The profiler cannot see into a session, so all its time is of one kind."""
        self._readers = [_reader(node.meta["val"]) for node in results]
        self._outputs = lowered.outputs

    def run(self, given: list[Any]) -> list[Any]:
        given += self._constants
        if self._readers:
            weights = [given[at] for at in self._weights]
            copies = current.call.region.context.weight_copies
            session = copies.get(self, weights, partial(self._session, weights)) if weights else self._shared
            fed = {self._names[at]: self._array(given[at]) for at in self._fed}
            with self._in_range():
                arrays = session.run(None, fed)
            given += [read(array) for read, array in zip(self._readers, arrays, strict=True)]
        return [constant if at is None else given[at] for at, constant in self._outputs]

    def text(self) -> str:
        import onnx

        return onnx.printer.to_text(onnx.load_from_string(self.model))

    def kernels(self, nodes: Sequence[GraphNode]) -> list[Kernel]:
        """The operators that it is given. Each session then folds and fuses some of them."""
        import onnx

        positions = {node.name: at for at, node in enumerate(nodes)}
        return [
            Kernel(
                name=f"onnx.{node.op_type}",
                generated=False,
                operations=(node.op_type,),
                code=onnx.printer.to_text(node).strip(),
                nodes=(positions[node.doc_string],) if node.doc_string in positions else (),
            )
            for node in onnx.load_from_string(self.model).graph.node
            if node.op_type != "Constant"
        ]

    @cached_property
    def _shared(self) -> Any:
        return self._session([])[0]

    def _array(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return numpy.array(value)
        plain = self._for_reading(value) if isinstance(value, nn.Parameter) else value.detach()
        # Unlike `Tensor.numpy`, this leaves the user's tensor resizable.
        return numpy.from_dlpack(plain.contiguous())

    def _session(self, weights: list[Tensor]) -> tuple[Any, int]:
        import onnx

        runtime, model = load(), onnx.load_from_string(self.model)
        named = zip((self._names[at] for at in self._weights), weights, strict=True)
        arrays = {name: self._array(self._for_reading(weight)) for name, weight in named}
        fed = {self._names[at] for at in self._fed}
        for given in [given for given in model.graph.input if given.name not in fed]:
            model.graph.input.remove(given)
            if given.name in arrays:
                weight = model.graph.initializer.add(name=given.name, dims=arrays[given.name].shape)
                weight.data_type, weight.data_location = (
                    given.type.tensor_type.elem_type,
                    onnx.TensorProto.EXTERNAL,
                )
                weight.external_data.add(key="location", value="in_memory")
        options, values = (
            runtime.SessionOptions(),
            list(map(runtime.OrtValue.ortvalue_from_numpy, arrays.values())),
        )
        if arrays:
            options.add_external_initializers(list(arrays), values)
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), _ONLY_FATAL
        # Or its threads would spin after each call, on the cores that torch needs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        session.disable_fallback()
        return session, sum(array.nbytes for array in arrays.values())


def _is_worth_a_copy(value: Any, node: fx.Node) -> bool:
    """ONNX Runtime packs or folds a constant weight. It only looks up rows in an embedding's table."""
    if not (isinstance(value, Tensor) and all(type(size) is int for size in node.meta["val"].shape)):
        return False
    users = {str(user.target) for user in node.users} - {"aten.embedding.default", "output"}
    is_statistic = value.ndim == 1 and users == {"aten._native_batch_norm_legit_no_training.default"}
    return bool(users) and (isinstance(value, nn.Parameter) or is_statistic)


def _reader(example: Any) -> Callable[[Any], Any]:
    """From an array of ONNX Runtime's, to what the graph's caller expects."""
    from compile_explorer.torch_private.weights.onnx_operators import dimension_order

    if not isinstance(example, Tensor):
        return lambda array: array.item()
    if example.is_contiguous() or any(type(stride) is int and not stride for stride in example.stride()):
        return torch.from_numpy
    order = dimension_order(example)
    dtype = example.dtype
    return lambda array: torch.empty_permuted(array.shape, order, dtype=dtype, device="cpu").copy_(
        torch.from_numpy(array)
    )
