"""Grouping a model's calls into steps. It needs no notebook."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from torch import Tensor, is_grad_enabled, nn

from compile_explorer.errors import ExplorerError
from compile_explorer.monitoring import own_compiles
from compile_explorer.monitoring.backwards import Backwards
from compile_explorer.monitoring.card_clock import CardClock
from compile_explorer.monitoring.guard import log
from compile_explorer.monitoring.plan_keeper import PlanKeeper
from compile_explorer.monitoring.recent_calls import RecentCalls, decides_shapes, shapes_of
from compile_explorer.monitoring.step import Kind, Shapes, Step
from compile_explorer.monitoring.timeline import Timeline
from compile_explorer.monitoring.watched_methods import WatchedMethods
from compile_explorer.plans.plan import Plan
from compile_explorer.runtime import in_force
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.structure.pipelines import Model, as_module
from compile_explorer.structure.tree import ModuleTree
from compile_explorer.torch_private import modes
from compile_explorer.torch_private.enclosing import never_compile
from compile_explorer.torch_private.modules import is_compile_wrapper

LONGEST_WAIT_STEPS = 64
"""How long a change of plan waits for a backward that may never come."""
_LISTEN_EVERY_S, _FIRST_STEPS = 0.02, 64
_WRAPPED = (
    "The model is called through a torch.compile wrapper that the monitor was not given, so the tree does not "
    "show that compile, and a plan cannot replace it. Monitor what torch.compile returned, or leave it out."
)

_open: "weakref.WeakSet[Recorder]" = weakref.WeakSet()


@dataclass(slots=True)
class _Thread:
    is_in_call: bool = False
    explicit_step: Step | None = None
    """The step that `applied.step()` holds open."""
    step: Step | None = None
    """The last that this thread has started."""
    is_in_own_work: bool = False


class _Local(threading.local):
    """Its attributes are slow to reach, so it has only one."""

    def __init__(self) -> None:
        self.thread = _Thread()


_LastCall = tuple[list[Any] | None, Shapes, Callable[[], None] | None]
"""Its signature, its shapes, and how to add it to the recent calls. One just like it needs no closer look."""


class Recorder:
    def __init__(self, model: Model, is_for_run: bool = False) -> None:
        """Closes any other recorder with the same `is_for_run` on these modules, as when a cell is run again."""
        self.is_for_run = is_for_run
        self.model = as_module(model)
        self.tree = ModuleTree(self.model)
        self.name = self.tree.root.inner.class_name
        self.modules = {node.module for node in self.tree.nodes.values()}
        for other in list(_open):
            if other.is_for_run == is_for_run and not other.modules.isdisjoint(self.modules):
                other.name += ", before it was wrapped" * is_for_run
                other.close()
        self.timeline, self.backwards = Timeline(CardClock(self.model)), Backwards()
        self.recent = None if is_for_run else RecentCalls()
        self.compiling: tuple[str, float] | None = None
        self.problems: list[str] = []
        self.between_steps: list[Callable[[], None]] = []
        """Called between steps, soon at most every 20 ms. Their time counts in none. One that raises is dropped."""
        self.on_compiling: list[Callable[[], None]] = []
        self.before_closing: list[Callable[[], None]] = []
        self.after_closing: list[Callable[[], None]] = []
        self.is_stepping = self.is_closed = False
        self._final_statuses: dict[str, RegionStatus] = {}
        self._last_call: _LastCall = (None, {}, None)
        self._next_listening = 0.0
        self._local, self._lock = _Local(), threading.RLock()
        self.keeper = PlanKeeper(self.model, self.tree, self.timeline, self._set_compiling)
        self.methods = WatchedMethods(self.model, self.tree, self, self.timeline.add_compile)
        with ExitStack() as cleanup:
            cleanup.enter_context(own_compiles.watching(self.timeline.add_compile))
            cleanup.callback(self.keeper.close)
            cleanup.callback(self.methods.close)
            self._read_plan()
            self._cleanup = cleanup.pop_all()
        _open.add(self)
        in_force.step_followers.add(self)

    @property
    def is_in_call(self) -> bool:
        """On this thread."""
        return self._local.thread.is_in_call

    def steps(self) -> list[Step]:
        with self._lock:
            return self.timeline.steps(perf_counter())

    def statuses(self) -> dict[str, RegionStatus]:
        if self.is_closed:
            return self._final_statuses
        found = self.methods.statuses() | self.keeper.statuses()
        return {path: found[path] for path in self.tree.nodes if path in found}

    def refresh(self) -> None:
        """Catch up with what the user has applied, undone or compiled since the last step."""
        with self._lock:
            may_differ = not self.is_stepping or self.keeper.is_outdated or self.methods.is_outdated
            if may_differ and not (self.is_closed or self._local.thread.is_in_call):
                self._read_plan()

    def rest(self) -> None:
        """Ends the open step, since the loop has stopped for now, as at the end of a cell."""
        with self._lock:
            self.timeline.end(perf_counter())
            self.backwards.forget()
            self.compiling, self.is_stepping = None, False
            self.keeper.try_remedies()

    def close(self) -> None:
        with self._lock:
            if not self.is_closed:
                self.rest()
                self._call_listeners(self.before_closing)
                try:
                    self._final_statuses = self.statuses()
                finally:
                    self.is_closed = True
                    self._cleanup.close()
                    _open.discard(self)
                    in_force.step_followers.discard(self)
                self._call_listeners(self.after_closing)

    def enter(self, module: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """With `leave` it runs in every step, on cold caches, where each Python call costs about a microsecond."""
        thread = self._local.thread
        if thread.is_in_call:
            return None
        try:
            if modes.is_replay():
                if modes.is_in_backward() and (repeated := self.timeline.open):
                    repeated.kind = "train"  # A reentrant checkpoint ran its forward without gradients.
                return None
            if modes.is_in_compile_wrapper():
                self._note_compile_wrapper(module)
            has_gradients = is_grad_enabled()
            is_training = has_gradients and getattr(module, "training", False)
            kind: Kind = "generate" if method == "generate" else "train" if is_training else "eval"
            signature = [module, method, kind, has_gradients, *kwargs]
            try:
                for value in (*args, *kwargs.values()):
                    signature.append(value.shape if type(value) is Tensor else type(value))
            except RuntimeError:  # A nested tensor has no shape, so the call is like no other.
                signature.append(object())
            with self._lock:
                if thread.explicit_step is None and not self.methods.late_call:
                    step = self._start(kind, thread)
                else:
                    step = self._longer_step(kind, thread)
                    signature[2] = step.kind
                if not step.shapes:
                    last_signature, step.shapes, add_to_recent = self._last_call
                    if signature != last_signature:
                        self._note_call(step, signature, (module, method), (args, kwargs))
                    elif add_to_recent:
                        add_to_recent()
                if step.is_on_card:
                    self.timeline.card.enter_call()
        except Exception as error:  # noqa: BLE001 - it is reported
            self._give_up(error)
            return None
        thread.is_in_call = True
        return thread, step, perf_counter()

    def leave(self, entered: tuple[_Thread, Step, float] | None, output: Any) -> None:
        if entered is None:
            return
        thread, step, started = entered
        now, thread.is_in_call = perf_counter(), False
        if step.device_ms is None:
            step.call_ms += 1000.0 * (now - started)
        try:
            if step.is_on_card:
                with self._lock:
                    self.timeline.card.leave_call(step)
            if now >= self.timeline.memory.next_time:
                self._read_memory(step, now)
            if output is not None and is_grad_enabled():
                self.backwards.expect(output, step, self.keeper.requested is not None)
        except Exception as error:  # noqa: BLE001 - it is reported
            self._give_up(error)

    @contextmanager
    def own_work(self) -> Iterator[None]:
        """What the loop itself asks of the monitor, such as a change of plan, counts in no step's time."""
        thread, timeline = self._local.thread, self.timeline
        if (step := thread.step) is None or step is not timeline.open or thread.is_in_own_work:
            yield
            return
        began, thread.is_in_own_work = perf_counter(), True
        try:
            with timeline.card.left_out():
                yield
        finally:
            thread.is_in_own_work = False
            if step is timeline.open:
                timeline.leave_out(seconds := perf_counter() - began)
                step.call_ms -= 1000 * seconds * thread.is_in_call

    @contextmanager
    def explicit_step(self, model: nn.Module) -> Iterator[None]:
        """`applied.step()` of a plan on `model`."""
        thread = self._local.thread
        is_ours = model in self.modules or not self.modules.isdisjoint(model.modules())
        if not is_ours or thread.explicit_step or thread.is_in_call:
            yield
            return
        try:
            with self._lock:
                thread.explicit_step = self._start("eval", thread)
        except Exception as error:  # noqa: BLE001 - it is reported
            self._give_up(error)
        try:
            yield
        finally:
            with self._lock:
                if self.timeline.open is thread.explicit_step:
                    self.timeline.end(perf_counter())
                thread.explicit_step = None

    def _start(self, kind: Kind, thread: _Thread) -> Step:
        timeline, keeper, now = self.timeline, self.keeper, perf_counter()
        self.is_stepping = True
        timeline.end(now)
        if keeper.is_outdated or self.methods.is_outdated:
            self._read_plan()
        if now >= self._next_listening or timeline.count < _FIRST_STEPS:
            self._next_listening = now + _LISTEN_EVERY_S
            self._call_listeners(self.between_steps)
        if keeper.requested is not None:
            self._switch_unless_backward_is_due(keeper.requested)
        thread.step = step = timeline.start(kind, keeper.changes[-1].number, perf_counter())
        return step

    def _longer_step(self, kind: Kind, thread: _Thread) -> Step:
        """That of `applied.step()`, or of a method of the model that was under way before it could be wrapped."""
        step = thread.explicit_step
        if step is None and self.methods.is_in_counted_call():
            step = self.timeline.open
        if step is None:
            step = self._start("generate" if self.methods.late_method() == "generate" else kind, thread)
        if step.kind == "eval":
            step.kind = kind
        return step

    def _note_call(
        self, step: Step, signature: list[Any], callee: tuple[Any, str], call: tuple[Any, Any]
    ) -> None:
        began, (args, kwargs) = perf_counter(), call
        step.shapes = shapes_of(*callee, args, kwargs)
        add_to_recent = self.recent.add(step, callee, call, began) if self.recent else None
        may_repeat = (add_to_recent or not self.recent) and decides_shapes((*args, *kwargs.values()))
        self._last_call = (signature if may_repeat else None, step.shapes, add_to_recent)
        self.timeline.leave_out(perf_counter() - began)

    def _note_compile_wrapper(self, called: Any) -> None:
        if not (self.is_for_run or is_compile_wrapper(called) or _WRAPPED in self.problems):
            self.problems.append(_WRAPPED)
            log.warning(_WRAPPED)

    def _read_memory(self, step: Step, now: float) -> None:
        with self._lock:
            card = self.timeline.card.measured_device
            if step is self.timeline.open and (card or not step.is_on_card):
                self.timeline.memory.read(step.index, card, now)
                self.timeline.leave_out(perf_counter() - now)

    def _switch_unless_backward_is_due(self, plan: Plan) -> None:
        keeper = self.keeper
        if plan != keeper.plan and self.backwards.is_one_due() and keeper.waited_steps < LONGEST_WAIT_STEPS:
            keeper.waited_steps += 1
            return
        try:
            if plan != keeper.plan:
                with self.methods.renewed():
                    keeper.switch(plan)
        except Exception as error:  # noqa: BLE001 - it is reported
            self._report(error, "The monitor could not change the plan, so the one before stays.")
        finally:
            if keeper.requested is plan:  # Another thread may have asked for the next one meanwhile.
                keeper.requested = None

    def _read_plan(self) -> None:
        with self.methods.renewed():
            self.keeper.read()

    def _set_compiling(self, path: str | None) -> None:
        self.compiling = None if path is None else (path, perf_counter())
        if path is not None:
            self._call_listeners(self.on_compiling)

    def _call_listeners(self, listeners: list[Callable[[], None]]) -> None:
        for listener in tuple(listeners):
            try:
                listener()
            except Exception as error:  # noqa: BLE001 - it is reported
                listeners.remove(listener)
                self._report(error, "A part of the monitor has failed, and is switched off.")

    def _give_up(self, error: Exception) -> None:
        """The plan stays until `close`, since a backward may be due."""
        self._report(error, "The monitor has failed, and records no more.")
        self.methods.close()

    def _report(self, error: Exception, consequence: str) -> None:
        details = None if isinstance(error, ExplorerError) else error
        self.problems[:] = [*self.problems[-9:], f"{consequence} {repr(error) if details else error}"]
        log.error("%s Your program goes on. %s", consequence, error, exc_info=details)


never_compile(Recorder.enter)
never_compile(Recorder.leave)
