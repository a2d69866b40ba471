"""Finding the models that a program calls, and putting a recorder and the plan on each."""

import gc
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from compile_explorer.errors import ExplorerError, SelectorError
from compile_explorer.monitoring import own_compiles
from compile_explorer.monitoring.guard import log
from compile_explorer.monitoring.ranks import Ranks
from compile_explorer.monitoring.recorder import Recorder
from compile_explorer.plans.plan import Plan
from compile_explorer.plans.regions import resolve
from compile_explorer.present.wording import some
from compile_explorer.runtime.attaching.method_wrappers import listened_to
from compile_explorer.structure.pipelines import Model, as_module
from compile_explorer.structure.tree import ModuleTree
from compile_explorer.torch_private import modes
from compile_explorer.torch_private.enclosing import never_compile

MOST_MODELS = 32
_STEPS_WHILE_YOUNG = 64


class Found(NamedTuple):
    ranks: Ranks
    errors: list[str]
    misfit: str
    """Why the plan was not put on it."""
    modules: frozenset[str]


class _Caller(NamedTuple):
    holder: Model
    frame: FrameType


class Discovery:
    def __init__(self, plan: Plan | None) -> None:
        self.plan = plan
        self.found: list[Found] = []
        self.left_out = 0
        self._known: dict[int, None] = {}
        """The modules that have been called, whose later calls need no listener."""
        self._lock = threading.RLock()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with own_compiles.watching(lambda path, cause, seconds: None):
            from compile_explorer.torch_private.watching.module_calls import module_call_replaced

            gc.callbacks.append(self._before_collecting)
            try:
                with module_call_replaced(listened_to(nn.Module.__call__, "__call__", self._known, self)):
                    yield
            finally:
                gc.callbacks.remove(self._before_collecting)

    def errors(self) -> list[str]:
        """Why the plan ran on no model, or could not be applied to one."""
        if self.plan and self.plan.rules and all(each.misfit for each in self.found):
            models = [f"{each.ranks.name}: {each.misfit}" for each in self.found]
            return [" ".join(["The plan fits no model that the script called.", *dict.fromkeys(models)])]
        return [f"{each.ranks.name}: {error}" for each in self.found for error in each.errors]

    def remarks(self) -> list[str]:
        misfits = [each for each in self.found if each.misfit and not all(f.misfit for f in self.found)]
        remarks = [f"The plan was not put on {each.ranks.name}. {each.misfit}" for each in misfits]
        if not self.found:
            remarks.append("The script called no module with parameters, outside functions that it compiled.")
        if self.plan is None and (names := own_compiles.uncalled_compiles()):
            remarks.append(
                f"torch.compile had no effect on {some(names)}: the script never called the compiled form. Methods "
                "such as generate() go past the wrapper that it returns, and forward() goes past Module.compile(). "
                "Write model.forward = torch.compile(model.forward), or run with --plan."
            )
        if self.left_out:
            remarks.append(f"Only the first {MOST_MODELS} models were followed, and got the plan.")
        return remarks

    def enter(self, module: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            if not modes.is_replay():
                with self._lock:
                    self._known[id(module)] = None
                    weakref.finalize(module, self._known.pop, id(module), None)
                    self._consider(module)
        except Exception:
            log.exception("The monitor could not follow a %s. Your program goes on.", type(module).__name__)

    def leave(self, entered: None, output: Any) -> None:
        """Only the start of a call matters."""

    def _consider(self, module: nn.Module) -> None:
        following = [recorder for each in self.found if (recorder := each.ranks.recorder())]
        following = [recorder for recorder in following if not recorder.is_closed]
        if any(recorder.is_in_call for recorder in following) or next(module.parameters(), None) is None:
            return
        callers = list(_callers(module))
        recorder = next((each for each in following if module in each.modules), None)
        if recorder is None and (recorder := self._record(module, callers)) is None:
            return
        own = (c.frame for c in callers if as_module(c.holder) in {recorder.model, *recorder.modules})
        if frame := next(own, None):
            recorder.methods.join_late_call(module, frame)

    def _record(self, module: nn.Module, callers: list[_Caller]) -> Recorder | None:
        if len(self.found) >= MOST_MODELS:
            self.left_out += 1
            return None
        model = next((c.holder for c in callers if isinstance(c.holder, nn.Module)), module)
        pipeline = next((c.holder for c in callers if not isinstance(c.holder, nn.Module)), None)
        # A plan for one component is not put on the pipeline around it.
        if pipeline is not None and (
            not self._why_unfit(pipeline) or all(map(self._why_unfit, as_module(pipeline).children()))
        ):
            model = pipeline
        misfit, recorder = self._why_unfit(model), Recorder(model, is_for_run=True)
        recorder.keeper.requested = None if misfit else self.plan
        self.found.append(Found(Ranks(recorder), recorder.problems, misfit, frozenset(recorder.tree.nodes)))
        return recorder

    def _before_collecting(self, phase: str, info: dict[str, int]) -> None:
        """We hold no model, so that the program can free it. Its record has to be taken before that."""
        if phase == "start":
            for each in self.found:
                recorder = each.ranks.recorder()
                if recorder and (info["generation"] == 2 or recorder.timeline.count < _STEPS_WHILE_YOUNG):
                    each.ranks.remember()

    def _why_unfit(self, model: Model) -> str:
        try:
            if self.plan and self.plan.rules:
                resolve(ModuleTree(model), self.plan)
        except SelectorError as error:
            return f"{error} Its modules: {', '.join(ModuleTree(model).root.inner.children) or 'none':.200}."
        return ""


def _callers(module: nn.Module) -> Iterator[_Caller]:
    """The models and pipelines that hold `module` and have a method under way, the outermost first."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        frames.append(frame)
        frame = frame.f_back
    for frame in reversed(frames):
        code = frame.f_code
        if code.co_argcount and code.co_varnames[0] == "self":
            holder = frame.f_locals.get("self")
            is_around = holder is not module or code.co_name == "generate"
            if is_around and _is_method(holder, code.co_name) and _holds(holder, module):
                yield _Caller(holder, frame)


def _is_method(holder: Any, name: str) -> bool:
    """Of a module, or a pipeline's call. A trainer holds modules too, but its `train` is no step."""
    if isinstance(holder, nn.Module):
        return callable(getattr(type(holder), name, None)) and name != "__init__"
    return name == "__call__" and hasattr(type(holder), "components")


def _holds(holder: Model, module: nn.Module) -> bool:
    with suppress(ExplorerError, AttributeError):  # It holds no modules, or is still being built.
        return any(module is held for held in as_module(holder).modules())
    return False


never_compile(Discovery.enter)
never_compile(Discovery.leave)
never_compile(Discovery._before_collecting)
