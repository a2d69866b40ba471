"""Trying the settings that Dynamo suggests for a break, so that a plan is offered only if the break really goes."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from traceback import walk_stack

from torch import nn

from compile_explorer.plans.plan import with_dynamo_switches, with_each_settings
from compile_explorer.runtime.backends import as_planned
from compile_explorer.runtime.calls import AppliedRegion, RegionCall
from compile_explorer.runtime.compiling import explain
from compile_explorer.runtime.compiling.remedies import as_keyword
from compile_explorer.runtime.status import GraphBreak
from compile_explorer.torch_private import modes
from compile_explorer.torch_private.current import current
from compile_explorer.torch_private.dynamo import frames
from compile_explorer.torch_private.dynamo.frame_copies import FrameCopy
from compile_explorer.torch_private.required import one_line

_MOST_FRAMES = 8
_WHATEVER_IS_SET = ("logging", "hook", "quantised", "operator", "disabled")
"""No setting causes these. They show up where the mended break had hidden them, in a function that Dynamo skipped."""
Line = tuple[str, int]
Trace = Callable[[FrameCopy, tuple[str, ...]], list[GraphBreak]]


@dataclass(frozen=True)
class Trial:
    settings: tuple[str, ...]
    why_not: str = ""
    """Empty where the break goes."""


class BrokenFrames:
    """Copies of the frames in which the regions of one entry met a break that a setting might mend."""

    def __init__(self, region: AppliedRegion, trials: dict[Line, Trial]) -> None:
        """`trials` is the entry's. The copies are not, since they may lead to the model and keep it alive."""
        self._region, self._trials = region, trials
        self._frames: list[FrameCopy] = []
        self._untried: dict[Line, tuple[GraphBreak, FrameCopy]] = {}

    def keep(self, frame: frames.Frame, breaks: Sequence[GraphBreak]) -> None:
        new = [b for b in breaks if b.remedy.settings and b.place not in {*self._trials, *self._untried}]
        if new and len(self._frames) < _MOST_FRAMES:
            try:
                self._frames.append(FrameCopy(frame))
            except Exception as error:  # noqa: BLE001 - the remedy says so, and the region compiles as usual
                why = f"its call could not be copied for a trace ({one_line(error):.200})"
                self._trials.update({found.place: Trial(found.remedy.settings, why) for found in new})
            else:
                self._untried |= {found.place: (found, self._frames[-1]) for found in new}

    def try_settings(self, known: Sequence[GraphBreak]) -> None:
        """`known` are all the breaks that the regions have met. Inside a step this does nothing."""
        if not self._untried or _is_in_a_step():
            return
        with frames.compile_lock:
            trace, places = cache(self._trace), {found.place for found in known}
            current.call = _TrialCall(self._region)
            try:
                for place, (found, frame) in list(self._untried.items()):
                    try:
                        self._trials[place] = self._trial(found, frame, places, trace)
                    except Exception as error:  # noqa: BLE001 - the remedy says so
                        why = f"tracing with it fails ({one_line(frames.root_cause(error)):.200})"
                        self._trials[place] = Trial(found.remedy.settings, why)
                    del self._untried[place]
                self._frames.clear()
            finally:
                current.call = None

    def _trial(self, found: GraphBreak, own: FrameCopy, known: set[Line], trace: Trace) -> Trial:
        settings = found.remedy.settings
        if found.place not in {each.place for each in trace(own, ())}:
            return Trial(settings, "a copy of its call does not show the break, so that could not be tried")
        while True:
            # A value that one frame now captures may break the graph further on, so all of them are traced.
            left = [each for frame in self._frames for each in trace(frame, settings)]
            new = [each for each in left if each.place not in known and each.kind not in _WHATEVER_IS_SET]
            bad = [each for each in left if each.place == found.place] + new
            if not bad:
                return Trial(settings)
            more = tuple(sorted({*settings, *(name for each in bad for name in each.remedy.settings)}))
            if len(more) == len(settings):
                where = "there" if bad[0].place == found.place else f"at `{bad[0].source or bad[0].function}`"
                return Trial(settings, f"traced with it, the graph still breaks {where}")
            settings = more

    def _trace(self, frame: FrameCopy, switches: tuple[str, ...]) -> list[GraphBreak]:
        region, settings = self._region, self._region.settings
        backend = "eager" if settings.backend == "eager" else "aot_eager"
        changed = (settings.dynamo or {}) | dict.fromkeys(switches, True)
        breaks = frame.breaks(backend, settings.torch_dynamic, changed)
        return [explain.describe_break(found, region.forward_code[-1]) for found in breaks]


class _TrialCall(RegionCall):
    def links(self, runner: object) -> bool:
        return True  # A region that the trace passes through has not been taken over by a compile.


def with_trial(found: GraphBreak, trial: Trial | None, region: AppliedRegion) -> GraphBreak:
    remedy = found.remedy
    if trial is None:
        return found
    keyword = as_keyword(trial.settings)
    if trial.why_not:
        text = f"{remedy.text} Dynamo suggests {keyword}, but {trial.why_not}."
        return replace(found, remedy=replace(remedy, text=text, settings=()))
    plan, is_module = (
        with_each_settings(region.context.plan, as_planned),
        isinstance(region.identity(), nn.Module),
    )
    mended = with_dynamo_switches(
        plan, as_planned(region.settings), trial.settings, for_functions=not is_module
    )
    text = f"Compile it with {keyword}: traced with that, this break is gone. Or mend the code. {remedy.text}"
    return replace(found, remedy=replace(remedy, text=text, plan=mended, settings=trial.settings))


def _is_in_a_step() -> bool:
    if current.call is not None or modes.is_replay():
        return True
    return any(modes.is_module_call(frame.f_code) for frame, _ in walk_stack(sys._getframe()))
