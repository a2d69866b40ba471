"""Setting aside what the user compiled with `torch.compile` or `Module.compile`."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from compile_explorer.torch_private import modules as private


@contextmanager
def without_user_compiles(model: nn.Module, around: Iterable[nn.Module] | None = None) -> Iterator[int]:
    """Runs them eager, and gives their number. With `around`, only those that hold one of these modules."""
    held = None if around is None else set(around)
    compiled = [
        module
        for module in model.modules()
        if private.is_compiled(module) and (held is None or not held.isdisjoint(module.modules()))
    ]
    with ExitStack() as suspended:
        for module in compiled:
            suspended.enter_context(private.compile_suspended(module))
        yield len(compiled)
