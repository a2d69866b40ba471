"""`measure --save-compiled`."""

from collections.abc import Callable

from compile_explorer.errors import FileError
from compile_explorer.file_kinds import Kind, save
from compile_explorer.files import FilePath
from compile_explorer.results.events import Compiled, Event, Notice


class CompiledCode:
    """Keeps the code that a trial sends, and passes its other events on."""

    def __init__(self, show: Callable[[Event], object]) -> None:
        self._show = show
        self._content: bytes | None = None

    def listen(self, event: Event) -> None:
        if not isinstance(event, Compiled):
            self._show(event)
            return
        self._content = event.content
        for caveat in event.caveats:
            self._show(Notice(caveat))

    def save(self, path: FilePath, *, overwrite: bool = False) -> None:
        if self._content is None:
            raise FileError(f"{path} is not written: the trial has no code of Inductor's to save.")
        save(path, self._content, Kind.COMPILED, overwrite)
