"""The settings that `tune` tries, and what one block under them foretells of the whole model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch

from compile_explorer.errors import PlanError
from compile_explorer.plans.plan import Plan, Rule, named_plan
from compile_explorer.plans.settings import Settings
from compile_explorer.results.ranking import Line, is_sound
from compile_explorer.results.result import Result, eager_pace_ms
from compile_explorer.runtime import onnx_runtime
from compile_explorer.worker.jobs.block_jobs import Survey
from compile_explorer.worker.stepping.cache_growth import RECORDS_EACH_LENGTH

# Forecasts only decide what is worth measuring. These factors lean towards measuring.
_REGIONAL_DOUBT = 0.9
_REST_EXPECTED_GAIN, _REST_HOPED_GAIN = 0.1, 0.4
"""Of the time outside the blocks, much of which is the parents' own code and stays eager."""
_FULL_EXPECTED_STEP, _FULL_HOPED_STEP = 0.8, 0.5
_FULL_EXPECTED_COMPILE, _FULL_HOPED_COMPILE = 0.25, 0.1
"""Each further block of a variant adds this share of the first one's compile time: kernels are reused."""
_LINKED_COMPILE = 0.02
"""The same share where blocks are linked. The code around them counts as one more block."""
WHOLE_IN_ONNX_RUNTIME = "full, in ONNX Runtime"
"""A block foretells little of it, since each session's call and change of memory format is then paid only once."""


@dataclass(frozen=True)
class Forecast:
    name: str
    scope: str
    """A preset's name, or `WHOLE_IN_ONNX_RUNTIME`."""
    plan: Plan
    expected: Line
    hoped: Line


def default_candidates(survey: Survey) -> list[Settings]:
    """Those that usually compile soonest come first."""
    device_type = torch.device(survey.device).type
    if "inductor" not in survey.backends:
        found = [Settings()]
    elif survey.packing_can_pay:
        found = [Settings(backend="inductor", freeze_weights=True), Settings(backend="inductor")]
    elif device_type == "cuda":
        modes = [None, "reduce-overhead", "max-autotune-no-cudagraphs", "max-autotune"]
        if survey.cache_grows:
            modes = [None, "max-autotune-no-cudagraphs"]
        found = [Settings(backend="inductor", mode=mode) for mode in modes]
    else:
        found = [Settings(backend="inductor", mode=mode) for mode in (None, "max-autotune-no-cudagraphs")]
        if device_type == "cpu":
            found.insert(1, Settings(backend="inductor", options={"cpp_wrapper": True}))
    if survey.packing_can_pay and onnx_runtime.NAME in survey.backends:
        found.insert(1, Settings(backend=onnx_runtime.NAME))
    return found + [Settings(backend="thunder")] * ("thunder" in survey.backends and survey.has_nvfuser)


def left_out(survey: Survey) -> list[str]:
    """Notes on what is installed, and yet no default candidate."""
    notes = []
    if survey.cache_grows:
        notes.append(f"The modes with CUDA graphs are left out of the search. {RECORDS_EACH_LENGTH}")
    if survey.packing_can_pay and onnx_runtime.NAME not in survey.backends:
        notes.append(f"ONNX Runtime could pay here, but is not installed: {onnx_runtime.INSTALL_LINE}")
    if "thunder" in survey.backends and not survey.has_nvfuser:
        notes.append(
            "Thunder is left out of the search: without nvFuser, which needs CUDA, it fuses nothing. "
            'candidates=[{"backend": "thunder"}] tries it all the same.'
        )
    return notes


def given_candidates(candidates: Iterable[Mapping[str, Any]]) -> list[Settings]:
    entries = list(candidates) if isinstance(candidates, Iterable) else []
    if not entries or not all(isinstance(e, Mapping) and all(isinstance(k, str) for k in e) for e in entries):
        raise PlanError(
            'candidates is a list of settings, as in [{"backend": "inductor"}, {"mode": "max-autotune"}], '
            f"not {candidates!r:.80}."
        )
    found = list(dict.fromkeys(Settings.of(**entry) for entry in entries))
    if any(settings.nvtx for settings in found):
        raise PlanError("A timing with NVTX on gives no verdict, so leave nvtx=True out of candidates.")
    return found


