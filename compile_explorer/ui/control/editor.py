"""The half of an explorer that edits the plan and moves about the tree."""

import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

from compile_explorer import recipes
from compile_explorer.errors import ExplorerError, ExplorerWarning, ModelError, SelectorError, did_you_mean
from compile_explorer.files import FilePath
from compile_explorer.plans.plan import Plan, Rule
from compile_explorer.plans.regions import resolve
from compile_explorer.plans.settings import Settings
from compile_explorer.runtime.backends import check_settings, default_device
from compile_explorer.structure.selector_syntax import Selector
from compile_explorer.structure.selectors import select_nodes
from compile_explorer.structure.tree import ModuleTree, Node
from compile_explorer.ui.model import editing, marks
from compile_explorer.ui.model.outline import Outline
from compile_explorer.ui.model.state import TABS, Selection, State
from compile_explorer.workloads.subject import device_of
from compile_explorer.workloads.workload import Workload

P = ParamSpec("P")
T = TypeVar("T")
E = TypeVar("E", bound="Editor")
Urgency = Literal["if due", "now", "everything"]
"""`everything` includes what is otherwise put off to save time: the plots and the still picture."""


def action(method: Callable[Concatenate[E, P], T]) -> Callable[Concatenate[E, P], T]:
    """One thing that a user does. Its outcome is drawn, and its error is both shown and raised."""

    @wraps(method)
    def act(self: E, /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            with self._lock:
                self._update(error=None)
                return method(self, *args, **kwargs)
        except ExplorerError as error:
            self._update(error=error)
            raise
        finally:
            self._redraw()

    return act


class Editor:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self._outline = Outline(ModuleTree(workload.skeleton))
        try:
            self._device, self._why_not_runnable = device_of(workload), ""
        except ModelError as error:  # A model without weights can still be planned for.
            self._device, self._why_not_runnable = default_device(), str(error)
        notices = (self._why_not_runnable,) if self._why_not_runnable else ()
        self._state = State(
            switches=marks.switches(self._outline, {}),
            expanded=self._outline.first_expanded(),
            notices=notices,
        )
        # Clicks, cells and the session each arrive on a thread of their own.
        self._lock = threading.RLock()

    @property
    def plan(self) -> Plan:
        """The plan in the tree. One that does not fit the model is refused, and the old one stays."""
        return self._state.plan

    @plan.setter
    @action
    def plan(self, plan: Plan) -> None:
        self._edit(plan)

    @property
    def selector(self) -> str:
        """The text of the selector box. Its matches are highlighted."""
        return self._state.selection.text

    @selector.setter
    def selector(self, text: str) -> None:
        if not isinstance(text, str):
            raise SelectorError(f"The selector box takes text, such as '**.mlp', not {text!r:.80}.")
        if error := self._type(text).error:
            raise SelectorError(error)

    @property
    def matches(self) -> list[str]:
        """The paths that `selector` matches."""
        return [
            path for path, node in self._outline.tree.nodes.items() if node in self._state.selection.nodes
        ]

    @action
    def compile(self, /, selector: Selector | None = None, **settings: Any) -> None:
        """Switch modules on; by default the selector's matches. Settings that are left out stay as they are."""
        rule_selector, nodes = self._target(selector)
        current = self._settings_at(nodes)
        kept = current.changed()
        if settings.get("backend", current.backend) != current.backend:
            kept |= {"mode": None, "options": None}  # They belong to one backend.
        rule = Rule(rule_selector, Settings.of(**kept | settings))
        self._edit(editing.with_rule(self._outline, self.plan, rule))

    @action
    def eager(self, selector: Selector | None = None) -> None:
        """Switch modules off; by default the selector's matches."""
        self._edit(editing.with_rule(self._outline, self.plan, Rule(self._target(selector)[0], None)))

    @action
    def preset(self, name: str) -> None:
        """Start again from "eager", "regional", "regional+rest" or "full"."""
        self._edit(editing.preset_plan(self._outline, name, self._state.usual_settings))

    @action
    def undo(self) -> None:
        if past := self._state.undoable:
            self._adopt(past[-1], undoable=past[:-1], redoable=(*self._state.redoable, self.plan))

    @action
    def redo(self) -> None:
        if future := self._state.redoable:
            self._adopt(future[-1], undoable=(*self._state.undoable, self.plan), redoable=future[:-1])

    @action
    def load_plan(self, path: FilePath) -> None:
        self._edit(Plan.load(path))

    @action
    def load_recipe(self, config: Any, system: str) -> None:
        """Start from another system's configuration, as `ce.recipes.load` reads it."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ExplorerWarning)
            plan = recipes.load(config, system=system, model=self.workload.skeleton)
        self._edit(plan)
        self._update(notices=tuple(str(warning.message) for warning in caught))
        for warning in caught:
            warnings.warn(warning.message, stacklevel=3)

    @action
    def inspect(self, selector: Selector) -> None:
        """Open the detail pane and the settings of one module, or of one repeat group."""
        row = self._outline.row_for(self._target(selector)[1])
        if row is None:
            raise SelectorError(f"{selector!r} matches several modules. Name one, or one whole repeat group.")
        self._update(inspected=row, tab="module", expanded=self._state.expanded | self._outline.above([row]))

    @action
    def expand(self, selector: Selector = "**") -> None:
        """Unfold these modules' rows, and those above them."""
        rows = {self._outline.row_of[node] for node in self._target(selector)[1]}
        self._update(
            expanded=self._state.expanded | self._outline.above(rows) | (rows & self._outline.parents)
        )

    @action
    def collapse(self, selector: Selector = "**") -> None:
        rows = {self._outline.row_of[node] for node in self._target(selector)[1]}
        self._update(expanded=self._state.expanded - rows)

    @action
    def search(self, text: str) -> None:
        """Show only the rows whose name or class holds `text`; "" shows all."""
        self._update(search=str(text))

    @action
    def show(self, tab: str) -> None:
        """Open the tab "results", "module", "history", "export" or "import"."""
        if tab not in TABS:
            raise ExplorerError(f"There is no tab {tab!r}. {did_you_mean(str(tab), TABS)}")
        self._update(tab=tab)

    @action
    def _type(self, text: str, typed: bool = False) -> Selection:
        """Half-typed text is no failure: its error stays in the box. An empty box selects nothing."""
        try:
            nodes = select_nodes(self._outline.tree, text) if text.strip() else set()
            selection = Selection(text, frozenset(nodes), typed=typed)
        except SelectorError as error:
            selection = Selection(text, error=str(error), typed=typed)
        self._update(selection=selection)
        return selection

    def _target(self, selector: Selector | None) -> tuple[str | tuple[str, ...], set[Node]]:
        if selector is None and not (selector := self.selector.strip()):
            raise SelectorError("The selector box is empty. Fill it, or name the modules, as in '@repeated'.")
        if not (nodes := select_nodes(self._outline.tree, selector)):
            raise SelectorError(f"The selector {selector!r} matches nothing. Try it in the selector box.")
        return selector if isinstance(selector, str) else tuple(selector), nodes

    def _settings_at(self, nodes: set[Node]) -> Settings:
        regions = editing.regions_at(self._state.regions, nodes, self._outline)
        return editing.commonest_settings(regions) or self._state.usual_settings

    def _edit(self, plan: Plan) -> None:
        undoable = self._state.undoable if plan == self.plan else (*self._state.undoable, self.plan)
        self._adopt(plan, undoable=undoable, redoable=())

    def _adopt(self, plan: Plan, **history: tuple[Plan, ...]) -> None:
        regions = resolve(self._outline.tree, plan)
        for settings in {*(rule.settings for rule in plan.rules), plan.function_settings}:
            if settings is not None:
                check_settings(settings, self._device)
        self._plan_changes(plan)
        usual = editing.commonest_settings(regions.values()) or self._state.usual_settings
        self._update(
            plan=plan,
            regions=regions,
            switches=marks.switches(self._outline, regions),
            usual_settings=usual,
            notices=(),
            **history,
        )

    def _update(self, **changes: Any) -> None:
        with self._lock:
            self._state = replace(self._state, **changes)

    def _plan_changes(self, plan: Plan) -> None:
        """Called with a checked plan, before it takes effect."""

    def _redraw(self, urgency: Urgency = "now") -> None:
        """Called after each action."""
