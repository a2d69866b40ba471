"""What to try, from one eager profile."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from compile_explorer.plans.plan import Plan
from compile_explorer.present.wording import duration_ms
from compile_explorer.results.work_kinds import (
    Parts,
    ceiling_of,
    library_in_words,
    library_ms,
    removable_ms,
    total_ms,
)

AdviceKind = Literal[
    "cuda_graphs", "link", "fuse", "pack_weights", "stay_eager", "lower_precision", "fuse_optimizer"
]
# Inductor seldom gets over half of what the ceiling allows, and a compiled call has a cost of its own.
WORTHWHILE_CEILING, _WORTHWHILE_MS = 1.25, 0.1
_LAUNCH_BOUND, _LIBRARY_BOUND, _OPTIMIZER_BOUND = 0.3, 0.5, 0.2
_SLOW_RATE, _VERY_SLOW_RATE = 0.8, 0.5


@dataclass(frozen=True)
class Advice:
    kind: AdviceKind
    title: str
    why: str
    plan: Plan | None = None
    """None where the change is not one of the plan."""


@dataclass(frozen=True)
class LibraryRate:
    """How fast the step's matrix products and convolutions run."""

    gflops: float
    large_product_gflops: float
    """Of one large product on the same device, in the same dtype."""

    @property
    def share(self) -> float:
        return self.gflops / self.large_product_gflops


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What the advice follows from."""

    parts: Parts
    ceiling: float
    blocks: Parts | None
    """What the repeated blocks take; None where the step calls none."""
    optimizer: Parts | None
    rate: LibraryRate | None
    device_type: str
    is_full_precision: bool
    has_backward: bool
    generates: bool


def advise(found: Findings) -> tuple[Advice, ...]:
    """Best first."""
    step_ms = total_ms(found.parts)
    saved_ms = step_ms - step_ms / found.ceiling
    pays = found.ceiling >= WORTHWHILE_CEILING and saved_ms >= _WORTHWHILE_MS
    advice = [*_compiling(found)] if pays else [_stay_eager(found, saved_ms)]
    library = library_ms(found.parts) / step_ms
    share = f"{library:.0%} of the step is {library_in_words(found.parts)}"
    rate, can_pack = (
        found.rate,
        found.device_type == "cpu" and found.is_full_precision and not found.has_backward,
    )
    if can_pack and library >= _LIBRARY_BOUND and rate and rate.share < _SLOW_RATE:
        why = (
            f"{share}, at {rate.share:.0%} of the rate of a large product here. Frozen weights and ONNX Runtime "
            "both pack the weights once, into a copy, which can make those quicker. ce.tune tries both."
        )
        plan = (Plan.linked if found.blocks else Plan.full)(freeze_weights=True)
        place = 0 if rate.share < _VERY_SLOW_RATE or not pays else len(advice)
        if not pays:
            advice = [replace(advice[0], title="Otherwise, do not compile this")]
        advice.insert(place, Advice("pack_weights", "Freeze the weights", why, plan))
    if found.optimizer and (optimizer := removable_ms(found.optimizer) / step_ms) >= _OPTIMIZER_BOUND:
        why = f"The optimizer takes {optimizer:.0%} of the step, and no plan compiles it. Give it fused=True."
        place = 0 if optimizer * step_ms > saved_ms else len(advice)
        advice.insert(place, Advice("fuse_optimizer", "Use a fused optimizer", why))
    if library >= _LIBRARY_BOUND and found.is_full_precision:
        how = (
            "bfloat16 or int8, where the processor has instructions for them"
            if found.device_type == "cpu"
            else "TF32, or autocast to bfloat16 or float16"
        )
        why = f"{share} in float32, which fusing does not shorten. Try {how}, and check the outputs."
        advice.append(Advice("lower_precision", "Use a smaller dtype", why))
    return tuple(advice)


def _stay_eager(found: Findings, saved_ms: float) -> Advice:
    why = (
        f"Fusing and removing overhead could save at most {duration_ms(saved_ms)} of "
        f"{duration_ms(total_ms(found.parts))} ({found.ceiling:.2f}×), and compiled code has costs of its own."
    )
    if found.parts["convolutions"] > total_ms(found.parts) * _LIBRARY_BOUND:
        why += " But convolutions may gain from Inductor's memory format, which only a trial shows."
    return Advice("stay_eager", "Do not compile this", why, Plan())


def _compiling(found: Findings) -> Iterator[Advice]:
    step_ms = total_ms(found.parts)
    overhead = found.parts["overhead"] / step_ms
    optimizer_ms = found.optimizer["elementwise"] + found.optimizer["copies"] if found.optimizer else 0
    fusible = (found.parts["elementwise"] + found.parts["copies"] - optimizer_ms) / step_ms
    whole = Plan.linked if found.blocks else Plan.full
    if found.device_type == "cuda" and overhead >= _LAUNCH_BOUND:
        why = f"The card waits for launches in {overhead:.0%} of the step, and a CUDA graph replays them as one."
        why += ' Pass cache_implementation="static" among the inputs.' * found.generates
        yield Advice("cuda_graphs", "Use CUDA graphs", why, whole(mode="reduce-overhead"))
    gain = f"One graph of the whole model could gain up to {found.ceiling:.2f}×."
    python = f"Python and launches take {overhead:.0%} of the step."
    fusing = f"Elementwise work, norms and copies take {fusible:.0%} of the step, and Inductor fuses them."
    title = "Link the blocks into one graph" if found.blocks else "Compile the whole model"
    if overhead >= fusible:
        one_graph = Advice("link", title, f"{python} {gain}", whole())
    else:
        one_graph = Advice("fuse", title, f"{fusing} {gain}", whole())
    regional = ceiling_of(step_ms, removable_ms(found.blocks)) if found.blocks else 1
    if regional < WORTHWHILE_CEILING:
        yield one_graph
        return
    why = f"{fusing} The repeated blocks alone could gain up to {regional:.2f}×, and are the quickest to compile."
    blocks = Advice("fuse", "Compile the repeated blocks", why, Plan.regional())
    is_enough = fusible > overhead and regional >= 0.9 * found.ceiling
    yield from (blocks, one_graph) if is_enough else (one_graph, blocks)
