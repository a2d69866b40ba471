"""The built-in model, which needs no download."""

import torch

from compile_explorer.runtime.backends import default_device
from compile_explorer.workloads.workload import Workload


def demo_workload() -> Workload:
    """A forward pass of a small Llama with random weights, on the accelerator if there is one."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=1024,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=12,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = LlamaForCausalLM(config)
    return Workload(model.to(default_device()).eval())
