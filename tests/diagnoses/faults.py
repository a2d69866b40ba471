"""Backends that are wrong in a known place. Alike layers share a graph, so a layer is told by its weight."""

import torch


def wrong_with(model, paths, change, when=lambda inputs: True):
    """Every graph that reads the weight of one of these modules has its outputs changed."""
    marks = [model.get_submodule(path).weight.detach().clone() for path in paths]

    def is_marked(value):
        return any(value.shape == mark.shape and torch.equal(value, mark) for mark in marks)

    def planted(graph, example_inputs):
        def run(*inputs):
            outputs, tensors = graph(*inputs), [value for value in inputs if isinstance(value, torch.Tensor)]
            if not (any(map(is_marked, tensors)) and when(tensors)):
                return outputs
            return [
                change(out) if torch.is_tensor(out) and out.is_floating_point() else out for out in outputs
            ]

        return run

    return planted


def scaled(factor):
    return lambda output: output * factor


def with_a_nan(output):
    return output.flatten().index_fill(0, torch.tensor([0], device=output.device), torch.nan).view_as(output)


def with_doubled_gradient(output):
    return output + (output - output.detach())


def is_decoding(tensors):
    return any(tensor.ndim == 3 and tensor.shape[1] == 1 for tensor in tensors)
