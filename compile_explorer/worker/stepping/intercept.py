"""Seeing a model's calls without hooks, which miss a direct `forward` and switch torch's fast paths off."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import nn

from compile_explorer.runtime.attaching.attachment import Attachment
from compile_explorer.workloads.inputs import Call

Around = Callable[[str, Call], AbstractContextManager[Any] | None]
After = Callable[[str, Any], None]


@contextmanager
def intercepting(
    modules: Mapping[str, nn.Module], around: Around, after: After | None = None
) -> Iterator[None]:
    """`around(path, call)` comes before each call, and may give a context for it. `after(path, output)` follows.

    None of the modules may lie within a compiled region.
    """
    with ExitStack() as stack:
        for path, module in modules.items():
            attachment = Attachment(module, _Runner(path, module.forward, around, after), owner=None)
            attachment.attach()
            stack.callback(attachment.detach)
        yield


class _Runner:
    def __init__(self, path: str, forward: Callable[..., Any], around: Around, after: After | None) -> None:
        self._path, self._forward, self._around, self._after = path, forward, around, after

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._around(self._path, Call(args, kwargs)) or nullcontext():
            output = self._forward(*args, **kwargs)
        if self._after:
            self._after(self._path, output)
        return output

    def traced(self) -> None:
        """A call inside the user's own graph is not seen."""
