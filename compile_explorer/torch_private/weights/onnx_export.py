"""From Dynamo's graph to an ONNX model whose weights are inputs.

`torch.onnx.export` would trace the graph again, and could fix a size that Dynamo's guards leave free. So AOTAutograd
lowers it under those guards, and the exporter's last stage translates that. This can go when `torch.onnx.export` takes
the graph that a backend is given.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd

from compile_explorer.errors import BackendError
from compile_explorer.torch_private.linking.examples import example
from compile_explorer.torch_private.required import require_names
from compile_explorer.torch_private.weights.onnx_operators import decompositions, why_not_allowed

OPSET = 20
_aten = torch.ops.aten
profiler_range = torch._C._profiler._RecordFunctionFast
"""Unlike `record_function`, it costs next to nothing without a profiler, and is recorded as an operator."""


@dataclass(frozen=True)
class Lowered:
    """A graph of ATen operators that writes to nothing, and that gives each new value once."""

    module: fx.GraphModule
    constants: list[Tensor]
    """They follow the inputs."""
    outputs: list[tuple[int | None, Any]]
    """The original's: a position among `inputs` and then `results`, or None and a constant."""

    @property
    def inputs(self) -> list[fx.Node]:
        return list(self.module.graph.find_nodes(op="placeholder"))

    @property
    def results(self) -> list[fx.Node]:
        return list(self.module.graph.output_node().args[0])  # type: ignore[arg-type]

    def digest(self) -> str:
        values = [str(node.meta.get("val")) for node in self.module.graph.nodes]
        return hashlib.sha256(repr((self.module.code, values)).encode()).hexdigest()


def check() -> None:
    exporter = "torch.onnx._internal.exporter"
    require_names([f"{exporter}._core:_translate_fx_graph", f"{exporter}._ir_passes:add_opset_imports"])


def refuse_resizing_of_integers(traced: fx.GraphModule) -> None:
    """Torch decomposes it before any operator is looked at, into arithmetic that rounds differently from eager."""
    for node in traced.graph.find_nodes(op="call_function", target=torch.nn.functional.interpolate):
        mode = node.args[3] if len(node.args) > 3 else node.kwargs.get("mode", "nearest")
        if not (example(node).is_floating_point() or str(mode).startswith("nearest")):
            raise BackendError(f"ONNX's {mode} resizing of whole numbers does not give eager's result")


def lowering(compile_lowered: Callable[[Lowered], Callable[[list[Any]], Any]]) -> Callable[..., Any]:
    """A backend. AOTAutograd goes on to replay writes to inputs, and to rebuild outputs that are views."""

    def compile_functional(module: fx.GraphModule, _: Sequence[Any]) -> Any:
        compiled = compile_lowered(_lowered(module))

        def boxed(inputs: list[Any]) -> Any:
            return compiled(inputs)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed

    def refuse(*_: Any) -> None:
        raise BackendError("it needs gradients, and ONNX Runtime has no backward")

    return aot_autograd(
        inference_compiler=compile_functional, fw_compiler=refuse, decompositions=decompositions()
    )


def to_onnx(lowered: Lowered) -> bytes:
    """Inputs keep their names, and each node's doc string names the node of Dynamo's that it came from."""
    from onnxscript import ir, optimizer
    from torch.onnx._internal.exporter import _core, _ir_passes
    from torch.onnx._internal.fx.passes import InsertTypePromotion

    registry, module = _registry(), lowered.module
    for node in module.graph.nodes:
        if isinstance(node.target, torch._ops.OperatorBase) and not registry.is_registered(node.target):
            raise BackendError(f"torch cannot translate {node.target} to ONNX")
        if why := why_not_allowed(node):
            raise BackendError(why)
    InsertTypePromotion(module).run()
    model = ir.Model(ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="region"), ir_version=10)
    with patch.object(_core.logger, "disabled", True):  # It warns of each node that is in no submodule.
        _core._translate_fx_graph(
            module.graph,
            model,
            graph_like=model.graph,
            owned_graphs={},
            lower="at_conversion",
            registry=registry,
        )
    _ir_passes.add_opset_imports(model)
    optimizer.remove_unused_nodes(model)  # Or each pooling would also work out its indices.
    origins = {f"%{node.name}": node.meta.get("from_node") for node in module.graph.nodes}
    for node in model.graph:
        origin = origins.get(node.metadata_props.get("pkg.torch.onnx.fx_node", "").partition(" ")[0])
        node.metadata_props.clear()  # They hold the paths of the user's files.
        node.doc_string = origin[0].name if origin else None
    return ir.to_proto(model).SerializeToString()  # type: ignore[no-any-return]


@cache
def _registry() -> Any:
    from torch.onnx._internal.exporter import _registration

    # It would warn that torchvision is not installed.
    with patch.object(_registration.logger, "disabled", True):
        return _registration.ONNXRegistry.from_torchlib(opset_version=OPSET)


def _lowered(module: fx.GraphModule) -> Lowered:
    graph, constants = module.graph, list[Tensor]()
    for node in list(graph.nodes):
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise BackendError(
                f"{node.target} draws random numbers, and ONNX Runtime's ignore torch.manual_seed. For "
                "dropout, call model.eval()"
            )
        if "as_strided" in str(node.target) and not _starts_its_memory(node.all_input_nodes[0].meta["val"]):
            raise BackendError(f"{node.target} depends on strides, which ONNX does not have")
        if node.target is _aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        elif node.op == "get_attr" and isinstance(constant := getattr(module, node.target), Tensor):
            inputs = graph.find_nodes(op="placeholder")
            with graph.inserting_after(inputs[-1]) if inputs else graph.inserting_before():
                lifted = graph.placeholder(f"constant_{len(constants)}")
            lifted.meta = node.meta
            node.replace_all_uses_with(lifted)
            graph.erase_node(node)
            constants.append(constant)
        elif node.target is _aten.lift_fresh_copy.default:
            node.target = _aten.clone.default
    end = graph.output_node()
    outputs = list(end.args[0])  # type: ignore[arg-type]
    new = (output for output in outputs if isinstance(output, fx.Node) and output.op != "placeholder")
    end.args = (results := tuple(dict.fromkeys(new)),)
    module.recompile()
    places = {node: at for at, node in enumerate((*graph.find_nodes(op="placeholder"), *results))}
    return Lowered(
        module, constants, [(places[o], None) if isinstance(o, fx.Node) else (None, o) for o in outputs]
    )


def _starts_its_memory(fake: Tensor) -> bool:
    return fake.is_contiguous() and fake.storage_offset() == 0
