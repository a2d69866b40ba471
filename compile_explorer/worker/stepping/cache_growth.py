"""Whether a step decodes with a KV cache that grows, for which CUDA graphs are recorded again at each length."""

from contextlib import ExitStack
from typing import Any

from compile_explorer.runtime.compiling.inlined_methods import cache_parts
from compile_explorer.worker.stepping.steps import Steps

RECORDS_EACH_LENGTH = (
    "The KV cache grows, so torch records CUDA graphs again for each length. A trial repeats the same lengths and "
    'times only replays, so real prompts would be slower. Pass cache_implementation="static" among the inputs.'
)


def cache_grows(steps: Steps) -> bool:
    found: list[Any] = []

    def look(module: Any, args: Any, kwargs: Any) -> None:
        caches = (part for part in cache_parts((args, kwargs)) if hasattr(part, "layers"))
        found.extend(cache for cache in caches if not cache.is_compileable and cache.get_seq_length())

    with ExitStack() as hooks:
        for module in steps.model.modules():
            if hasattr(module, "prepare_inputs_for_generation"):
                hooks.enter_context(module.register_forward_pre_hook(look, with_kwargs=True))
        steps.run(0)
    return bool(found)
