"""Reading and changing a monitored model's plan, and restoring the user's own when the monitor closes."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial

from torch import nn

from compile_explorer.monitoring.guard import never_raising
from compile_explorer.monitoring.own_compiles import FIRST_CALL
from compile_explorer.monitoring.timeline import Timeline
from compile_explorer.monitoring.totals import KEPT_PLANS
from compile_explorer.plans.plan import Plan
from compile_explorer.runtime import in_force
from compile_explorer.runtime.apply import Applied, apply, keep_fallbacks, plans_set_aside
from compile_explorer.runtime.attaching.user_compiles import without_compiled_methods, without_user_compiles
from compile_explorer.runtime.kernels.listing import Kernels
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.structure.tree import ModuleTree


@dataclass(frozen=True, eq=False)
class Change:
    step: int
    """The first under this plan."""
    number: int
    plan: Plan

    @cached_property
    def code(self) -> str:
        return repr(self.plan)


class PlanKeeper:
    def __init__(
        self,
        model: nn.Module,
        tree: ModuleTree,
        timeline: Timeline,
        on_compiling: Callable[[str | None], None],
    ) -> None:
        self._model, self._tree = model, tree
        self._timeline, self._on_compiling = timeline, on_compiling
        self.changes = deque([Change(0, 1, Plan())], KEPT_PLANS)
        self.requested: Plan | None = None
        """A plan that waits for the start of a step."""
        self.waited_steps = 0
        self._users_plan = Plan()
        self._followed: list[Applied] = []
        self._watchers = ExitStack()
        self._users_set_aside: ExitStack | None = None
        self._users: list[Applied] = []
        self._own: Applied | None = None
        self._revision = -1

    @property
    def plan(self) -> Plan:
        """The one that runs."""
        return self.changes[-1].plan

    @property
    def chosen(self) -> Plan:
        """The one that the user sees and edits: the requested plan, or else the one that runs."""
        requested = self.requested
        return self.plan if requested is None else requested

    @property
    def is_outdated(self) -> bool:
        """Whether any plan has been applied or undone since `read`."""
        return self._revision != in_force.plans.revision

    def read(self) -> None:
        """Follow what is on the model now. A plan that the user has applied since is theirs to undo."""
        present = in_force.reaching(self._model)
        if self._users_set_aside and present != [self._own]:
            if present:
                for earlier in self._users:
                    earlier.undo()
            self._restore_users_plan()
        if self._users_set_aside is None:
            self._users_plan = Plan.from_model(self._model)
            self._record(self._users_plan)
        self._follow()

    def request(self, plan: Plan) -> None:
        self.requested, self.waited_steps = plan, 0

    def switch(self, plan: Plan) -> None:
        """Applies `plan` now. If that fails, the previous plan stays."""
        if plan == self._users_plan:
            self._restore_users_plan()
        else:
            was_set_aside = self._users_set_aside is not None
            if not was_set_aside:
                self._set_aside()
            try:
                earlier, self._own = self._own, apply(self._model, plan)
            except Exception:
                if not was_set_aside:
                    self._restore_users_plan()
                raise
            if earlier and earlier is not self._own:
                earlier.undo()
                keep_fallbacks(earlier, self._own)
        self._record(plan)
        self._follow()

    def statuses(self) -> dict[str, RegionStatus]:
        found = {}
        for applied in self._followed:
            for status in applied._statuses().values():
                if (path := self._path(applied, status.path)) is not None:
                    found[path] = replace(status, path=path)
        return found

    def try_remedies(self) -> None:
        """`statuses` never traces, since it is also read while the loop runs."""
        for applied in self._followed:
            applied._context.try_remedies()

    def kernels(self, path: str) -> Kernels | None:
        module = self._tree.nodes[path].module
        found = (a.kernels(own) for a in self._followed for own, held in a._paths.items() if held is module)
        return max(found, key=lambda kernels: len(kernels.graphs), default=None)

    def close(self) -> None:
        self._watchers.close()
        self._restore_users_plan()

    def _record(self, plan: Plan) -> None:
        """Number the plan that is now on the model. One under which no step ran gives up its number."""
        changes, last, step = self.changes, self.changes[-1], self._timeline.count
        if plan == last.plan:
            return
        if last.step < step:
            changes.append(Change(step, last.number + 1, plan))
        elif len(changes) > 1 and changes[-2].plan == plan:
            changes.pop()
        else:
            changes[-1] = replace(last, plan=plan)

    def _set_aside(self) -> None:
        self._users, self._users_set_aside = in_force.reaching(self._model), ExitStack()
        self._users_set_aside.enter_context(plans_set_aside(self._model))
        self._users_set_aside.enter_context(without_user_compiles(self._model))
        self._users_set_aside.enter_context(without_compiled_methods(self._model))

    def _restore_users_plan(self) -> None:
        own, set_aside, self._own, self._users_set_aside = self._own, self._users_set_aside, None, None
        if own:
            own.undo()
        if set_aside:
            set_aside.close()

    def _follow(self) -> None:
        self._watchers.close()
        self._followed, self._revision = in_force.reaching(self._model), in_force.plans.revision
        for applied in self._followed:
            watcher = never_raising(partial(self._on_status, applied, applied._statuses()))
            applied.watch(watcher)
            self._watchers.callback(applied._context.watchers.remove, watcher)

    def _on_status(
        self, applied: Applied, last: dict[str, RegionStatus], status: RegionStatus, compiling: bool
    ) -> None:
        path = self._path(applied, status.path) or status.path
        if not compiling:
            before, last[status.path] = last.get(status.path, RegionStatus(path)), status
            if (seconds := status.compile_s - before.compile_s) > 0:
                causes = dict.fromkeys(each.cause for each in status.recompiles[len(before.recompiles) :])
                outcome = ", and it fell back" if status.state == "fell_back" else ""
                self._timeline.add_compile(path, f"{'; '.join(causes) or FIRST_CALL}{outcome}", seconds)
        self._on_compiling(path if compiling else None)

    def _path(self, applied: Applied, path: str) -> str | None:
        """In our tree, since the plan may be on a part of the model, or on a wrapper around it."""
        module = applied._regions[path][0] if path in applied._regions else None
        return node.path if module is not None and (node := self._tree.node_of(module)) else None
