"""A loaded file, as the building of each graph sees it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from compile_explorer.runtime.graph import Graph
from compile_explorer.torch_private import support

if TYPE_CHECKING:
    from compile_explorer.torch_private.cache_artifacts import Loaded

_MISSING = "A graph was not in {}, and was compiled as usual: {}."
_DIFFERS = (
    "the code of the model or of an operator, a shape, a dtype, a mode or one of torch's settings differs from "
    "when it was saved"
)


@dataclass(frozen=True)
class LoadedFile:
    path: str
    loaded: "Loaded | None"
    """None if it holds nothing of Inductor's."""
    onnx_models: Mapping[str, bytes]
    threads: int
    """How many its CPU kernels were generated for."""
    cards: tuple[str, ...]


@contextmanager
def building(graph: Graph, file: LoadedFile | None) -> Iterator[None]:
    """Around Inductor's call: keeps what `save_compiled` needs, and tells whether the graph came from the file."""
    if graph.backend != "inductor" or support.why_unusable("cache_artifacts"):
        yield
        return
    from compile_explorer.torch_private import cache_artifacts, cache_keys

    with (
        cache_keys.keyed_by_instruction_set() if graph.device.type == "cpu" else nullcontext(),
        cache_artifacts.recording(file.loaded if file else None) as graph.build,
    ):
        yield
    if file and file.loaded and graph.build.came_from(file.loaded):
        graph.is_from_file = True
    elif file:
        graph.file_note = _MISSING.format(file.path, _why_not(graph, file))


def note_onnx_model(graph: Graph, file: LoadedFile | None) -> None:
    graph.is_from_file = bool(file and graph.onnx and graph.onnx.digest in file.onnx_models)
    if file and not graph.is_from_file:
        graph.file_note = _MISSING.format(file.path, _DIFFERS)


def _why_not(graph: Graph, file: LoadedFile) -> str:
    if graph.build.why_uncached:
        return str(graph.build.why_uncached[0])
    if graph.device.index is not None and file.cards and str(graph.device) not in file.cards:
        return (
            f"Inductor writes a card's index into its code, and the file's is for {', '.join(file.cards)}, "
            f"not {graph.device}. Show each process only its own card, with CUDA_VISIBLE_DEVICES"
        )
    if graph.device.type == "cpu" and (threads := torch.get_num_threads()) != file.threads:
        return f"the file is for torch.set_num_threads({file.threads}), and here it is {threads}"
    return _DIFFERS
