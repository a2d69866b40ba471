"""The pretrained models, their inputs and their step."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import compile_explorer as ce

NEW_TOKENS = 16
_GREEDY = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
_TEXT = (
    "A compiler reads a whole program before it runs any of it, and so it can leave out work that nobody needs. "
    "An interpreter takes one line at a time. It starts at once, but pays the same price on every pass through "
    "a loop. Most programs spend their time in a few such loops, so it is enough to compile those."
)


@dataclass(frozen=True)
class Case:
    title: str
    name: str
    loader: str
    tokens: int = 0
    """0 for a model of images."""
    generates: bool = False

    def model(self) -> nn.Module:
        model = getattr(transformers, self.loader).from_pretrained(self.name, dtype=torch.float32)
        if hasattr(model.config, "use_cache"):
            model.config.use_cache = self.generates
        return model

    def inputs(self, batch: int) -> dict[str, Any]:
        if not self.tokens:
            generator = torch.Generator().manual_seed(0)
            return {"pixel_values": torch.randn(batch, 3, 224, 224, generator=generator)}
        ids = transformers.AutoTokenizer.from_pretrained(self.name)(_TEXT, return_tensors="pt").input_ids[0]
        rows = ids.unfold(0, self.tokens, 1)[:batch].clone(memory_format=torch.contiguous_format)
        return {"input_ids": rows, "attention_mask": torch.ones_like(rows)}

    def workload(self, model: nn.Module, inputs: dict[str, Any]) -> ce.Workload:
        if self.generates:
            return ce.Workload(model, inputs | _GREEDY, kind="generate")
        return ce.Workload(model, inputs)

    @torch.no_grad()
    def step(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        """Gives the first output or, from `generate`, the logits of every new token."""
        if not self.generates:
            return model(**inputs)[0]
        output = model.generate(**inputs, **_GREEDY, output_logits=True, return_dict_in_generate=True)
        return torch.stack(output.logits)


CASES = {
    "minilm": Case("all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2", "AutoModel", 24),
    "distilgpt2": Case("distilgpt2, no cache", "distilbert/distilgpt2", "AutoModelForCausalLM", 22),
    "resnet-50": Case("ResNet-50", "microsoft/resnet-50", "AutoModelForImageClassification"),
    "dinov2": Case("dinov2-small", "facebook/dinov2-small", "AutoModel"),
    "smollm2": Case(
        "SmolLM2-135M, `generate`", "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", 16, True
    ),
}
