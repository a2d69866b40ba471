"""The methods besides `forward` by which a program enters a module, as in `vae.decode`."""

from collections.abc import Iterator
from types import FunctionType

from torch import nn

from compile_explorer.structure.tree import ModuleTree, Node

USUAL_METHODS = ("encode", "decode", "get_text_features", "get_image_features", "get_audio_features")
# Their classes have dozens of public methods that compute nothing.
_LIBRARIES = ("torch", "transformers", "diffusers", "peft", "timm", "huggingface_hub", "builtins")


def other_methods(cls: type) -> tuple[str, ...]:
    """Those that a program may call in place of `forward`."""
    own = (
        name
        for base in cls.__mro__
        if base.__module__.partition(".")[0] not in _LIBRARIES
        for name, value in vars(base).items()
        if isinstance(value, FunctionType) and not name.startswith(("_", "init_", "reset_"))
    )
    names = dict.fromkeys([*(name for name in USUAL_METHODS if callable(getattr(cls, name, None))), *own])
    return tuple(name for name in names if not hasattr(nn.Module, name))


def entered_parts(tree: ModuleTree, node: Node) -> list[Node]:
    """The submodules that do the work of such methods. Each compiles by itself when it is called that way.

    Any helper might be such a method, so only in a pipeline's component does one of any name count.
    """
    methods = other_methods(type(node.module))
    is_component = tree.is_pipeline and node in tree.components
    if not (any(name in USUAL_METHODS for name in methods) or (methods and is_component)):
        return []
    return list(dict.fromkeys(_callable_children(node)))


def _callable_children(node: Node) -> Iterator[Node]:
    for child in node.children.values():
        yield from [child.inner] if child.has_forward else _callable_children(child)
