"""Whether a step decodes with a KV cache that grows, for which CUDA graphs are recorded again at each length."""

from typing import Any

from compile_explorer.runtime.compiling.inlined_methods import cache_parts
from compile_explorer.worker.stepping.intercept import intercepting
from compile_explorer.worker.stepping.steps import Steps
from compile_explorer.workloads.inputs import Call

RECORDS_EACH_LENGTH = (
    "The KV cache grows, so torch records CUDA graphs again for each length. A trial repeats the same lengths and "
    'times only replays, so real prompts would be slower. Pass cache_implementation="static" among the inputs.'
)


def cache_grows(steps: Steps) -> bool:
    """The model has to be eager."""
    found: list[Any] = []

    def look(path: str, call: Call) -> None:
        caches = (part for part in cache_parts((call.args, call.kwargs)) if hasattr(part, "layers"))
        found.extend(cache for cache in caches if not cache.is_compileable and cache.get_seq_length())

    modules = steps.model.named_modules()
    decoders = {path: module for path, module in modules if hasattr(module, "prepare_inputs_for_generation")}
    with intercepting(decoders, look):
        steps.run(0)
    return bool(found)
