"""Running one region: each call goes to its graphs, or runs eager for a reason that the status gives."""

import inspect
import threading
import weakref
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any

import torch
from torch import nn

from compile_explorer.errors import CompileError
from compile_explorer.plans.settings import Settings
from compile_explorer.runtime import nvtx_ranges
from compile_explorer.runtime.attaching.attachment import Attachment, inner_forward
from compile_explorer.runtime.calls import CallRecord, Failure, History
from compile_explorer.runtime.compiling import recomputation, static_caches
from compile_explorer.runtime.compiling.entry import Entry, GuardsChanged, LookAgain, entry_for
from compile_explorer.runtime.freezing import not_compiled
from compile_explorer.runtime.graph import Graph
from compile_explorer.runtime.observers import Observers
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.runtime.tally import Tally
from compile_explorer.torch_private import checkpoints, modes, support
from compile_explorer.torch_private.current import current
from compile_explorer.torch_private.dynamo import frames

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_PRECOMPILE_NOTE = "Dynamo's precompile cache is not used for regions, so each process traces anew."
_recording = threading.Lock()


class RegionRunner:
    _entry_kind = Entry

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
        has_twins: bool = False,
    ) -> None:
        """`target` is a module or a function. Its graphs live as long as `owner`."""
        self.path = path
        self.settings = settings
        self.attachment: Attachment | None = None
        self._observers = observers
        self._has_dimensions = bool(settings.dimensions)
        is_module = isinstance(target, nn.Module)
        identity = weakref.ref(target if is_module else owner)
        self._history = History(
            path, settings, observers, device, identity, target is owner, self._on_compile
        )
        self.entry = entry_for(owner, variant, self._history, has_twins, self._entry_kind)
        self._tally = Tally(self._history, self.entry.breaks.values())
        self._shortcut: Any = None
        self._hooks_at_failure: list[int] = []
        self._why_no_shortcut = observers.why_off("shortcut")
        if frames.is_set("caching_precompile"):
            self._history.notes[_PRECOMPILE_NOTE] = None
        self.follow(inner_forward(target) if isinstance(target, nn.Module) else target)

    def follow(self, forward: Callable[..., Any]) -> None:
        """Makes `forward` what the region runs."""
        self._eager = forward
        # With `self` as a plain argument, alike modules pass the same guards.
        self._forward = forward.__func__ if isinstance(forward, MethodType) else forward
        self._self = (forward.__self__,) if isinstance(forward, MethodType) else ()
        history = self._history
        code = _code_chain(self._forward) or _code_chain(type(forward).__call__) or (_code_chain.__code__,)
        lacks_self = not self._self and isinstance(history.identity(), nn.Module)
        history.forward_code = code
        history.argument_names = code[-1].co_varnames[int(lacks_self) : code[-1].co_argcount]
        history.is_split = False

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        if self.settings.nvtx:
            return nvtx_ranges.run_region(self.path, self._run, args, kwargs)
        return self._run(args, kwargs)

    def keep_fallback_of(self, earlier: "RegionRunner") -> None:
        if earlier.settings == self.settings and earlier.status().state == "fell_back":
            self._tally.continue_from(earlier._tally)

    def note(self, text: str) -> None:
        self._history.notes[text] = None

    def traced(self) -> None:
        if not (current.call and current.call.links(self)):
            self._tally.is_inlined = True

    def status(self) -> RegionStatus:
        if self._why_no_shortcut:
            self._history.notes[support.stepped_aside("shortcut", self._why_no_shortcut)] = None
        return self._tally.status()

    @property
    def graphs(self) -> list[Graph]:
        return list(self._history.graphs)

    def _run(self, args: Args, kwargs: Kwargs) -> Any:
        call = CallRecord(self._history)
        if torch.is_grad_enabled() and checkpoints.saves_tensors_through_hooks():
            if problem := checkpoints.why_unrecognised():
                why = f"It may be inside a checkpoint, which compile_explorer cannot follow here ({problem})."
                return self._run_eager(call, why, args, kwargs)
            checkpoint = checkpoints.innermost()
            if checkpoint and checkpoint.is_recomputing:
                return self._recompute(call, checkpoint, args, kwargs)
            if checkpoint:
                recomputation.remember(checkpoint, recomputation.Forward(call, self._repeat), self.attachment)
        if self._hooks_at_failure and self._hooks_at_failure != modes.global_hooks():
            self._tally.failure, self._hooks_at_failure = "", []
        if self._tally.failure:
            self._raise_if_asked(Failure(self._tally.failure))
            return self._run_eager(call, self._tally.failure, args, kwargs)
        if why_eager := modes.why_eager():
            return self._run_eager(call, why_eager, args, kwargs)
        return self._run_compiled(call, args, kwargs)

    def _recompute(
        self, call: CallRecord, checkpoint: checkpoints.Checkpoint, args: Args, kwargs: Kwargs
    ) -> Any:
        forward = recomputation.recall(checkpoint, self._history.identity())
        if forward and forward.call.graphs:
            return forward.repeat(forward.call, args, kwargs)
        why = (
            forward.call.why_eager if forward else "It repeated a checkpoint's forward from before the plan."
        )
        return self._run_eager(call, why, args, kwargs)

    def _repeat(self, forward: CallRecord, args: Args, kwargs: Kwargs) -> Any:
        call = CallRecord(self._history)
        call.forward = forward
        with modes.without_watching_modes():
            try:
                return self._run_compiled(call, args, kwargs)
            except GuardsChanged:
                pass
            outer, current.call = current.call, call
            try:
                frame_locals = {"forward": self._forward, "args": self._self + args, "kwargs": kwargs}
                self.entry.replays[forward.graphs[0]].save_again(frame_locals, self._history.name)
            finally:
                current.call = outer
        # The rest of the checkpoint needs the outputs, but none of the tensors that eager saves.
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
            return self._eager(*args, **kwargs)

    def _run_eager(self, call: CallRecord, why: str, args: Args, kwargs: Kwargs) -> Any:
        if self._observers.freezes:
            raise not_compiled(self._history.name, "would run eager", why)
        call.why_eager = why
        result = self._eager(*args, **kwargs)
        self._history.calls += 1
        self._record(call)
        return result

    def _run_compiled(self, call: CallRecord, args: Args, kwargs: Kwargs) -> Any:
        outer, current.call = current.call, call
        if self._has_dimensions:
            call.arguments = self._eager, args, kwargs
        args = self._self + args
        try:
            while True:
                try:
                    result = self._way_in(args, kwargs)(self._forward, args, kwargs)
                    break
                except LookAgain:
                    call.lookups += 1
        except BaseException:
            self._history.spent += bool(call.built) and not call.forward
            if call.failure and call.failure_is_certain:
                self._fall_back(call.failure)
            if call.has_compiled or call.failure_is_certain:
                self._tell_watchers(call, compiling=False)
            if call.watcher_error:
                self._observers.log_once(support.one_line(call.watcher_error), "A watcher raised as well:")
            raise
        finally:
            current.call, call.arguments = outer, None
            for version in call.built:
                version.is_new = False
        self._history.calls += 1
        if call.skipped_marks:
            static_caches.mark_addresses((args, kwargs))
        is_as_before = call.graphs and call.graphs == self._tally.last_graphs
        if not is_as_before or call.has_compiled or call.failure or call.refusal:
            self._record(call)
        if (usage := self._history.cuda_graphs) and usage.has_news:
            usage.has_news = False
            self._tell_watchers(call, compiling=False)
            if call.watcher_error:
                raise call.watcher_error
        return result

    def _way_in(self, args: Args, kwargs: Kwargs) -> Callable[..., Any]:
        if modes.stance() != "default":
            return self.entry.run_despite_stance
        shortcut = self._shortcut
        try:
            if shortcut is not None and shortcut.holds(self._forward, args, kwargs):
                return shortcut.run  # type: ignore[no-any-return]
        except Exception as error:  # noqa: BLE001 - it becomes a note, and Dynamo runs the same guards
            self._shortcut, self._why_no_shortcut = None, f"it failed with {support.one_line(error)}"
        return self.entry.run

    def _record(self, call: CallRecord) -> None:
        history, tally = self._history, self._tally
        is_news = call.graphs != tally.last_graphs or call.has_compiled or call.failure
        if not call.graphs and not call.why_eager:
            call.why_eager = frames.why_dynamo_is_off() or ""
        # Threads that share the pieces of one compile count once.
        with _recording:
            is_new_here = any(graph not in history.graphs for graph in call.graphs) or (
                bool(call.built) and call.spent_before == history.spent
            )
            history.spent += is_new_here and not call.forward
            tally.add(call)
        if len(call.graphs) == 1 and not self._why_no_shortcut:
            self._shortcut = self.entry.shortcuts.get(call.graphs[0])
        # Only now is it known that eager accepts these inputs, and so that they were not at fault.
        if call.failure:
            self._fall_back(call.failure)
        elif call.refusal and not history.limit_reason:
            history.limit_reason, is_news = call.refusal, True
            self._log(call.refusal, "runs eager where none of its graphs fits, as does any alike region.")
        if is_news:
            self._tell_watchers(call, compiling=False)
        if call.watcher_error:
            raise call.watcher_error
        if call.failure or call.refusal:
            self._raise_if_asked(call.failure or Failure(call.refusal))
        if self._observers.freezes and (call.has_compiled or call.failure or not call.graphs):
            self._raise_as_frozen("has compiled" if call.has_compiled else "ran eager")

    def _raise_as_frozen(self, what: str) -> None:
        raise not_compiled(self._history.name, what, self.status().reason)

    def _fall_back(self, failure: Failure) -> None:
        self._tally.failure = failure.reason
        # They also see torch's own graph modules, which they may not expect.
        self._hooks_at_failure = modes.global_hooks()
        self._log(failure.reason, "runs eager, as does any region that fails alike.")

    def _log(self, reason: str, consequence: str) -> None:
        if self.settings.on_error == "fallback":
            self._observers.log_once(reason, f"{self._history.name} {consequence}")

    def _raise_if_asked(self, failure: Failure) -> None:
        if self.settings.on_error == "raise":
            raise CompileError(
                f"{self._history.name} cannot run compiled. {failure.reason}\n"
                "Leave it eager in the plan, or pass on_error='fallback'."
            ) from failure.error

    def _on_compile(self, call: CallRecord) -> None:
        self._observers.compilations += 1
        self._tell_watchers(call, compiling=True)

    def _tell_watchers(self, call: CallRecord, compiling: bool) -> None:
        """A watcher's error waits for the end of the call, so that it costs the region no graph."""
        for watcher in self._observers.watchers:
            try:
                watcher(self.status(), compiling)
            except Exception as error:  # noqa: BLE001
                call.watcher_error = call.watcher_error or error


def _code_chain(function: Any) -> tuple[CodeType, ...]:
    chain: list[Any] = []
    chain.append(inspect.unwrap(function, stop=lambda wrapper: chain.append(wrapper)))
    return tuple(link.__code__ for link in chain if isinstance(getattr(link, "__code__", None), CodeType))
