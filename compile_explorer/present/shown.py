"""Documents as text. rich is imported only when the first is rendered."""

import random
import sys
from abc import ABC, abstractmethod
from functools import cache

from compile_explorer.present.document import Document


class Shown(ABC):
    """Its `repr` is its document as plain text, and `rich.print` shows that document too."""

    @abstractmethod
    def document(self) -> Document: ...

    def __repr__(self) -> str:
        return as_text(self.document())

    def __rich__(self) -> object:
        import_rich()
        from compile_explorer.present.terminal import renderable

        return renderable(self.document())


def as_text(document: Document) -> str:
    import_rich()
    from compile_explorer.present.terminal import plain

    return plain(document)


def show(document: Document) -> None:
    """Prints it. A file or a pipe gets plain text, so that no line depends on a window's width."""
    import_rich()
    from compile_explorer.present.terminal import Console, plain, renderable

    if sys.stdout.isatty():
        Console().print(renderable(document), crop=False)
    else:
        print(plain(document))


@cache
def import_rich() -> None:
    """rich draws from `random` as it is imported, which may be in the middle of the user's run."""
    state = random.getstate()
    try:
        import rich.console  # noqa: F401
    finally:
        random.setstate(state)
