"""The one place that holds an explorer's state, and tells whoever draws it."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar

from compile_explorer.errors import ExplorerError, ModelError
from compile_explorer.runtime.backends import default_device
from compile_explorer.structure.tree import ModuleTree
from compile_explorer.ui.model import marks
from compile_explorer.ui.model.outline import Outline
from compile_explorer.ui.model.state import State
from compile_explorer.workloads.subject import device_of
from compile_explorer.workloads.workload import Workload

P = ParamSpec("P")
T = TypeVar("T")
Urgency = Literal["if due", "now", "everything"]
"""`everything` includes what is otherwise put off to save time: the plots and the still picture."""


class Store:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.outline = Outline(ModuleTree(workload.skeleton))
        try:
            self.device, self.why_not_runnable = device_of(workload), ""
        except ModelError as error:  # A model without weights can still be planned for.
            self.device, self.why_not_runnable = default_device(), str(error)
        self.state = State(switches=marks.switches(self.outline, {}), expanded=self.outline.first_expanded())
        # Clicks, cells and the session each arrive on a thread of their own.
        self.lock = threading.RLock()
        self.on_redraw: Callable[[Urgency], None] = lambda urgency: None
        self.own_plot: Callable[[Any], None] | None = None
        """Draws on the axes below the tree in the saved picture, for a monitor."""
        self.unraised: Exception | None = None
        """An error that had no caller to reach. The next `wait()` raises it."""

    def update(self, **changes: Any) -> None:
        with self.lock:
            self.state = replace(self.state, **changes)

    def redraw(self, urgency: Urgency = "now") -> None:
        """Call it only from a cell or a message handler: Colab drops what other threads send."""
        self.on_redraw(urgency)

    def fail(self, error: Exception) -> None:
        """Show the error of a click, and keep it for `wait()`."""
        self.unraised = error
        self.update(error=error, notices=(), offer=None)
        self.redraw()

    def answer(self, yes: bool) -> None:
        """Take or decline the offer on screen."""
        offer = self.state.offer
        self.update(offer=None)
        if offer and yes:
            offer.act()
        self.redraw()

    def forgive(self) -> None:
        """The user has moved on from a mistake. A fault in our own code is still raised."""
        if isinstance(self.unraised, ExplorerError):
            self.unraised = None


class HasStore(Protocol):
    store: Store


Owner = TypeVar("Owner", bound=HasStore)


def action(method: Callable[Concatenate[Owner, P], T]) -> Callable[Concatenate[Owner, P], T]:
    """One thing that a user does. Its outcome is drawn, and its error is both shown and raised."""

    @wraps(method)
    def act(part: Owner, /, *args: P.args, **kwargs: P.kwargs) -> T:
        store = part.store
        try:
            with store.lock:
                store.update(error=None, notices=(), offer=None)
                return method(part, *args, **kwargs)
        except ExplorerError as error:
            store.update(error=error)
            raise
        finally:
            store.redraw()

    return act
