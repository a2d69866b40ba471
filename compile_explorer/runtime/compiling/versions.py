"""The compiled versions of an entry's frames: our own guard on each, and why none of them fits a call."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from compile_explorer.runtime.calls import RegionCall
from compile_explorer.runtime.compiling import explain
from compile_explorer.runtime.compiling.inlined_methods import Method, arguments
from compile_explorer.runtime.graph import Graph
from compile_explorer.runtime.status import Recompile
from compile_explorer.torch_private import modes
from compile_explorer.torch_private.current import current
from compile_explorer.torch_private.dynamo import frames
from compile_explorer.torch_private.dynamo.compiled_code import CompiledCode, Locals
from compile_explorer.torch_private.modules import has_hooks_at

Bind = Callable[[Locals], str | None]


class Version:
    """Dynamo's code for one frame, with our guards on what it does not check: methods and global hooks."""

    def __init__(
        self,
        code: CompiledCode,
        graph: Graph | None,
        frame: frames.Frame,
        methods: list[Method],
        bind: Bind | None,
    ) -> None:
        self.code = code
        self.frame_code = frame.code
        """Held so that its id, by which versions are found, is not used again."""
        self.graph = graph
        """The first that it runs."""
        self.siblings: list[Version] = []
        self.circumstances = _circumstances(frame.locals)
        self.is_new = True
        """Until the call that built it ends. Only from then on is it surely in Dynamo's cache."""
        self.times_overlooked = 0
        self.is_past_limit = False
        """Built for a recomputation, which the limit does not stop. It serves no other call."""
        self.hooked: tuple[str, ...] = ()
        """Where a hook broke the graph: the region's parts that had hooks. Dynamo keeps no guard on them."""
        self._bind = bind
        self._global_hooks = modes.global_hooks()
        self._methods = methods
        self._why_no_copy = current.call.region.why_no_copy
        alive = weakref.ref(self)
        code.add_guard(
            lambda frame_locals: (version := alive()) is not None and version._admits(frame_locals)
        )

    def why_not(self, frame_locals: Locals, argument_names: tuple[str, ...]) -> Recompile:
        if changed := self._changed():
            return Recompile(changed, changed)
        # Our guard binds the cache's items, without which Dynamo's cannot be evaluated.
        unmet = self._bind and self._bind(frame_locals)
        return explain.describe_guard(unmet or self.code.failed_guard(frame_locals), argument_names)

    def _admits(self, frame_locals: Locals) -> bool:
        call = current.call
        if call is None or (
            self._is_not_the_forwards(call) if call.forward else self.is_past_limit or self._changed()
        ):
            return False
        if not call.forward and self._has_a_whole_sibling_for(frame_locals):
            return False
        return self._bind is None or self._bind(frame_locals) is None

    def _has_a_whole_sibling_for(self, frame_locals: Locals) -> bool:
        """Dynamo keeps no guard on what caused a break, so code in pieces also fits a region that needs none."""
        if self.graph and self.graph.is_whole:
            return False
        return any(s.graph and s.graph.is_whole and s.code.holds(frame_locals) for s in self.siblings)

    def _changed(self) -> str | None:
        if (why := current.call.region.why_no_copy) != self._why_no_copy:
            return why or "that graph is for weights that cannot be copied"
        for cls, name, function, code in self._methods:
            if getattr(cls, name, None) is not function or function.__code__ is not code:
                return f"{cls.__name__}.{name} was replaced"
        if self.hooked and not has_hooks_at(current.call.region.identity(), self.hooked):
            return "it lacks a hook that broke an earlier graph"
        return None if modes.global_hooks() == self._global_hooks else "the global module hooks changed"

    def _is_not_the_forwards(self, call: RegionCall) -> bool:
        """Another graph saves other tensors, and a checkpoint would take them for the forward's."""
        return self.graph is not None and not self.graph.saves_like(call.graph_to_repeat)


class Versions:
    """By frame, oldest first."""

    def __init__(self) -> None:
        self._by_code: dict[int, list[Version]] = defaultdict(list)

    def of(self, code: CodeType) -> list[Version]:
        return self._by_code[id(code)]

    def add(self, version: Version, call: RegionCall) -> None:
        version.siblings = self.of(version.frame_code)
        version.siblings.append(version)
        version.is_past_limit = call.region.spent >= call.region.settings.recompile_limit and bool(
            call.forward
        )
        call.built += (version,)

    def overlooked(self, frame: frames.Frame) -> Version | None:
        """One that fits, although Dynamo found none: another thread built it, or moved it, while Dynamo looked.

        It also forgets those that Dynamo has dropped, as on `torch.compiler.reset()`.
        """
        versions = self.of(frame.code)
        known = [(version, version.is_new) for version in versions]
        cached = frame.cached_guards() if known else None
        for version, is_new in known:
            if is_new or any(guards is version.code.guards for guards in cached or ()):
                # With guard collectives, a rank compiles whenever another one has to.
                if not frames.is_set("enable_guard_collectives") and version.code.holds(frame.locals):
                    return version
            elif cached is not None:
                with suppress(ValueError):  # Another thread has been quicker.
                    versions.remove(version)
        return None

    def why_none_fits(self, frame: frames.Frame, call: RegionCall) -> Recompile | None:
        """The failed guard of the version for the most similar call, preferring those that this region has run."""
        now, ran = _circumstances(frame.locals), call.region.ledger.graphs

        def distance(version: Version) -> tuple[bool, int]:
            return version.graph not in ran, _differences(version.circumstances, now)

        nearest = min(reversed(self.of(frame.code)), key=distance, default=None)
        return nearest.why_not(frame.locals, call.region.argument_names) if nearest else None


def _circumstances(frame_locals: Locals) -> list[dict[str, Any]]:
    """Torch's modes, and then each argument, by the respects in which two calls may differ."""
    autocast = [torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")]
    found: list[dict[str, Any]] = [
        {"gradients": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()), "autocast": autocast}
    ]
    for value in arguments(frame_locals):
        if isinstance(value, Tensor) and not value.is_nested:
            shape, dtype = str(value.shape), (value.dtype, value.device)
            found.append({"kind": Tensor, "gradients": value.requires_grad, "shape": shape, "dtype": dtype})
        elif type(value) in (bool, int, float, str, type(None)):
            found.append({"kind": type(value), "constant": value})
        elif isinstance(value, nn.Module):
            found.append({"kind": nn.Module, "training": value.training})
    return found


def _differences(then: list[dict[str, Any]], now: list[dict[str, Any]]) -> int:
    """Each respect counts once, since one new size changes many arguments."""
    pairs = zip(then, now, strict=False)
    respects = {name for old, new in pairs for name in old.keys() & new.keys() if old[name] != new[name]}
    return len(respects) + (len(then) != len(now))
