"""The random state of torch, Python and NumPy. Speech models, for one, draw their masks from NumPy."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy
import torch

from compile_explorer.runtime.backends import default_device


@contextmanager
def own_randomness() -> Iterator[None]:
    """Afterwards the random state is as it was before."""
    accelerator = default_device()
    module = torch.get_device_module(accelerator)
    # Reading a card's state would start a context on it, so take only the one in use.
    in_use = accelerator.type != "cpu" and getattr(module, "is_initialized", lambda: True)()
    devices = [torch.accelerator.current_device_index()] if in_use else []
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(devices, device_type=accelerator.type):
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)


def seed_step(seed: int, device: torch.device) -> None:
    """Unlike `torch.manual_seed`, this leaves other devices alone."""
    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
