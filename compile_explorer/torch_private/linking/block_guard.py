"""What runs in every call of a linked model, for the blocks of which Dynamo's own guards know nothing."""

from collections.abc import Mapping

from compile_explorer.torch_private.linking.reusable_guards import Locals
from compile_explorer.torch_private.linking.tracing import ModelTrace


class BlockGuard:
    """Dynamo guards that the model still holds these very blocks."""

    def __init__(self, trace: ModelTrace, paths: Mapping[int, str]) -> None:
        self._shared = list(trace.shared.values())
        self._indices = trace.indices
        self._paths = paths

    def __call__(self, frame_locals: Locals) -> str | None:
        """The first check that fails."""
        for shared in self._shared:
            blocks = [block() for block in shared.blocks]
            if (position := shared.guards.first_misfit(frame_locals, blocks)) is not None:
                if (block := blocks[position]) is None:
                    return "a block that it called is still there"
                return shared.guards.failed_guard(frame_locals, block, self._paths[id(block)])
        for reference, read, expected in self._indices:
            try:
                found = read(reference())
            except (AttributeError, LookupError):
                found = ()
            if not all(type(index) is int for index in found) or found != expected:
                return f"{self._paths.get(id(reference()))} gives its cache the index {expected[0]}"
        return None
