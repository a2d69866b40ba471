"""`@layers`: the decoder layers that a model declares."""

from collections.abc import Iterable
from typing import Any, cast

from torch import nn

from compile_explorer.errors import SelectorError
from compile_explorer.structure.pipelines import Pipeline
from compile_explorer.structure.tree import ModuleTree, Node

_BLOCKS = "_repeated_blocks"


def declared_layers(tree: ModuleTree, top: Node | None = None) -> set[Node]:
    root = (top or tree.root).inner
    if not (layers := layers_if_declared(tree, root)):
        raise SelectorError(
            f"{root.class_name} declares no layers for '@layers'. Give it a get_compile_layers() method "
            "that returns them, keep them in `layers` or `model.layers`, or list their class names in "
            "`_repeated_blocks`. '@repeated' needs no declaration."
        )
    return layers


def layers_if_declared(tree: ModuleTree, top: Node) -> set[Node]:
    """The answer of the first way of declaring layers that has one."""
    root = top.inner
    if isinstance(root.module, Pipeline):
        return set().union(*(layers_if_declared(tree, child) for child in root.children.values()))
    return (
        _from_method(tree, root)
        or _from_container(root, "layers")
        or _from_container(root, "model", "layers")
        or declared_blocks(root)
        or _from_class_names(root, "_no_split_modules")
    )


def declared_blocks(node: Node) -> set[Node]:
    """Those that a diffusers model lists for regional compilation."""
    # Asking a module for what it lacks is slow, and this is asked of each.
    declares = _BLOCKS in vars(node.module) or hasattr(type(node.module), _BLOCKS)
    return _from_class_names(node, _BLOCKS) if declares else set()


def _from_method(tree: ModuleTree, root: Node) -> set[Node]:
    method = getattr(root.module, "get_compile_layers", None)
    entries = method() if callable(method) else None
    if entries is None:
        return set()
    expected = "It must give a ModuleList, modules, or (name, module) pairs."
    if isinstance(entries, nn.ModuleDict):
        entries = entries.values()
    if isinstance(entries, str) or not isinstance(entries, Iterable):
        raise SelectorError(f"get_compile_layers() returned a {type(entries).__name__}. {expected}")
    layers = set()
    for index, entry in enumerate(entries):
        is_pair = isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[0], str)
        module = cast(Any, entry)[1] if is_pair else entry
        if not isinstance(module, nn.Module):
            raise SelectorError(
                f"Entry {index} of get_compile_layers() is a {type(module).__name__}. {expected}"
            )
        node = tree.node_of(module)
        if node is None:
            raise SelectorError(
                f"Entry {index} of get_compile_layers() is no part of the model. Return its own submodules."
            )
        layers.add(node)
    return layers


def _from_container(node: Node, *names: str) -> set[Node]:
    for name in names:
        if name not in node.children:
            return set()
        node = node.children[name].inner
    is_container = isinstance(node.module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    return set(node.children.values()) if is_container else set()


def _from_class_names(root: Node, attribute: str) -> set[Node]:
    names = set(getattr(root.module, attribute, None) or ())

    def outermost(node: Node) -> set[Node]:
        return {node} if node.class_name in names else set().union(*map(outermost, node.children.values()))

    return set().union(*map(outermost, root.children.values()))
