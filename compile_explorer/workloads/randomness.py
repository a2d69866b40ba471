"""The random state of torch, Python and NumPy. Speech models, for one, draw their masks from NumPy."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import numpy
import torch

from compile_explorer.runtime.backends import default_device
from compile_explorer.torch_private.patching import ThreadPatches


def generators_left_alone() -> AbstractContextManager[None]:
    """For a thread beside a free notebook: it sets no generator's state, since the user may be drawing too."""
    return _left_alone.on(True)


@contextmanager
def own_randomness() -> Iterator[None]:
    """Afterwards the random state is as it was before."""
    if _left_alone.value:
        yield
        return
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


def can_seed() -> bool:
    return not _left_alone.value


def seed_step(seed: int, device: torch.device) -> None:
    """Unlike `torch.manual_seed`, this leaves other devices alone."""
    if _left_alone.value:
        return
    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def users_random_state(device: torch.device) -> Any:
    """Changes with each draw from a generator that is left alone; None where the trial has its own."""
    return generator_states(device) if _left_alone.value else None


def generator_states(device: torch.device) -> Any:
    on_device = [] if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device).tolist()
    return (
        torch.get_rng_state().tolist(),
        on_device,
        random.getstate(),
        pickle.dumps(numpy.random.get_state()),
    )


def _patches() -> Iterator[AbstractContextManager[Any]]:
    """Dynamo puts the states back after each compile, and the user would then draw the same numbers again."""

    def unless_left_alone(set_state: Callable[..., None]) -> Callable[..., None]:
        @wraps(set_state)
        def maybe_set(*args: Any, **kwargs: Any) -> None:
            if not _left_alone.value:
                set_state(*args, **kwargs)

        return maybe_set

    setters = [(owner, "set_rng_state") for owner in (torch, torch.random, torch.cuda, torch.xpu)]
    for owner, name in (*setters, (random, "setstate")):
        yield patch.object(owner, name, unless_left_alone(getattr(owner, name)))


_left_alone: ThreadPatches[bool] = ThreadPatches(_patches)
