"""Running one region, and keeping count of what it did."""

import inspect
import logging
import weakref
from collections.abc import Callable
from functools import cache
from types import CodeType, MethodType
from typing import Any

import torch
from torch import nn

from compile_explorer.errors import CompileError
from compile_explorer.plans.settings import Settings
from compile_explorer.runtime import cuda_graphs, nvtx_ranges
from compile_explorer.runtime.backends import choose_backend
from compile_explorer.runtime.cache_view import cache_viewer
from compile_explorer.runtime.calls import Call, Failure, History, current
from compile_explorer.runtime.entry import entry_for
from compile_explorer.runtime.graph import Graph
from compile_explorer.runtime.status import GraphBreak, RegionStatus, State
from compile_explorer.torch_private import frames
from compile_explorer.torch_private.shortcuts import Shortcut

Watcher = Callable[[RegionStatus, bool], None]
_log = logging.getLogger("compile_explorer")


class Observers:
    """What the regions of one plan share."""

    def __init__(self) -> None:
        self.watchers: list[Watcher] = []
        self.compilations = 0
        self.logged: set[str] = set()
        self.choose_backend = cache(choose_backend)


class RegionRunner:
    def __init__(
        self,
        path: str,
        target: Callable[..., Any],
        settings: Settings,
        observers: Observers,
        *,
        owner: Any,
        variant: str,
        device: torch.device,
    ) -> None:
        """`target` is a module or a function. Its graphs live as long as `owner`."""
        self.path = path
        self.settings = settings
        self._observers = observers
        self._backend, self._notes = observers.choose_backend(settings, device)
        self.entry = entry_for(owner, variant, settings, self._backend, device.type == "cuda")
        module = target if isinstance(target, nn.Module) else None
        self._eager = target if module is None else module.forward
        # With `self` as a plain argument, alike modules pass the same guards.
        self._forward = self._eager.__func__ if isinstance(self._eager, MethodType) else self._eager
        self._self = (self._eager.__self__,) if isinstance(self._eager, MethodType) else ()
        self._viewer = None if module is None else cache_viewer(module)
        self._shortcut: Shortcut | None = None
        code = _code_chain(self._forward) or _code_chain(type(target).__call__) or (_code_chain.__code__,)
        self._history = History(
            identity=weakref.ref(owner if module is None else module),
            forward_code=code,
            argument_names=code[-1].co_varnames[
                int(not self._self and module is not None) : code[-1].co_argcount
            ],
            recompile_limit=settings.recompile_limit,
            is_root=target is owner,
            is_checkpointed=lambda: module is not None and _is_checkpointed(module),
            on_compile=self._on_compile,
        )
        self._calls = self._eager_calls = 0
        self._graphs: dict[Graph, None] = {}
        self._last_graphs: list[Graph] | None = None
        self._ran_in_pieces = False
        self._why_eager = ""
        self._failure: Failure | None = None
        self._is_inlined = False

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.settings.nvtx:
            return nvtx_ranges.run_region(self.path, self._run, args, kwargs)
        return self._run(args, kwargs)

    def traced(self) -> None:
        self._is_inlined = True

    def status(self) -> RegionStatus:
        history = self._history
        state, reason = self._state()
        thunder = [graph.thunder for graph in self._graphs if graph.thunder]
        skipped = any(graph.skipped_cuda_graph for graph in self._graphs)
        return RegionStatus(
            path=self.path,
            state=state,
            reason=reason,
            backend=self._backend,
            notes=(*self._notes, cuda_graphs.SKIPPED_NOTE) if skipped else self._notes,
            calls=self._calls,
            eager_calls=self._eager_calls,
            compile_s=history.compile_s,
            graphs=tuple(graph.number for graph in self._graphs),
            graphs_built=sum(map(self._has_built, self._graphs)),
            breaks=self._breaks() if state in ("partial", "no_graph") else (),
            recompiles=tuple(history.recompiles),
            splits=tuple(line for graph in thunder for line in graph.splits()),
            executors=tuple(sorted({name for graph in thunder for name in graph.executors()})),
        )

    def artifacts(self) -> dict[str, str]:
        """The code of its graphs, by title."""
        parts: dict[str, list[str]] = {}
        for graph in self._graphs:
            for title, text in graph.artifacts().items():
                parts.setdefault(title, []).append(f"# Graph {graph.number}\n{text}")
        return {title: "\n\n".join(texts) for title, texts in parts.items()}

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._failure:
            return self._run_fallen_back(self._failure, args, kwargs)
        outer = getattr(current, "call", None)
        call = current.call = Call(self._history)
        # A checkpoint's recomputation must get the graph that its forward got.
        is_training = torch.is_grad_enabled()
        if is_training:
            frames.try_newest_graph_first(False)
        enter = self.entry.run if self._shortcut is None else self._enter_by_shortcut
        try:
            if self._viewer is None:
                result = enter(self._forward, self._self + args, kwargs)
            else:
                result = self._viewer.call(enter, self._forward, self._self + args, kwargs)
        except BaseException:
            if call.failure_is_certain:
                self._fall_back(call)
            if call.has_compiled or call.failure_is_certain:
                self._tell_watchers(compiling=False)
            raise
        finally:
            current.call = outer  # type: ignore[assignment]
            if is_training:
                frames.try_newest_graph_first(True)
        self._calls += 1
        if call.graphs != self._last_graphs or not call.graphs or call.has_compiled or call.failure:
            self._record(call)
        return result

    def _enter_by_shortcut(self, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shortcut = self._shortcut
        enter = shortcut.run if shortcut and shortcut.holds(forward, args, kwargs) else self.entry.run
        return enter(forward, args, kwargs)

    def _run_fallen_back(self, failure: Failure, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._raise_if_asked(failure)
        result = self._eager(*args, **kwargs)
        self._calls += 1
        self._eager_calls += 1
        return result

    def _record(self, call: Call) -> None:
        is_news = call.graphs != self._last_graphs or call.has_compiled
        self._history.compiling_calls += call.has_compiled
        self._last_graphs = call.graphs
        self._shortcut = self.entry.shortcuts.get(call.graphs[0]) if len(call.graphs) == 1 else None
        self._graphs.update(dict.fromkeys(call.graphs))
        self._ran_in_pieces |= not all(graph.is_whole for graph in call.graphs)
        if not call.graphs:
            self._eager_calls += 1
            self._why_eager = call.why_eager or frames.why_dynamo_is_off() or ""
        if call.failure:
            # Only now is it known that eager accepts these inputs, and so that the fault was the compiler's.
            self._fall_back(call)
        if is_news or call.failure:
            self._tell_watchers(compiling=False)
        if call.failure:
            self._raise_if_asked(call.failure)

    def _fall_back(self, call: Call) -> None:
        assert call.failure
        reason = call.failure.reason
        # The exception's frames would keep the call's tensors alive.
        self._failure = Failure(reason)
        is_first_rank = not (torch.distributed.is_available() and torch.distributed.is_initialized()) or (
            torch.distributed.get_rank() == 0
        )
        if self.settings.on_error == "fallback" and is_first_rank and reason not in self._observers.logged:
            self._observers.logged.add(reason)
            _log.warning("%s runs eager, as does any region that fails alike. %s", self._name, reason)

    def _raise_if_asked(self, failure: Failure) -> None:
        if self.settings.on_error == "raise":
            raise CompileError(
                f"{self._name} cannot run compiled. {failure.reason}\n"
                "Leave it eager in the plan, or pass on_error='fallback'."
            ) from failure.error

    def _state(self) -> tuple[State, str]:
        if self._failure:
            return "fell_back", self._failure.reason
        if not self._calls:
            inlined = (
                "An enclosing compiled call traced it into its own graph, so these settings did not apply."
            )
            return "pending", inlined if self._is_inlined else ""
        breaks = "\n".join(map(str, self._breaks()))
        if not self._last_graphs:
            return "no_graph", self._why_eager or breaks or "Dynamo found no tensor operation to capture."
        if self._ran_in_pieces:
            return "partial", breaks or "Dynamo skipped its forward, and compiled functions that it calls."
        causes = dict.fromkeys(recompile.cause for recompile in self._history.recompiles)
        reason = f"It needed another graph because {'; '.join(causes)}." if causes else ""
        return "compiled" if any(map(self._has_built, self._graphs)) else "reused", reason

    def _breaks(self) -> tuple[GraphBreak, ...]:
        return tuple(self._history.breaks or self.entry.breaks)

    def _has_built(self, graph: Graph) -> bool:
        return graph.builder() is self._history.identity()

    def _on_compile(self) -> None:
        self._observers.compilations += 1
        self._tell_watchers(compiling=True)

    def _tell_watchers(self, compiling: bool) -> None:
        for watcher in self._observers.watchers:
            watcher(self.status(), compiling)

    @property
    def _name(self) -> str:
        return repr(self.path) if self.path else "The model"


def _code_chain(function: Any) -> tuple[CodeType, ...]:
    chain: list[Any] = []
    chain.append(inspect.unwrap(function, stop=lambda wrapper: chain.append(wrapper)))
    return tuple(link.__code__ for link in chain if isinstance(getattr(link, "__code__", None), CodeType))


def _is_checkpointed(module: nn.Module) -> bool:
    return any(getattr(part, "gradient_checkpointing", False) is True for part in module.modules())
