"""A backend that tells which weights reached a graph, so that tests need not trust any status."""

from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch._dynamo.backends import registry


@dataclass
class Graph:
    keywords: dict
    is_dynamic: bool


class Recorder:
    def __init__(self):
        self.graphs = []
        self._calls = []

    def __call__(self, graph, example_inputs, **keywords):
        self.graphs.append(Graph(keywords, any(isinstance(value, torch.SymInt) for value in example_inputs)))

        def run(*inputs):
            self._calls.append(
                (keywords, {id(value) for value in inputs if isinstance(value, torch.nn.Parameter)})
            )
            return graph(*inputs)

        return run

    def take(self, model):
        """For each graph with weights that ran since the last time: the module around them, and its keywords."""
        names = {id(weight): name.split(".")[:-1] for name, weight in model.named_parameters()}
        calls, self._calls = self._calls, []
        return [(_common_path([names[i] for i in ids]), keywords) for keywords, ids in calls if ids]

    def ran(self, model):
        return [path for path, _ in self.take(model)]


def _common_path(paths):
    shared = 0
    while all(len(path) > shared and path[shared] == paths[0][shared] for path in paths):
        shared += 1
    return ".".join(paths[0][:shared])


@contextmanager
def registered_recorder():
    """Files can only name a backend, so this one is registered as "recorder"."""
    recorder = Recorder()
    registry.register_backend(recorder, name="recorder")
    try:
        yield recorder
    finally:
        del registry._BACKENDS["recorder"], registry._COMPILER_FNS["recorder"]
