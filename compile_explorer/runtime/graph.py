"""What is known of one compiled graph. Status rests on these: each call lists the graphs that ran in it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from compile_explorer.runtime.kernels.inductor_code import kernels_in
from compile_explorer.runtime.kernels.listing import GraphKernels, GraphNode, Kernel, KernelSource
from compile_explorer.runtime.onnx_runtime import OnnxGraph
from compile_explorer.runtime.status import GraphBreak
from compile_explorer.runtime.thunder import ThunderGraph
from compile_explorer.torch_private import support

_numbers = itertools.count(1)
_OTHER_LINES = "It also serves code that does the same in other lines. These are the lines that ran first."


@dataclass(eq=False)
class Graph:
    builder: Callable[[], Any]
    """A weak reference to the module or function whose call built it."""
    backend: str
    device: torch.device
    fx_code: str
    generated_code: list[str] = field(default_factory=list)
    thunder: ThunderGraph | None = None
    onnx: OnnxGraph | None = None
    kernel_source: KernelSource | None = None
    """The compiled graph, if it tells its kernels. Inductor's are read from `generated_code`."""
    nodes: tuple[GraphNode, ...] = ()
    digest: str = ""
    """Equal for graphs whose nodes do the same in the same order."""
    serves: str = ""
    outer_pieces: list["Graph"] = field(default_factory=list)
    """Of a linked model: the graphs before, between and after its blocks."""
    has_other_lines: bool = False
    """Whether it serves pieces of a linked model that come to the same operations by different lines."""
    is_whole: bool = False
    """Whether it covers a region's `forward` from start to end."""
    breaks: tuple[GraphBreak, ...] = ()
    """Those of its frame, which every region that runs it meets."""
    notes: tuple[str, ...] = ()
    """Which optimisation stepped aside while it was built, and why."""
    build: Any = None
    """What Inductor built it into, as `cache_artifacts.Build`. None for another backend."""
    is_from_file: bool = False
    file_note: str = ""
    """Why a file that was given did not serve."""
    number: int = field(default_factory=lambda: next(_numbers))

    def saves_like(self, other: "Graph | None") -> bool:
        """Whether its backward takes the same tensors, in the same order."""
        return other is not None and self.fx_code == other.fx_code

    def artifacts(self) -> dict[str, str]:
        texts = {
            "FX graph": self.fx_code,
            "Inductor code": "\n\n".join(dict.fromkeys(self.generated_code)),
            "ONNX graph": self.onnx.text() if self.onnx else "",
            "Thunder trace": self.thunder.trace_text() if self.thunder else "",
        }
        return {title: text for title, text in texts.items() if text}

    def kernels(self) -> GraphKernels:
        found = list(self.kernel_source.kernels(self.nodes)) if self.kernel_source else []
        found += (k for code in dict.fromkeys(self.generated_code) for k in kernels_in(code, self.digest))
        kernels = []
        for kernel in sorted(found, key=lambda kernel: kernel.direction == "backward"):
            lines = dict.fromkeys(line for at in kernel.nodes for line in self.nodes[at].stack[-1:])
            kernels.append(replace(kernel, lines=tuple(lines), graph=self.number))
        return GraphKernels(
            number=self.number,
            backend=self.backend,
            serves=self.serves,
            nodes=self.nodes,
            kernels=tuple(kernels),
            note=self._unknown(kernels),
        )

    def _unknown(self, kernels: list[Kernel]) -> str:
        if self.backend in ("eager", "aot_eager", "cudagraphs"):
            return f"{self.backend} generates no kernels: each operation runs eager's own. Inductor does."
        if not self.kernel_source and not self.generated_code:
            return f"The backend {self.backend} does not tell what it runs."
        if any("CppWrapperCodeCache" in code for code in self.generated_code):
            return "With cpp_wrapper, C++ calls the kernels, and that is not read. Leave the option out to see them."
        if self.generated_code and self.backend != "inductor":
            return f"{self.backend} handed work to Inductor, whose kernels then cannot be followed to their lines."
        if not kernels:
            return "It needs no kernel, as when a graph only makes views."
        if (unplaced := sum(not kernel.lines for kernel in kernels)) < len(kernels):
            untold = f"{self.backend} does not tell the lines of {unplaced:,} of them. " * bool(unplaced)
            return (untold + _OTHER_LINES * self.has_other_lines).strip()
        if self.generated_code and (problem := support.why_unusable("provenance")):
            return f"Kernels cannot be followed to their lines on torch {torch.__version__} ({problem})."
        if self.is_from_file:
            return (
                "The compiled file does not tell this graph's lines. Compile without it, and save it again."
            )
        return "Its code does not tell which lines it came from."


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA and XPU raise an error of its own kind.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError)
        and any(phrase in str(error) for phrase in ("DefaultCPUAllocator", "out of memory"))
    )
