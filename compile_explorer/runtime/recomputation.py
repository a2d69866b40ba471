"""What ran in a checkpoint's forward, so that its recomputation can run the same.

A checkpoint matches saved tensors by their order. Eager and each graph save other ones, so a recomputation that
runs anything else gives an error or, where the shapes happen to agree, wrong gradients.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from compile_explorer.runtime.attachment import Attachment
from compile_explorer.runtime.calls import CallRecord
from compile_explorer.torch_private import checkpoints

_ATTRIBUTE = "compile_explorer_ledger"


class Forward(NamedTuple):
    call: CallRecord
    repeat: Callable[[CallRecord, tuple[Any, ...], dict[str, Any]], Any]
    """Of the region that served it, whose plan may have been undone or replaced since."""


class _Ledger:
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
    if (ledger := getattr(checkpoint.state, _ATTRIBUTE, None)) is None:
        setattr(checkpoint.state, _ATTRIBUTE, ledger := _Ledger())
        checkpoints.around_each_recomputation(checkpoint.state, ledger.recomputing)
    ledger.forwards[id(forward.call.region.identity())].append(forward)
    if attachment:
        ledger.attachments[attachment] = None


def recall(checkpoint: checkpoints.Checkpoint, target: object) -> Forward | None:
    """The next call of this module or function. None if the forward ran without a plan on it."""
    ledger: _Ledger | None = getattr(checkpoint.state, _ATTRIBUTE, None)
    return next(ledger.still_to_repeat.get(id(target), iter(())), None) if ledger else None
