"""Seeing a model's calls without hooks, which miss a direct `forward` and switch torch's fast paths off."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn

from compile_explorer.runtime.attaching.attachment import Attachment
from compile_explorer.workloads.inputs import Call

Around = Callable[[str, Call], AbstractContextManager[Any]]


@contextmanager
def intercepting(modules: Mapping[str, nn.Module], around: Around) -> Iterator[None]:
    """Each call of these modules runs inside `around(path, call)`. None may lie within a compiled region."""
    with ExitStack() as stack:
        for path, module in modules.items():
            attachment = Attachment(module, _Runner(path, module.forward, around), owner=None)
            attachment.attach()
            stack.callback(attachment.detach)
        yield


class _Runner:
    def __init__(self, path: str, forward: Callable[..., Any], around: Around) -> None:
        self._path, self._forward, self._around = path, forward, around

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._around(self._path, Call(args, kwargs)):
            return self._forward(*args, **kwargs)

    def traced(self) -> None:
        """A call inside the user's own graph is not seen."""
