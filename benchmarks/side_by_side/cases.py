"""The models and steps that are compared."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from compile_explorer.runtime.backends import default_device

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS, DECODED_TOKENS = 8, 32
Inputs = dict[str, Any]


@dataclass(frozen=True)
class Case:
    title: str
    model: Callable[[], nn.Module]
    inputs: Callable[[], Inputs]
    step: Callable[[nn.Module, Inputs], list[Tensor]]
    """Gives what is compared with eager."""
    mode: str | None = None
    """Every contender compiles with it."""
    tolerance: float = 1e-3
    sampling_s: float = 8


@torch.no_grad()
def forward(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    return [model(**inputs).logits]


def generate(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return [model.generate(**inputs, **lengths, do_sample=False, disable_compile=True)]


def decode(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    """The text is dictated, since in bfloat16 the last digit may choose another token."""
    options = {"max_new_tokens": DECODED_TOKENS, "output_logits": True, "return_dict_in_generate": True}
    dictation = [lambda tokens, scores: torch.zeros_like(scores)]
    return [torch.stack(model.generate(**inputs, **options, logits_processor=dictation).logits)]


def train(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    optimizer.zero_grad()
    loss = model(**inputs, labels=inputs["input_ids"], use_cache=False).loss
    loss.backward()
    optimizer.step()
    return [loss.detach(), *(parameter.grad for parameter in model.parameters())]


def narrow_llama(layers: int) -> nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=1024,
        hidden_size=128,
        intermediate_size=344,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return transformers.LlamaForCausalLM(config).eval()


def large_llama(is_training: bool = False, **generation: Any) -> nn.Module:
    """The sizes of Llama 3.2 1B, with random weights."""
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    with default_device():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.generation_config.update(**generation)
    return model.train(is_training)


def pretrained(auto_class: str, name: str) -> Callable[[], nn.Module]:
    return lambda: getattr(transformers, auto_class).from_pretrained(name, dtype=torch.float32)


def text(batch: int, length: int) -> Callable[[], Inputs]:
    return lambda: {"input_ids": torch.randint(3, 1024, (batch, length))}


CASES = {
    **{
        f"llama-{layers}": Case(
            f"Llama, width 128, {layers} layers, 1×32 tokens",
            partial(narrow_llama, layers),
            text(1, 32),
            forward,
        )
        for layers in (8, 24, 80)
    },
    "smollm2": Case(
        "SmolLM2-135M, 1×32 tokens", pretrained("AutoModelForCausalLM", SMOL), text(1, 32), forward
    ),
    "smollm2-generate": Case(
        f"SmolLM2-135M, generate {NEW_TOKENS} tokens",
        pretrained("AutoModelForCausalLM", SMOL),
        text(1, 32),
        generate,
    ),
    "bert": Case(
        "BERT base, 1×32 tokens",
        pretrained("AutoModelForMaskedLM", "google-bert/bert-base-uncased"),
        text(1, 32),
        forward,
    ),
    "vit": Case(
        "ViT base, one image",
        pretrained("AutoModelForImageClassification", "google/vit-base-patch16-224"),
        lambda: {"pixel_values": torch.randn(1, 3, 224, 224)},
        forward,
    ),
    "train": Case(
        "Training step, Llama, width 128, 8 layers, 4×32 tokens",
        lambda: narrow_llama(8).train(),
        text(4, 32),
        train,
    ),
}
_LARGE = {
    "forward": ("Forward, 1×128 tokens", large_llama, text(1, 128), forward),
    "decode": (
        f"{DECODED_TOKENS} tokens after 128, static cache",
        partial(large_llama, cache_implementation="static", disable_compile=True),
        text(1, 128),
        decode,
    ),
    "train": ("Training, 1×512 tokens", partial(large_llama, is_training=True), text(1, 512), train),
}
GPU_CASES = {
    f"1b-{name}{'-graphs' * bool(mode)}": Case(*parts, mode=mode, tolerance=0.1, sampling_s=3)
    for name, parts in _LARGE.items()
    for mode in (None, "reduce-overhead")
}
CASES |= GPU_CASES
