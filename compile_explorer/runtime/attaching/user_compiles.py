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
        if _is_running_compiled(module) or private.compiled_methods(module)
        if held is None or not held.isdisjoint(module.modules())
    ]
    with ExitStack() as suspended:
        for module in compiled:
            if _is_running_compiled(module):
                suspended.enter_context(private.compile_suspended(module))
            for name in private.compiled_methods(module):
                suspended.enter_context(private.method_compile_suspended(module, name))
        yield len(compiled)


@contextmanager
def without_compiled_methods(model: nn.Module) -> Iterator[None]:
    """The same for each `module.forward = torch.compile(module.forward)`."""
    with ExitStack() as suspended:
        for module in model.modules():
            for name in [name for name, value in vars(module).items() if private.method_compiled_in(value)]:
                suspended.enter_context(private.method_compile_suspended(module, name))
        yield


def _is_running_compiled(module: nn.Module) -> bool:
    return private.is_compiled(module) and not private.is_suspended(module)
