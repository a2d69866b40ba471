"""Real architectures, two layers deep, under a head that has a mask, a buffer and an unused weight."""

from typing import Any

import torch
from torch import Tensor, nn

import compile_explorer as ce
from tests.models import build

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_TWO = {"num_hidden_layers": 2}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "llama": _TWO,
    "mixtral": _TWO | {"num_local_experts": 4},
    "gpt2": {"n_layer": 2},
    "bert": _TWO,
    "vit": _TWO | {"num_labels": 128, "hidden_dropout_prob": 0.1},
    "resnet": {
        "embedding_size": 32,
        "hidden_sizes": [32],
        "depths": [2],
        "layer_type": "basic",
        "num_labels": 128,
    },
}
_CLASSES, _ROWS = 128, 4
_LOSS_SCALE = 256
"""As a GradScaler has one, since small gradients vanish in float16."""


class Head(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("banned", torch.arange(_CLASSES) < 8)
        self.register_buffer("mean", torch.zeros(_CLASSES))
        self.side = nn.Parameter(torch.ones(_CLASSES))

    def forward(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The loss does not use the second output."""
        if self.training:
            self.mean.lerp_(logits.detach().flatten(0, -2).mean(0), 0.5)
        mask = max(-1e9, torch.finfo(logits.dtype).min)
        return logits.masked_fill(self.banned, mask), logits * self.side


class Subject(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.body, self.head = build(name, **ARCHITECTURES[name]), Head()

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x).logits)[0]  # type: ignore[no-any-return]


def loss(logits: Tensor) -> Tensor:
    rows = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    return _LOSS_SCALE * nn.functional.cross_entropy(rows, 8 + torch.arange(len(rows)) % 100)


def workload(name: str, dtype: torch.dtype, kind: Any, seed: int) -> ce.Workload:
    model = Subject(name).to(dtype).train(kind == "train")
    generator = torch.Generator().manual_seed(seed)
    if name in ("vit", "resnet"):
        inputs = torch.randn(_ROWS, 3, 32, 32, generator=generator).to(dtype)
    else:
        inputs = torch.randint(3, _CLASSES, (_ROWS, 16), generator=generator)
    return ce.Workload(model, inputs, kind, loss=loss if kind == "train" else None)
