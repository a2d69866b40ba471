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
        if private.is_compiled(module) and not private.is_suspended(module)
        if held is None or not held.isdisjoint(module.modules())
    ]
    with ExitStack() as suspended:
        for module in compiled:
            suspended.enter_context(private.compile_suspended(module))
        yield len(compiled)


@contextmanager
def without_compiled_methods(model: nn.Module) -> Iterator[None]:
    """The same for each `module.forward = torch.compile(module.forward)`."""
    swaps = [
        (vars(module), name, compiled, eager)
        for module in model.modules()
        for name, compiled in vars(module).items()
        if (eager := private.method_compiled_in(compiled))
    ]
    for attributes, name, _, eager in swaps:
        attributes[name] = eager
    try:
        yield
    finally:
        for attributes, name, compiled, eager in swaps:
            if attributes.get(name) is eager:
                attributes[name] = compiled
