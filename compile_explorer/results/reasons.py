"""Why a trial came out as it did, and what to try next, in a sentence each."""

from collections.abc import Sequence

from compile_explorer.plans.plan import Plan, settings_of
from compile_explorer.present.wording import duration_ms
from compile_explorer.results.forecast import WORTHWHILE_CEILING
from compile_explorer.results.work_kinds import (
    Parts,
    ceiling_of,
    library_in_words,
    library_ms,
    removable_ms,
    total_ms,
)
from compile_explorer.runtime import onnx_runtime
from compile_explorer.runtime.status import RegionStatus

_NO_KERNELS = ("eager", "aot_eager")
_CLEARLY_LONGER = 1.15


def where_the_time_went(eager: Parts, planned: Parts, plan: Plan) -> str:
    def change(before: float, after: float) -> str:
        return f"from {duration_ms(before)} to {duration_ms(after)}"

    fusible = [parts["elementwise"] + parts["copies"] for parts in (eager, planned)]
    changes = [
        (library_ms(eager), library_ms(planned), library_in_words(eager)),
        (fusible[0], fusible[1], "elementwise work and copies"),
        (eager["overhead"], planned["overhead"], "Python and launches"),
    ]
    if any(s.backend == onnx_runtime.NAME or (s.options or {}).get("cpp_wrapper") for s in settings_of(plan)):
        name = "all kernels, which a profiler cannot tell apart under this plan"
        changes[:2] = [(library_ms(eager) + fusible[0], library_ms(planned) + fusible[1], name)]
    (before, after, name), *others = sorted((c for c in changes if c[0] or c[1]), reverse=True)
    first = f"{name}, {before / total_ms(eager):.0%} of the eager step, went {change(before, after)}"
    rest = [f"{name} {change(before, after)}" for before, after, name in others]
    return f"Time in {'; '.join([first, *rest])}."


def what_to_try(
    eager: Parts, planned: Parts, plan: Plan, statuses: Sequence[RegionStatus], device: str
) -> str:
    """For a plan whose outputs are not wrong."""
    step_ms = total_ms(planned)
    ceiling = ceiling_of(step_ms, removable_ms(planned))
    overhead, is_whole = planned["overhead"] / step_ms, plan.is_linked or any(not s.path for s in statuses)
    fusible = removable_ms(planned) / step_ms - overhead
    growth_ms = library_ms(planned) - library_ms(eager)
    is_tried = any(s.freeze_weights or s.backend == onnx_runtime.NAME for s in settings_of(plan))
    may_pack = device == "cpu" and not is_tried
    if ceiling < WORTHWHILE_CEILING:
        remedy = (
            "a smaller dtype" + ' or, for inference, freeze_weights=True or backend="onnxruntime"' * may_pack
        )
        return (
            f"Since {library_ms(planned) / step_ms:.0%} of what is left is {library_in_words(planned)}, more fusing "
            f"could gain at most {ceiling:.2f}×, so try {remedy}."
        )
    # No ceiling here: it takes all that is no library's kernel for removable, even a sleep.
    outside = f"Time outside library kernels is {overhead + fusible:.0%} of the step"
    if not statuses:
        return f"{outside}, so try a plan that ce.profile advises."
    if broken := [status for status in statuses if status.state not in ("compiled", "reused")]:
        return (
            f"{outside}, and {len(broken)} of {len(statuses)} regions did not run as "
            f"one graph, so mend that first, starting with {broken[0].path or 'the model'}."
        )
    if all(status.backend in _NO_KERNELS for status in statuses):
        return f'{outside}, and this backend fuses nothing, so try backend="inductor".'
    if library_ms(planned) > _CLEARLY_LONGER * library_ms(eager) and growth_ms > removable_ms(planned) / 2:
        return (
            f"The library's kernels took {duration_ms(growth_ms)} longer than eager's, as they may on other memory "
            'formats, so try mode="max-autotune", or leave those layers eager.'
        )
    if overhead >= fusible:
        left = f"Python and launches still take {overhead:.0%} of the step"
        if device.startswith("cuda") and not any(status.cuda_graphs for status in statuses):
            return f'{left}, so try CUDA graphs with mode="reduce-overhead".'
        if is_whole:
            return (
                f"{left}, in guards, calls of kernels and the code around the model, so try a larger batch."
            )
        packing = ", and for inference freeze_weights=True" * (may_pack and library_ms(planned) > step_ms / 2)
        return (
            f"{left}, so try one graph for the whole model, with ce.Plan.linked() or ce.Plan.full(){packing}."
        )
    left = f"Elementwise work and copies still take {fusible:.0%} of the step"
    if is_whole:
        return f"{left}, in fused kernels and any optimizer, so try a smaller dtype or a fused optimizer."
    return f"{left}, so look in ce.profile for the modules outside the regions that have a high ceiling."
