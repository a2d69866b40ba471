"""ONNX Runtime as its own docs have it: one export of the whole model, and a session with default settings."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from benchmarks.pretrained.cases import NEW_TOKENS
from compile_explorer.runtime.onnx_runtime import load


class _FirstOutput(nn.Module):
    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, values: list[Tensor]) -> Tensor:
        return self.model(**dict(zip(self.names, values, strict=True)))[0]


class _Decoder(nn.Module):
    """Its cache is a list of tensors. It serves the prompt too, with an empty one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, values: list[Tensor]) -> list[Tensor]:
        ids, mask, *past = values
        cache = DynamicCache(config=self.model.config)
        for layer, keys, held in zip(cache.layers, past[::2], past[1::2], strict=True):
            layer.lazy_initialization(keys, held)
            layer.keys, layer.values = keys, held
        logits = self.model(ids, attention_mask=mask, past_key_values=cache, logits_to_keep=1).logits
        return [logits[:, -1], *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))]


def forward(model: nn.Module, inputs: dict[str, Tensor]) -> Callable[[], Tensor]:
    run = _exported(_FirstOutput(model, list(inputs)), list(inputs.values()), None)
    arrays = [value.numpy() for value in inputs.values()]
    return lambda: torch.from_numpy(run(arrays)[0])


def generate(model: nn.Module, inputs: dict[str, Tensor]) -> Callable[[], Tensor]:
    config, ids = model.config, inputs["input_ids"]
    free, tensors = torch.export.Dim.DYNAMIC, 2 * config.num_hidden_layers

    def cache(length: int) -> list[Tensor]:
        return [
            torch.zeros(len(ids), config.num_key_value_heads, length, config.head_dim) for _ in range(tensors)
        ]

    example = [ids, ids.new_ones(len(ids), ids.size(1) + 3), *cache(3)]
    run = _exported(_Decoder(model), example, ([{1: free}] * 2 + [{2: free}] * tensors,))
    empty = [tensor.numpy() for tensor in cache(0)]

    def step() -> Tensor:
        new, past, logits = ids.numpy(), empty, []
        for length in range(ids.size(1), ids.size(1) + NEW_TOKENS):
            scores, *past = run([new, numpy.ones((len(ids), length), numpy.int64), *past])
            logits.append(scores.copy())
            scores[:, model.generation_config.eos_token_id] = -numpy.inf
            new = scores.argmax(-1)[:, None]
        return torch.from_numpy(numpy.stack(logits))

    return step


def _exported(module: nn.Module, example: list[Tensor], sizes: Any) -> Callable[[list[Any]], list[Any]]:
    runtime, names = load(), [f"input_{number}" for number in range(len(example))]
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        file = Path(folder, "model.onnx")
        torch.onnx.export(
            module.eval(), (example,), file, input_names=names, dynamic_shapes=sizes, verbose=False
        )
        session = runtime.InferenceSession(file, options, ["CPUExecutionProvider"])
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))
