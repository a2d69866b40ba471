"""The operators that graphs on packed weights use, and how Inductor lowers them.

Inductor builds, caches and calls `packed_linear.cpp` as one of its own kernels, which spares each call torch's
dispatcher. That can go when Inductor's GEMM template takes a packed weight as an input, and fetches ahead.
"""

import zlib
from pathlib import Path
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor
from torch._inductor import ir
from torch._inductor.lowering import register_lowering
from torch._inductor.utils import parallel_num_threads, sympy_product
from torch._inductor.virtualized import V

from compile_explorer.torch_private.required import require_names

WIDTH = 48
"""A panel's columns, as in the kernel."""
_NAME = "cpp_packed_linear"
_SOURCE = Path(__file__).with_name("packed_linear.cpp").read_text(encoding="utf-8")
REVISION = zlib.crc32(Path(__file__).read_bytes() + _SOURCE.encode())
"""An argument of each operator, so that torch's cache keys cover these two files."""


def check() -> None:
    wrapper = "torch._inductor.codegen.wrapper:PythonWrapperCodegen"
    require_names(
        f"{wrapper}.{name}" for name in ("define_kernel", "generate_kernel_call", "codegen_sizevar")
    )


def panels(weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor:
    """Each holds `WIDTH` columns in one piece of memory, their biases first. Threads share the panels out."""
    by_line = weight.t() if is_transposed else weight
    depth, columns = by_line.shape
    packed = weight.new_zeros(panels_shape(columns, depth))
    whole, rest = divmod(columns, WIDTH)
    packed[:whole, 1:] = by_line[:, : whole * WIDTH].unflatten(1, (whole, WIDTH)).transpose(0, 1)
    packed[whole:, 1:, :rest] = by_line[:, whole * WIDTH :]
    if bias is not None:
        packed[:, 0] = F.pad(bias, (0, -columns % WIDTH)).view(-1, WIDTH)
    return packed


def panels_shape(columns: int, depth: int) -> tuple[int, int, int]:
    return -(-columns // WIDTH), 1 + depth, WIDTH


@torch.library.custom_op("compile_explorer::packed_linear", mutates_args=())
def _packed_linear(x: Tensor, panels: Tensor, columns: int, revision: int) -> Tensor:
    """What the kernel computes. This runs where Inductor is told to lower nothing."""
    by_line = panels.transpose(0, 1).flatten(1)[:, :columns]
    return F.linear(x, by_line[1:].t(), by_line[0]).contiguous()


@_packed_linear.register_fake
def _(x: Tensor, panels: Tensor, columns: int, revision: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], columns)


@torch.library.custom_op("compile_explorer::barrier", mutates_args=())
def _barrier(x: Tensor, revision: int) -> Tensor:
    """It costs nothing, and stands on both sides of oneDNN's convolution.

    Inductor would replace that one's image by a copy for all its other uses too, and so lose a write to it. And it
    would fuse in a ReLU or a clamp, which in oneDNN turn NaN into a number.
    """
    return x.clone()


_barrier.register_fake(lambda x, revision: torch.empty_like(x))
packed_linear, barrier = (
    torch.ops.compile_explorer.packed_linear.default,
    torch.ops.compile_explorer.barrier.default,
)
register_lowering(barrier, type_promotion_kind=None)(lambda x, revision: x)


class _KernelCall(ir.ExternKernelOut):
    def codegen(self, wrapper: Any) -> None:
        types = ["const float*", "const float*", "float*", *["int64_t"] * 4]
        if _SOURCE not in wrapper.src_to_kernel:
            wrapper.src_to_kernel[_SOURCE] = _NAME
            source = _SOURCE.replace("KERNEL", _NAME if V.graph.cpp_wrapper else "kernel")
            body = (
                source
                if V.graph.cpp_wrapper
                else f"async_compile.cpp_pybinding({types!r}, r'''\n{source}''')"
            )
            declaration = f'extern "C" void {_NAME}({", ".join(types)});\n'
            wrapper.define_kernel(_NAME, body, gpu=False, cpp_definition=declaration)
        x: Any = self.inputs[0]
        *leading, depth = x.get_size()
        sizes = (
            wrapper.codegen_sizevar(size) for size in (sympy_product(leading), depth, self.get_size()[-1])
        )
        tensors: Any = (*self.inputs, self)
        given = [*(tensor.codegen_reference() for tensor in tensors), *sizes, str(parallel_num_threads())]
        wrapper.generate_kernel_call(_NAME, given, device=self.get_device(), triton=False, arg_types=types)


@register_lowering(packed_linear, type_promotion_kind=None)
def _lowered(x: Any, panels: Any, columns: int, revision: int) -> Any:
    inputs = [_KernelCall.require_contiguous(_KernelCall.realize_input(given)) for given in (x, panels)]
    sizes = [*x.get_size()[:-1], sympy.Integer(columns)]
    layout = ir.FixedLayout(x.get_device(), torch.float32, sizes, ir.FlexibleLayout.contiguous_strides(sizes))
    return ir.TensorBox.create(
        _KernelCall(layout, inputs, python_kernel_name=_NAME, op_overload=packed_linear)
    )
