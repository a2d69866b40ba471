"""A real trial of the recent calls, in an explorer below the monitor."""

from compile_explorer.ui.explorer.explorer import Explorer
from compile_explorer.ui.monitor.following import Following
from compile_explorer.ui.widgets.view import View


class Trial:
    def __init__(self, following: Following) -> None:
        self._following = following
        self.explorer: Explorer | None = None
        self.is_asked = False
        self.must_wait = False
        """Set while clicks are handled in the middle of a cell."""

    def show_in(self, view: View) -> None:
        self._box = view.kit.stack(classes=("ce-trial",))
        view.widget.children += (self._box,)

    def ask(self) -> None:
        """Beside a running loop, each would slow the other, and the weights would change while they are copied."""
        self._following.workload()
        self.is_asked = True
        if not self.must_wait:
            self.start_if_asked()
        self._following.controls.store.redraw()

    def start_if_asked(self) -> None:
        if self.is_asked:
            self.is_asked = False
            if self.explorer:
                self.explorer.close()
            self.explorer = explorer = Explorer(
                self._following.workload(), self._following.read().plan, False
            )
            self._box.children = (explorer.widget,)
            explorer.run()
