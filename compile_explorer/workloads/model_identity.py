"""What tells one model's architecture from another's."""

import hashlib
from dataclasses import dataclass

from torch import Tensor, nn

from compile_explorer.structure.tree import ModuleTree, Node
from compile_explorer.torch_private.modules import saved_tensors_of

_SIZES = (
    *("in_features", "out_features", "kernel_size", "stride", "padding", "dilation", "output_size"),
    *("scale_factor", "num_groups", "num_heads", "n_head", "heads", "head_dim", "top_k", "sliding_window"),
)
"""They change the work, but need not show in a weight's shape. Other attributes may count steps."""


@dataclass(frozen=True)
class ModelIdentity:
    """Equal for equal architectures, whatever their weights' values, device or plan."""

    name: str
    parameters: int
    digest: str
    """Of each module's path, class and sizes, and of its weights' shapes and dtypes."""

    def __str__(self) -> str:
        return f"{self.name} with {self.parameters:,} parameters (architecture {self.digest[:8]})"


def identify_model(model: nn.Module) -> ModelIdentity:
    tree = ModuleTree(model)
    modules = [_described(node) for node in tree.nodes.values()]
    digest = hashlib.blake2s(repr(modules).encode(), digest_size=8).hexdigest()
    return ModelIdentity(tree.root.inner.class_name, tree.root.parameters, digest)


def _described(node: Node) -> tuple[object, ...]:
    """A class goes by its bare name, since a script's module is `__main__` in one run and not in the next."""
    attributes = vars(node.module)
    return (
        node.class_name,
        [(name, child.path) for name, child in node.children.items()],
        sorted((name, *_layout(tensor)) for name, tensor in saved_tensors_of(node.module)),
        [(name, attributes[name]) for name in _SIZES if _is_size(attributes.get(name))],
    )


def _layout(tensor: Tensor) -> tuple[object, ...]:
    shape = None if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
    return shape, str(tensor.dtype), type(tensor).__name__


def _is_size(value: object) -> bool:
    return all(map(_is_size, value)) if isinstance(value, tuple | list) else type(value) in (int, float, str)
