"""The state that is shown, and `action`, which marks the functions that change it."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

import torch

from compile_explorer.errors import ExplorerError
from compile_explorer.plans.plan import Plan
from compile_explorer.present.document import Document
from compile_explorer.runtime.kernels.listing import Kernels
from compile_explorer.runtime.region_kernels import kernels_at
from compile_explorer.structure.tree import ModuleTree
from compile_explorer.ui.model import marks
from compile_explorer.ui.model.outline import Outline
from compile_explorer.ui.model.state import State

Urgency = Literal["if due", "now", "everything"]
"""`everything` also draws what is otherwise put off: the plots, and the picture for a saved notebook."""


class Store(ABC):
    """The explorer and the monitor have a subclass each, which says where their plan is kept."""

    def __init__(self, name: str, tree: ModuleTree, device: torch.device) -> None:
        self.name, self.outline, self.device = name, Outline(tree), device
        self._state = State(switches=marks.switches(self.outline, {}), expanded=self.outline.first_expanded())
        # Clicks, cells and the session each arrive on a thread of their own.
        self.lock = threading.RLock()
        self.on_redraw: Callable[[Urgency], None] = lambda urgency: None
        self.own_blocks: Callable[[], Document] = list
        """The monitor's plots and tables, which go below the tree in the picture for a saved notebook."""
        self.unraised: Exception | None = None
        """An error that had no caller to reach. The next `wait()` raises it."""

    @property
    def state(self) -> State:
        return self._state

    @abstractmethod
    def put_plan(self, plan: Plan, **history: tuple[Plan, ...]) -> None:
        """Make a checked plan the `state.plan`, with `history` as its `undoable` and `redoable`."""

    def kernels(self, path: str) -> Kernels | None:
        """Of a module, in what ran last. None where that has not told them."""
        result = self._state.activity and self._state.activity.result
        return kernels_at(path, result.kernels) if result and result.kernels else None

    def update(self, **changes: Any) -> None:
        with self.lock:
            if "tab" in changes:
                changes["tab_openings"] = self._state.tab_openings + 1
            self._state = replace(self._state, **changes)

    def say(self, *texts: str) -> None:
        self.update(notices=(*self._state.notices, *texts))

    def redraw(self, urgency: Urgency = "now") -> None:
        """Call this only from a cell or a message handler: Colab is reported to drop what other threads send."""
        self.on_redraw(urgency)

    def fail(self, error: Exception) -> None:
        """Show the error of a click, and keep it for `wait()`."""
        self.unraised = error
        self.update(error=error, notices=(), offer=None)
        self.redraw()

    def answer(self, yes: bool) -> None:
        """Take or decline the offer on screen."""
        offer = self._state.offer
        self.update(offer=None)
        if offer and yes:
            offer.act()
        self.redraw()

    def drop_user_error(self) -> None:
        """The user has moved on from a mistake, so `wait()` need not raise it. It still raises a fault of ours."""
        if isinstance(self.unraised, ExplorerError):
            self.unraised = None


S = TypeVar("S", bound=Store)
P = ParamSpec("P")
T = TypeVar("T")


def action(function: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """One thing that a user does, by a click or a method. Its outcome is drawn; its error is shown and raised."""

    @wraps(function)
    def act(store: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            with store.lock:
                store.update(error=None, notices=(), offer=None)
                return function(store, *args, **kwargs)
        except ExplorerError as error:
            store.update(error=error)
            raise
        finally:
            store.redraw()

    return act
