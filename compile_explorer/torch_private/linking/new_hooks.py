"""Whether a call has put hooks on the model, as Hugging Face does in the first one with `output_hidden_states`."""

from torch import nn
from torch.utils.hooks import RemovableHandle


def next_id() -> int:
    return RemovableHandle.next_id


def has_any_since(model: nn.Module, first_id: int) -> bool:
    """Hooks on tensors and on autograd's nodes take ids too."""
    tables = (
        table for module in model.modules() for table in (module._forward_hooks, module._forward_pre_hooks)
    )
    return any(key >= first_id for table in tables for key in table if type(key) is int)
