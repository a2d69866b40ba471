"""Models whose structure is the point: generated ones, and real ones in their usual wrappers."""

from contextlib import contextmanager

import torch
import torch.distributed as dist
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.models import build


class Block(nn.Module):
    """Calls its children in turn, indexing containers as a real parent does."""

    def __init__(self, children=None, /, **named):
        super().__init__()
        for name, child in {**(children or {}), **named}.items():
            setattr(self, name, child)

    def forward(self, x):
        for child in self.children():
            x = _call(child, x)
        return x + 1


class OtherBlock(Block):
    pass


def _call(module, x):
    if not isinstance(module, nn.ModuleList | nn.ModuleDict):
        return module(x)
    for child in module.children():
        x = _call(child, x)
    return x


def linear(width=4):
    return nn.Linear(width, width)


def skeleton(name, **overrides):
    with torch.device("meta"):
        return build(name, **overrides)


def with_lora(model, targets=("q_proj", "v_proj"), **config):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=list(targets), **config))


def with_checkpoints(llama):
    for index, layer in enumerate(llama.model.layers):
        llama.model.layers[index] = checkpoint_wrapper(layer)
    return llama


@contextmanager
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _parents(children):
    by_name = st.dictionaries(st.sampled_from(["a", "ab", "mlp", "b1", "b2", "b10"]), children, min_size=1)
    in_order = st.lists(children, min_size=1, max_size=4)
    return st.one_of(
        by_name.map(Block),
        by_name.map(OtherBlock),
        by_name.map(nn.ModuleDict),
        in_order.map(nn.ModuleList),
        in_order.map(lambda modules: nn.Sequential(*modules)),
    )


_leaves = st.one_of(st.builds(nn.ReLU), st.builds(linear, st.sampled_from([1, 2])))
models = st.lists(st.recursive(_leaves, _parents, max_leaves=8), min_size=1, max_size=3).map(
    lambda parts: Block(dict(zip(["a", "b1", "b2"], parts, strict=False)))
)


@st.composite
def models_with_aliases(draw):
    model = draw(models)
    for number in range(draw(st.integers(0, 2))):
        holder, shared = (draw(st.sampled_from(list(model.modules()))) for _ in range(2))
        if isinstance(holder, Block) and holder not in list(shared.modules()):
            holder.add_module(f"alias_{'xy'[number]}", shared)
    return model
