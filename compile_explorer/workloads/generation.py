"""The `generate` step. Logits processors, which are called once for each new token, watch it."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from compile_explorer.workloads.clocks import Stopwatch
from compile_explorer.workloads.inputs import Call

NEW_TOKENS = 16


def generate(model: Any, call: Call, on_token: Any) -> Any:
    from transformers import LogitsProcessorList

    keywords = dict(call.kwargs)
    if keywords.get("generation_config") is not None:
        keywords["generation_config"] = _without_compile(keywords["generation_config"])
    else:
        keywords["disable_compile"] = True
        keywords.setdefault("do_sample", False)
        if "max_length" not in keywords:
            # An early end would give the two sides different work.
            keywords.setdefault("min_new_tokens", keywords.setdefault("max_new_tokens", NEW_TOKENS))
    processors = [*(keywords.get("logits_processor") or ()), *([on_token] if on_token else ())]
    keywords["logits_processor"] = LogitsProcessorList(processors)
    return model.generate(*call.args, **keywords)


def keep_generate_eager(model: nn.Module) -> None:
    """For a custom step that calls `generate`. Call this inside `restoring`, which undoes it."""
    for module in model.modules():
        if hasattr(vars(module).get("generation_config"), "disable_compile"):
            module.generation_config = _without_compile(module.generation_config)


def _without_compile(config: Any) -> Any:
    """With a static cache on a GPU, transformers would compile the baseline unasked."""
    config = copy.copy(config)
    config.disable_compile = True
    return config


@dataclass
class TokenTimer:
    stopwatch: Stopwatch
    first_ms: float = 0.0
    rounds: int = 0

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        if not self.rounds:
            self.first_ms = self.stopwatch.read_ms()
        self.rounds += 1
        return scores

    def tokens_in(self, output: Any) -> int:
        return self.rounds and self.rounds * len(getattr(output, "sequences", output))


@dataclass
class FixedTokens:
    """Records the scores and fixes each token, since after one near tie two runs could not be compared."""

    scores: list[Tensor] = field(default_factory=list)

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        self.scores.append(scores.clone())
        forced = torch.full_like(scores, -torch.inf)
        forced[:, (scores.shape[1] // 2 + len(self.scores)) % scores.shape[1]] = 0
        return forced