def by_name(candidates: Iterable[Settings]) -> dict[str, Settings]:
    named: dict[str, Settings] = {}
    for settings in candidates:
        words = [settings.backend_name, settings.mode] if settings.mode else [settings.backend_name]
        others = {k: v for k, v in settings.changed().items() if k not in ("backend", "mode", "options")}
        words += [k if v is True else f"{k}={v}" for k, v in ((settings.options or {}) | others).items()]
        names = (" ".join(words) + (f" #{number}" if number > 1 else "") for number in count(1))
        named[next(name for name in names if name not in named)] = settings
    return named


def forecasts(
    survey: Survey, candidates: Mapping[str, Settings], screened: Mapping[str, Sequence[Result]], steps: int
) -> list[Forecast]:
    """Each candidate in each scope, and the best candidate for each variant."""
    usable = {name: blocks for name, blocks in screened.items() if any(map(is_sound, blocks))}
    if not usable:
        return []
    eager_s = survey.eager_step_ms / 1000
    # What each variant's blocks take of an eager step. Alone they cannot take more than all of it.
    shares = [
        variant.calls * min(eager_pace_ms(blocks[index]) for blocks in usable.values()) / 1000
        for index, variant in enumerate(survey.variants)
    ]
    shares = [share * min(1.0, eager_s / sum(shares)) for share in shares]

    def change(index: int, block: Result) -> Line:
        return Line(block.compile_s, shares[index] * (1 / block.speedup - 1))

    def regional(changes: Sequence[Line]) -> tuple[Line, Line]:
        line = Line(sum(c.start_s for c in changes), eager_s + sum(c.step_s for c in changes))
        return line, Line(line.start_s * _REGIONAL_DOUBT, line.step_s * _REGIONAL_DOUBT)

    found = []

    def add(scope: str, name: str, expected: Line, hoped: Line) -> None:
        plan = named_plan(scope, candidates[name])
        is_one_session = (scope, candidates[name].backend) == ("full", onnx_runtime.NAME)
        kind = WHOLE_IN_ONNX_RUNTIME if is_one_session else scope
        found.append(Forecast(f"{scope} {name}", kind, plan, expected, hoped))

    for name, blocks in usable.items():
        if not all(block.matches_eager for block in blocks):
            continue
        line, hoped = regional([change(index, block) for index, block in enumerate(blocks)])
        add("regional", name, line, hoped)
        if "regional+rest" in survey.scopes:
            rest_s = eager_s - sum(shares)
            expected = Line(line.start_s + blocks[0].compile_s, line.step_s - _REST_EXPECTED_GAIN * rest_s)
            hoped = Line(line.start_s, line.step_s - _REST_HOPED_GAIN * rest_s)
            add("regional+rest", name, expected, hoped)
        further_s = sum(
            b.compile_s * (len(v.paths) - 1) for v, b in zip(survey.variants, blocks, strict=True)
        )
        expected = Line(line.start_s + _FULL_EXPECTED_COMPILE * further_s, line.step_s * _FULL_EXPECTED_STEP)
        hoped = Line(
            line.start_s + _FULL_HOPED_COMPILE * further_s, min(line.step_s, eager_s) * _FULL_HOPED_STEP
        )
        is_one_session = candidates[name].backend == onnx_runtime.NAME
        add("full", name, expected, Line(hoped.start_s, 0) if is_one_session else hoped)
        if "linked" in survey.scopes:
            start_s = line.start_s + _LINKED_COMPILE * further_s
            expected = Line(start_s + blocks[0].compile_s, expected.step_s)
            add("linked", name, expected, Line(start_s, hoped.step_s))

    rules, changes = [], []
    for index, variant in enumerate(survey.variants):
        options = {n: change(index, blocks[index]) for n, blocks in usable.items() if is_sound(blocks[index])}
        name = min(options, key=lambda name: options[name].total_s(steps), default="")
        if name and options[name].total_s(steps) < 0:
            rules.append(Rule(variant.paths, candidates[name]))
            changes.append(options[name])
    if rules and (len(rules) < len(survey.variants) or len({rule.settings for rule in rules}) > 1):
        found.append(Forecast("regional, mixed", "regional", Plan(tuple(rules)), *regional(changes)))
    return sorted(found, key=lambda forecast: forecast.expected.total_s(steps))
