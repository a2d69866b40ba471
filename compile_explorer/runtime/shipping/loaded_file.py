"""A loaded file, as the building of each graph sees it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch

from compile_explorer.runtime.graph import Graph
from compile_explorer.torch_private import support
from compile_explorer.torch_private.required import one_line

if TYPE_CHECKING:
    from compile_explorer.torch_private.cache_artifacts import Loaded

_MISSING = "A graph was not in {}, and was compiled as usual: {}."
_DIFFERS = (
    "the code of the model or of an operator, a shape, a dtype, a mode or one of torch's settings differs from "
    "when it was saved"
)
_FOR_ANOTHER_CARD = (
    "{path} was saved on {cards}, so Inductor generated a graph's code again for {here}. {gain}. To load that "
    "code too, show each process only its own card, with CUDA_VISIBLE_DEVICES."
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

    @cached_property
    def triton_binaries(self) -> Mapping[str, Any]:
        from compile_explorer.torch_private import other_cards

        return other_cards.binaries(chain(*self.loaded.graphs.values()) if self.loaded else ())


@contextmanager
def building(graph: Graph, file: LoadedFile | None) -> Iterator[None]:
    """Around Inductor's call: keeps what `save_compiled` needs, and tells whether the graph came from the file."""
    if graph.backend != "inductor" or support.why_unusable("cache_artifacts"):
        yield
        return
    from compile_explorer.torch_private import cache_artifacts, cache_keys

    is_another_card = (
        file and file.cards and graph.device.index is not None and str(graph.device) not in file.cards
    )
    with (
        cache_keys.keyed_by_instruction_set() if graph.device.type == "cpu" else nullcontext(),
        _with_kernels_of(file, graph) if file and is_another_card else nullcontext(),
        cache_artifacts.recording(file.loaded if file else None) as graph.build,
    ):
        yield
    if file and file.loaded and graph.build.came_from(file.loaded):
        graph.is_from_file = True
    elif file and not is_another_card:
        graph.file_note = _MISSING.format(file.path, _why_not(graph, file))


def note_onnx_model(graph: Graph, file: LoadedFile | None) -> None:
    graph.is_from_file = bool(file and graph.onnx and graph.onnx.digest in file.onnx_models)
    if file and not graph.is_from_file:
        graph.file_note = _MISSING.format(file.path, _DIFFERS)


@contextmanager
def _with_kernels_of(file: LoadedFile, graph: Graph) -> Iterator[None]:
    """For a card with another index than the file's. The graph's note tells what it has gained."""
    with ExitStack() as stack:
        if not (problem := support.why_unusable("other_cards")):
            from compile_explorer.torch_private import other_cards

            try:
                saved_on = [torch.device(card).index for card in file.cards]
                stack.enter_context(other_cards.supplying(file.triton_binaries, saved_on, graph.device.index))
            except Exception as error:  # noqa: BLE001 - it becomes the note, and the graph compiles as usual
                problem = one_line(error)
        yield
    if problem:
        gain = f"The file's Triton kernels could not be used ({problem})"
    elif graph.build.why_uncached:
        gain = f"It is in no file, since {graph.build.why_uncached[0]}"
    else:
        needed = other_cards.binaries(graph.build.entries).keys()
        gain = f"The file held {len(needed & file.triton_binaries.keys())} of its {len(needed)} built Triton kernels"
    cards = ", ".join(file.cards)
    graph.file_note = _FOR_ANOTHER_CARD.format(path=file.path, cards=cards, here=graph.device, gain=gain)


def _why_not(graph: Graph, file: LoadedFile) -> str:
    if graph.build.why_uncached:
        return str(graph.build.why_uncached[0])
    if graph.device.type == "cpu" and (threads := torch.get_num_threads()) != file.threads:
        return f"the file is for torch.set_num_threads({file.threads}), and here it is {threads}"
    return _DIFFERS
