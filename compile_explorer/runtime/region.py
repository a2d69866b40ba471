"""Running one region: each call goes to its graphs, or runs eager for a reason that the status gives."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from time import perf_counter
from typing import Any

import torch
from torch import nn

from compile_explorer.errors import CompileError
from compile_explorer.plans.settings import Settings
from compile_explorer.runtime import nvtx_ranges
from compile_explorer.runtime.attaching.attachment import Attachment, inner_forward
from compile_explorer.runtime.calls import AppliedRegion, RegionCall
from compile_explorer.runtime.compiling import recomputation
from compile_explorer.runtime.compiling.compiled_forward import Args, CompiledForward, Kwargs
from compile_explorer.runtime.compiling.entry import GuardsChanged, entry_for
from compile_explorer.runtime.compiling.remedy_trials import with_trial
from compile_explorer.runtime.freezing import not_compiled
from compile_explorer.runtime.ledger import FellBack, Inlined, Ledger, TriedAgain, newest_graph, status_of
from compile_explorer.runtime.plan_context import PlanContext
from compile_explorer.runtime.reproducer import Reproducer
from compile_explorer.runtime.status import RegionStatus
from compile_explorer.torch_private import checkpoints, modes
from compile_explorer.torch_private.current import current
from compile_explorer.torch_private.required import one_line


class RegionRunner:
    def __init__(
        self,
        path: str,
        target: Callable[..., Any],
        settings: Settings,
        context: PlanContext,
        *,
        owner: Any,
        variant: str,
        device: torch.device,
        is_repeated: bool = False,
    ) -> None:
        """`target` is a module or a function. Its graphs live as long as `owner`."""
        self.path = path
        self.settings = settings
        self.attachment: Attachment | None = None
        self.is_side = False
        """Whether it serves direct calls of a part of a region, whose own graph is meant to take that part in."""
        identity = weakref.ref(target if isinstance(target, nn.Module) else owner)
        self.region = AppliedRegion(path, settings, context, device, identity, target is owner, self.announce)
        self.forward = CompiledForward(
            self.region,
            entry_for(owner, variant, self.region, is_repeated),
            inner_forward(target) if isinstance(target, nn.Module) else target,
        )
        self._hooks_at_failure: list[int] = []

    @property
    def ledger(self) -> Ledger:
        return self.region.ledger

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        if self.settings.nvtx:
            return nvtx_ranges.run_region(self.path, self._run, args, kwargs)
        return self._run(args, kwargs)

    def traced(self) -> None:
        if not (current.call and (self.is_side or current.call.links(self))):
            self.ledger.add(Inlined())

    def status(self) -> RegionStatus:
        region = self.region
        status = status_of(self.path, self.ledger, region.identity(), self.forward.entry.breaks)
        backend, notes = region.context.choose_backend(
            self.settings, (newest_graph(self.ledger) or region).device
        )
        trials = self.forward.entry.trials
        breaks = tuple(with_trial(found, trials.get(found.place), region) for found in status.breaks)
        target = region.identity()
        weights = chain(target.parameters(), target.buffers()) if isinstance(target, nn.Module) else None
        return replace(
            status,
            backend=status.backend or backend,
            notes=(*notes, *status.notes),
            breaks=breaks,
            weight_copy_bytes=region.context.weight_copies.bytes_of(weights),
        )

    def reproducer(self) -> Reproducer:
        status, name, fallback = self.status(), repr(self.path or "@root"), self.ledger.fallback
        if fallback and fallback.captured:
            about = f"{name} fell back to eager. {fallback.reason}"
            return fallback.captured.reproducer(self.settings, status.backend, about)  # type: ignore[no-any-return]
        if fallback:
            return Reproducer(why_not=f"{name} failed before Dynamo had captured a graph. {fallback.reason}")
        return Reproducer(
            why_not=f"no graph of {name} has failed: its state is {status.state}. {status.reason}".strip()
        )

    def keep_fallback_of(self, earlier: "RegionRunner") -> None:
        if earlier.settings == self.settings and earlier.status().state == "fell_back":
            self.region.ledger, self.region.spent = earlier.ledger, earlier.region.spent

    def announce(self, call: RegionCall, compiling: bool = True) -> None:
        """A watcher's error waits for the end of the call, so that it costs the region no graph."""
        for watcher in self.region.context.watchers:
            try:
                watcher(self.status(), compiling)
            except Exception as error:  # noqa: BLE001
                call.watcher_error = call.watcher_error or error

    def _run(self, args: Args, kwargs: Kwargs) -> Any:
        call, ledger = RegionCall(self.region), self.region.ledger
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
            self._hooks_at_failure = []
            ledger.add(TriedAgain())
        if ledger.fallback:
            self._raise_if_asked(ledger.fallback.reason)
            return self._run_eager(call, ledger.fallback.reason, args, kwargs)
        if why_eager := modes.why_eager():
            return self._run_eager(call, why_eager, args, kwargs)
        return self._run_compiled(call, args, kwargs)

    def _recompute(
        self, call: RegionCall, checkpoint: checkpoints.Checkpoint, args: Args, kwargs: Kwargs
    ) -> Any:
        forward = recomputation.recall(checkpoint, self.region.identity())
        if forward and forward.call.graphs:
            return forward.repeat(forward.call, args, kwargs)
        why = (
            forward.call.why_eager if forward else "It repeated a checkpoint's forward from before the plan."
        )
        return self._run_eager(call, why, args, kwargs)

    def _repeat(self, forward: RegionCall, args: Args, kwargs: Kwargs) -> Any:
        call = RegionCall(self.region)
        call.forward = forward
        with modes.without_watching_modes():
            try:
                return self._run_compiled(call, args, kwargs)
            except GuardsChanged:
                pass
            outer, current.call = current.call, call
            try:
                replay = self.forward.entry.replays[forward.graphs[0]]
                replay.save_again(self.forward.frame_locals(args, kwargs), self.region.name)
            finally:
                current.call = outer
        # The rest of the checkpoint needs the outputs, but none of the tensors that eager saves.
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
            return self.forward.eager(*args, **kwargs)

    def _run_eager(self, call: RegionCall, why: str, args: Args, kwargs: Kwargs) -> Any:
        if self.region.context.freezes:
            raise not_compiled(self.region.name, "would run eager", why)
        call.why_eager = why
        result = self.forward.eager(*args, **kwargs)
        self._conclude(call, self.forward.count(call))
        return result

    def _run_compiled(self, call: RegionCall, args: Args, kwargs: Kwargs) -> Any:
        start = perf_counter()
        try:
            result = self.forward.run(call, args, kwargs)
        except BaseException:
            self.ledger.add(*call.events)
            if call.failure_is_certain:
                self._fall_back(call)
            if call.has_compiled or call.failure_is_certain:
                self.announce(call, compiling=False)
            if call.watcher_error:
                self.region.context.log_once(one_line(call.watcher_error), "A watcher raised as well:")
            raise
        if call.in_pieces_s and not (call.events or call.forward):  # A recomputation may stop half way.
            self.ledger.split_calls_s += perf_counter() - start
            self.ledger.in_pieces_s += call.in_pieces_s
        status_changed = self.forward.count(call)
        if (usage := self.region.ledger.cuda_graphs) and usage.has_news:
            usage.has_news, status_changed = False, True
        if status_changed or call.events or call.failure or call.refusal or not call.graphs:
            self._conclude(call, status_changed)
        return result

    def _conclude(self, call: RegionCall, status_changed: bool) -> None:
        """Records the call's events and any fallback. The call has returned, so its inputs were not at fault."""
        self.ledger.add(*call.events)
        if call.failure:
            self._fall_back(call)
        elif call.refusal and not self.ledger.limit:
            self.ledger.add(call.refusal)
            self._log(
                call.refusal.reason, "runs eager where none of its graphs fits, as does any alike region."
            )
            status_changed = True
        if status_changed or call.has_compiled or call.failure:
            self.announce(call, compiling=False)
        if call.watcher_error:
            raise call.watcher_error
        if call.failure:
            self._raise_if_asked(call.failure.reason, call.failure.error)
        elif call.refusal:
            self._raise_if_asked(call.refusal.reason)
        if self.region.context.freezes and (call.has_compiled or call.failure or not call.graphs):
            what = "has compiled" if call.has_compiled else "ran eager"
            raise not_compiled(self.region.name, what, self.status().reason)

    def _fall_back(self, call: RegionCall) -> None:
        assert call.failure
        self.ledger.add(FellBack(call.failure.cause, call.failure.reason, call.captured))
        # Global hooks also run on torch's graph modules and may be the cause, so it tries again when they change.
        self._hooks_at_failure = modes.global_hooks()
        self._log(call.failure.reason, "runs eager, as does any region that fails alike.")

    def _log(self, reason: str, consequence: str) -> None:
        if self.settings.on_error == "fallback":
            self.region.context.log_once(reason, f"{self.region.name} {consequence}")

    def _raise_if_asked(self, reason: str, error: BaseException | None = None) -> None:
        if self.settings.on_error == "raise":
            raise CompileError(
                f"{self.region.name} cannot run compiled. {reason}\n"
                "Leave it eager in the plan, or pass on_error='fallback'."
            ) from error
