"""What ran in a checkpoint's forward, so that its recomputation can run the same.

A checkpoint matches saved tensors by their order. Eager and each graph save other ones, so a recomputation that
runs anything else gives an error or, where the shapes happen to agree, wrong gradients.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from compile_explorer.errors import CompileError
from compile_explorer.runtime.attaching.attachment import Attachment
from compile_explorer.runtime.calls import RegionCall
from compile_explorer.runtime.compiling.compiled_graph import CompiledGraph
from compile_explorer.runtime.compiling.versions import Bind
from compile_explorer.torch_private import checkpoints
from compile_explorer.torch_private.dynamo.compiled_code import CompiledCode, Locals

_ATTRIBUTE = "compile_explorer_forwards"


class Forward(NamedTuple):
    call: RegionCall
    repeat: Callable[[RegionCall, tuple[Any, ...], dict[str, Any]], Any]
    """Of the region that served it, whose plan may have been undone or replaced since."""


class _Forwards:
    def __init__(self) -> None:
        self.forwards: dict[int, list[Forward]] = defaultdict(list)
        self.attachments: dict[Attachment, None] = {}
        self.still_to_repeat: dict[int, Iterator[Forward]] = {}

    @contextmanager
    def recomputing(self) -> Iterator[None]:
        self.still_to_repeat = {target: iter(forwards) for target, forwards in self.forwards.items()}
        with ExitStack() as stack:
            for attachment in self.attachments:
                if not attachment.is_on:
                    attachment.attach()
                    stack.callback(attachment.detach)
            yield


def remember(checkpoint: checkpoints.Checkpoint, forward: Forward, attachment: Attachment | None) -> None:
    if (known := getattr(checkpoint.state, _ATTRIBUTE, None)) is None:
        setattr(checkpoint.state, _ATTRIBUTE, known := _Forwards())
        checkpoints.around_each_recomputation(checkpoint.state, known.recomputing)
    known.forwards[id(forward.call.region.identity())].append(forward)
    if attachment:
        known.attachments[attachment] = None


def recall(checkpoint: checkpoints.Checkpoint, target: object) -> Forward | None:
    """The next call of this module or function. None if the forward ran without a plan on it."""
    known: _Forwards | None = getattr(checkpoint.state, _ATTRIBUTE, None)
    return next(known.still_to_repeat.get(id(target), iter(())), None) if known else None


class Replay:
    """Runs a region's one graph where its guards no longer hold, as after a hook was removed or a table built."""

    def __init__(self, built: CompiledGraph, code: CompiledCode, bind: Bind | None) -> None:
        self._built = built
        self._code = code
        self._bind = bind

    def save_again(self, frame_locals: Locals, name: str) -> None:
        """Gives the checkpoint the tensors that the forward saved. If it wants no others, it stops us here."""
        try:
            if self._bind and (unmet := self._bind(frame_locals)):
                raise LookupError(unmet)
            inputs = [self._code.evaluate(source, frame_locals) for source in self._built.input_sources]
        except (AttributeError, LookupError, NameError, TypeError) as error:
            raise unrepeatable(name, f"An input of its graph is gone ({error!r}).") from error
        before = _random_state(self._built.graph.device)
        self._built.run(*inputs)
        if not all(map(torch.equal, before, _random_state(self._built.graph.device))):
            raise unrepeatable(name, "It has changed since, and draws random numbers.")


def unrepeatable(name: str, why: str) -> CompileError:
    return CompileError(
        f"{name} ran compiled in a checkpoint's forward, and its gradients would be wrong if the recomputation "
        f"ran anything else. {why}"
    )


def _random_state(device: torch.device) -> list[torch.Tensor]:
    on_device = [torch.get_device_module(device).get_rng_state(device)] if device.type != "cpu" else []
    return [torch.get_rng_state(), *on_device]
