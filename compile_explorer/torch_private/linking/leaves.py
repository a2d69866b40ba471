"""Linking a model that calls `requires_grad_()` on an activation, as LoRA with checkpointing does on the embeddings.

AOTAutograd would drop that call, so Dynamo breaks the graph. Between two pieces it can run eager instead.
This can go when AOTAutograd keeps its effect.
"""

from typing import Any

from torch import Tensor

from compile_explorer.torch_private.linking.examples import example


def new_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()


def take_over(output: Any, tensor: Any, args: Any, kwargs: Any) -> bool:
    """Makes the variable stand for a new leaf, if nothing else could tell that from a change in place."""
    node = tensor.as_proxy().node
    fake = example(node)
    is_on = all(each.is_python_constant() and each.as_python_constant() for each in (*args, *kwargs.values()))
    if not is_on or tensor.source or fake.requires_grad or not fake.is_floating_point() or node.users:
        return False
    is_shared = any(other is not node and example(other) is fake for other in output.graph.nodes)
    if is_shared or output.current_tracer is not output.root_tracer:
        return False
    tensor.proxy = output.create_proxy("call_function", new_leaf, (tensor.as_proxy(),), {})
    with fake.fake_mode:
        tensor.proxy.node.meta["example_value"] = new_leaf(fake)
    tensor.requires_grad = True
    return True
