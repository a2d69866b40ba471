"""Calling a `forward` through Dynamo. The runners of regions and of linked models both use this."""

import inspect
import threading
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any

from torch import nn

from compile_explorer.runtime.calls import AppliedRegion, RegionCall
from compile_explorer.runtime.compiling import static_caches
from compile_explorer.runtime.compiling.entry import Entry, LookAgain
from compile_explorer.runtime.ledger import Noted, Ran
from compile_explorer.torch_private import modes, support
from compile_explorer.torch_private.current import current
from compile_explorer.torch_private.dynamo import frames
from compile_explorer.torch_private.required import one_line

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_count_lock = threading.Lock()


class CompiledForward:
    def __init__(self, region: AppliedRegion, entry: Entry, forward: Callable[..., Any]) -> None:
        self.region = region
        self.entry = entry
        self._shortcuts: tuple[Any, ...] = ()
        """Each checks one graph's guards and calls it, without Dynamo's frame evaluation. Latest first."""
        self._may_take_shortcut = True
        if frames.is_set("caching_precompile"):
            note = "Dynamo's precompile cache is not used for regions, so each process traces anew."
            region.ledger.add(Noted(note))
        if why := region.context.why_off("shortcut"):
            self._give_up_shortcut(why)
        self.follow(forward)

    def follow(self, forward: Callable[..., Any]) -> None:
        """Makes `forward` what the region runs."""
        self.eager = forward
        # With `self` as a plain argument, modules that are built alike pass the same guards.
        self._function = forward.__func__ if isinstance(forward, MethodType) else forward
        self._self = (forward.__self__,) if isinstance(forward, MethodType) else ()
        region = self.region
        code = _code_chain(self._function) or _code_chain(type(forward).__call__) or (_code_chain.__code__,)
        lacks_self = not self._self and isinstance(region.identity(), nn.Module)
        region.forward_code = code
        region.argument_names = code[-1].co_varnames[int(lacks_self) : code[-1].co_argcount]
        region.is_split = False

    def frame_locals(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        """The locals of the entry's frame for this call, which its guards are evaluated on."""
        return {"forward": self._function, "args": self._self + args, "kwargs": kwargs}

    def run(self, call: RegionCall, args: Args, kwargs: Kwargs) -> Any:
        outer, current.call = current.call, call
        if self.region.settings.dimensions:
            call.arguments = self.eager, args, kwargs
        args = self._self + args
        try:
            while True:
                try:
                    result = self._choose_callable(args, kwargs)(self._function, args, kwargs)
                    break
                except LookAgain:
                    call.lookups += 1
        except BaseException:
            self.region.spent += bool(call.built) and not call.forward
            raise
        finally:
            current.call, call.arguments = outer, None
            for version in call.built:
                version.is_new = False
        if call.skipped_marks:
            static_caches.mark_addresses((args, kwargs))
        return result

    def count(self, call: RegionCall) -> bool:
        """Count a finished call in the ledger, and return whether the region's state may have changed."""
        region, ledger = self.region, self.region.ledger
        # A loop may run its graphs any number of times.
        graphs, last = tuple(dict.fromkeys(call.graphs) if len(call.graphs) > 1 else call.graphs), ledger.last
        ran = Ran(graphs) if graphs else Ran((), call.why_eager or frames.why_dynamo_is_off() or "")
        if len(graphs) == 1 and ran != last and self._may_take_shortcut:
            latest = self.entry.shortcuts.get(graphs[0])
            self._shortcuts = tuple(dict.fromkeys(filter(None, (latest, *self._shortcuts))))
        if ran in ledger.calls and not call.built:
            ledger.count(ran)
            return bool(graphs) != bool(last.graphs) and not ledger.limit
        with _count_lock:  # Threads that share the pieces of one compile count once.
            is_first_to_build = bool(call.built) and call.spent_before == region.spent
            is_new_here = not set(graphs).issubset(ledger.graphs)
            region.spent += (is_first_to_build or is_new_here) and not call.forward
            ledger.count(ran)
        return True

    def _choose_callable(self, args: Args, kwargs: Kwargs) -> Callable[..., Any]:
        if modes.stance() != "default":
            return self.entry.run_despite_stance
        try:
            for shortcut in self._shortcuts:
                if shortcut.holds(self._function, args, kwargs):
                    return shortcut.run  # type: ignore[no-any-return]
        except Exception as error:  # noqa: BLE001 - it becomes a note, and Dynamo runs the same guards
            self._give_up_shortcut(f"it failed with {one_line(error)}")
        return self.entry.run

    def _give_up_shortcut(self, why: str) -> None:
        self._shortcuts, self._may_take_shortcut = (), False
        self.region.ledger.add(Noted(support.stepped_aside("shortcut", why)))


def _code_chain(function: Any) -> tuple[CodeType, ...]:
    chain: list[Any] = []
    chain.append(inspect.unwrap(function, stop=lambda wrapper: chain.append(wrapper)))
    return tuple(link.__code__ for link in chain if isinstance(getattr(link, "__code__", None), CodeType))
