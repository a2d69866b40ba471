"""Shows a run's events: a bar in a terminal, and a line for each trial everywhere."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from compile_explorer.errors import ExplorerWarning
from compile_explorer.present.shown import import_rich
from compile_explorer.present.wording import printable
from compile_explorer.results.events import Event, Notice, Progress
from compile_explorer.sessions.pool import Advance, Listener


@contextmanager
def shown_progress(show: bool, stacklevel: int = 4) -> Iterator[Listener]:
    """Gives a listener for events. Notices become warnings at the end, in the caller's thread, after an error too."""
    import_rich()
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    # A notebook paints standard error red.
    file = sys.stdout if Console().is_jupyter else sys.stderr
    console = Console(file=file, force_jupyter=False, markup=False, emoji=False, highlight=False)
    stage = Column(no_wrap=True, overflow="ellipsis", ratio=1)
    bar = progress.Progress(
        progress.BarColumn(16),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False, table_column=stage),
        console=console,
        expand=True,
        transient=True,
        refresh_per_second=2,  # Drawing takes processor time from the steps being timed.
        redirect_stdout=False,
    )
    task = bar.add_task("Starting", total=None)
    notices: dict[str, None] = {}

    def listen(event: Event) -> None:
        match event:
            case Progress(text, is_waiting):
                if is_waiting:  # It may last for as long as another explorer's job does.
                    console.print(f"{printable(text)}.", soft_wrap=True)
                bar.update(task, description=printable(text))
            case Advance(done, total, text) if show:
                bar.update(task, completed=done, total=total)
                console.print(f"[{done}/{total}] {printable(text)}", soft_wrap=True)
            case Notice(text):
                notices[text] = None

    has_bar = show and file.isatty()
    if has_bar:
        bar.start()
    try:
        yield listen
    finally:
        if has_bar:
            bar.stop()
        for notice in notices:
            warnings.warn(notice, ExplorerWarning, stacklevel=stacklevel)
