"""The `generate` step. Logits processors, which are called once for each new token, watch it."""

import copy
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from compile_explorer.workloads.clocks import Stopwatch
from compile_explorer.workloads.inputs import Call

NEW_TOKENS = 16
_NOT_BY_THE_USER = "by compile_explorer"
"""A true value for `disable_compile`, which can be told from the user's own."""


def generate(model: Any, call: Call, on_token: Any) -> Any:
    from transformers import LogitsProcessorList

    keywords = dict(call.kwargs)
    config = keywords.get("generation_config")
    disabled = _disabled(
        keywords.pop("disable_compile", None), config, getattr(model, "generation_config", None)
    )
    if config is not None:
        keywords["generation_config"] = _without_compile(config, disabled)
    else:
        keywords["disable_compile"] = disabled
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
            config = module.generation_config
            module.generation_config = _without_compile(config, _disabled(None, config))


@contextmanager
def noting_own_compiles() -> Iterator[set[str]]:
    """Gives the names of the models that, by transformers' own rule, the user's `generate` would compile."""
    names: set[str] = set()
    mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)
    would_compile = mixin and mixin._valid_auto_compile_criteria

    def noting(model: Any, keywords: dict[str, Any], config: Any) -> bool:
        if config.disable_compile == _NOT_BY_THE_USER:
            config = _without_compile(config, False)
        with patch.dict(os.environ):  # The rule also sets a variable.
            if would_compile and would_compile(model, keywords, config):
                names.add(type(model).__name__)
        return False

    with patch.object(mixin, "_valid_auto_compile_criteria", noting) if mixin else nullcontext():
        yield names


def _disabled(keyword: object, *configs: object) -> object:
    """The first that is set counts, as in transformers."""
    given = (keyword, *(getattr(config, "disable_compile", None) for config in configs))
    return next((value for value in given if value is not None), None) or _NOT_BY_THE_USER


def _without_compile(config: Any, disabled: object) -> Any:
    """With a static cache on a GPU, transformers would compile the baseline unasked."""
    config = copy.copy(config)
    config.disable_compile = disabled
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
