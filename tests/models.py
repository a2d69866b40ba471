"""Small random-weight builds of real architectures."""

import torch
import transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

_TEXT = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
_DECODER = _TEXT | {"num_hidden_layers": 12, "num_key_value_heads": 2}
_CAUSAL = "AutoModelForCausalLM"

ARCHITECTURES = {
    "llama": (_CAUSAL, _DECODER),
    "qwen3": (_CAUSAL, _DECODER | {"head_dim": 16}),
    "gemma2": (_CAUSAL, _DECODER | {"head_dim": 16, "sliding_window": 8}),
    "mixtral": (_CAUSAL, _DECODER | {"num_local_experts": 4}),
    "gpt2": (
        _CAUSAL,
        {"vocab_size": 128, "n_embd": 64, "n_layer": 12, "n_head": 4, "bos_token_id": 1, "eos_token_id": 2},
    ),
    "t5": (
        "AutoModelForSeq2SeqLM",
        {"vocab_size": 128, "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 10, "num_heads": 4}
        | {"decoder_start_token_id": 0},
    ),
    "bert": ("AutoModelForMaskedLM", _TEXT | {"num_hidden_layers": 12}),
    "vit": (
        "AutoModelForImageClassification",
        {"image_size": 32, "patch_size": 8, "hidden_size": 64, "intermediate_size": 96}
        | {"num_hidden_layers": 12, "num_attention_heads": 4},
    ),
    "resnet": (
        "AutoModelForImageClassification",
        {"embedding_size": 16, "hidden_sizes": [16, 32, 64, 128], "depths": [3, 4, 6, 3]},
    ),
}


def build(name, **overrides):
    """The model in eval mode, with the same weights each time."""
    auto_class, config = ARCHITECTURES[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **config | overrides)
    return getattr(transformers, auto_class).from_config(config).eval()


def tokens(length=8, batch=1):
    return torch.randint(3, 128, (batch, length), generator=torch.Generator().manual_seed(length))


class CountingBackend:
    """Counts graphs built and graphs run, so that tests need not trust the status that they check."""

    def __init__(self, inner="eager"):
        self.inner = inner
        self.graphs = []
        self.calls = 0

    def __call__(self, graph, example_inputs):
        self.graphs.append(graph)
        compiled = torch._dynamo.lookup_backend(self.inner)(graph, example_inputs)

        def run(*args):
            self.calls += 1
            return compiled(*args)

        return run
