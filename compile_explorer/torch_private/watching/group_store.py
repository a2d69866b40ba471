"""The key-value store by which the ranks of a distributed run found each other."""

from typing import Any

import torch


def group_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()
