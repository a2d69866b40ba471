"""Repeat groups: the sibling blocks that regional compilation builds one graph for."""

import re
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch import nn

from compile_explorer.structure.layers import declared_blocks
from compile_explorer.structure.pipelines import Model, Pipeline
from compile_explorer.structure.tree import ModuleTree, Node, as_tree, join
from compile_explorer.structure.wrappers import declared_class, holds_adapters

_NUMBER = re.compile(r"\d+")
# A tree never changes, and the explorer asks about the same one at each keystroke and click.
_GROUPS: WeakKeyDictionary[ModuleTree, dict[Node, list[dict[str, Node]]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class RepeatGroup:
    """Two or more siblings of one class."""

    parent: str
    class_name: str
    paths: tuple[str, ...]
    variants: tuple[tuple[str, ...], ...]
    """The paths, split by structure and parameter shapes."""
    parameters: int


def find_repeats(model: Model | ModuleTree) -> list[RepeatGroup]:
    """Every repeat group of the model, inner ones included, most parameters first."""
    groups = []
    for parent, siblings in _groups_by_parent(as_tree(model)).items():
        for members in siblings:
            variants = defaultdict(list)
            for name, node in members.items():
                variants[node.inner.variant].append(join(parent.path, name))
            groups.append(
                RepeatGroup(
                    parent=parent.path,
                    class_name=_as_built(next(iter(members.values()))).class_name,
                    paths=tuple(join(parent.path, name) for name in members),
                    variants=tuple(map(tuple, variants.values())),
                    parameters=sum(node.parameters for node in set(members.values())),
                )
            )
    return sorted(groups, key=lambda group: -group.parameters)


def repeated_nodes(tree: ModuleTree, top: Node | None = None) -> set[Node]:
    """What `@repeated` selects below `top`: the blocks that a model declares, or else the outermost groups."""
    groups, root = _groups_by_parent(tree), (top or tree.root).inner
    holds_groups = holders(tree, groups, root)
    repeated: set[Node] = set()
    reached = {root}
    for node in _parents_first(tree, root):
        if node not in reached or node in repeated:
            continue
        if node.children and (declared := declared_blocks(node)):
            repeated |= declared
            continue
        for members in groups.get(node, []):
            unalike = len({member.inner.variant for member in members.values()}) == len(members)
            if not unalike or not any(m in groups or m in holds_groups for m in members.values()):
                repeated.update(members.values())
        reached.update(node.children.values())
    return repeated


def rest_nodes(tree: ModuleTree, top: Node | None = None) -> set[Node]:
    """What `@rest` selects: the largest subtrees outside `@repeated` that hold none of it."""
    repeated, root = repeated_nodes(tree, top), (top or tree.root).inner
    holds_repeated = holders(tree, repeated, root)
    reached = {root}
    for node in _parents_first(tree, root):
        if node in reached and node in holds_repeated and node not in repeated:
            reached.update(node.children.values())
    return reached - repeated - holds_repeated


def holders(tree: ModuleTree, nodes: Container[Node], root: Node) -> set[Node]:
    """The nodes that have any of `nodes` below them."""
    found: set[Node] = set()
    for node in reversed(_parents_first(tree, root)):
        if any(child in nodes or child in found for child in node.children.values()):
            found.add(node)
    return found


def _parents_first(tree: ModuleTree, root: Node) -> list[Node]:
    """Of `root` alone, or `**.@repeated` would walk the whole model for each module."""
    return tree.parents_first() if root is tree.root.inner else sorted(root.walk(), key=tree.place_of)


def _groups_by_parent(tree: ModuleTree) -> dict[Node, list[dict[str, Node]]]:
    if tree in _GROUPS:
        return _GROUPS[tree]
    groups = {}
    reached = {tree.root.inner}
    for node in tree.parents_first():
        if node in reached:
            built_in = _as_built(node)
            reached.update([built_in] if built_in is not node else _parts(node))
            if len(node.children) > 1 and built_in is node and (siblings := _sibling_groups(node)):
                groups[node] = siblings
    return _GROUPS.setdefault(tree, {node: groups[node] for node in tree.nodes.values() if node in groups})


def _sibling_groups(parent: Node) -> list[dict[str, Node]]:
    if isinstance(parent.module, Pipeline):  # Two text encoders are two models, each with its own blocks.
        return []
    is_container = isinstance(parent.module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    candidates: dict[tuple[type, str], dict[str, Node]] = defaultdict(dict)
    for name, child in parent.children.items():
        stem = "" if is_container else _NUMBER.sub("#", name)
        if is_container or (stem != name and _parts(_as_built(child))):
            candidates[declared_class(_as_built(child).module), stem][name] = child
    return [members for members in candidates.values() if len(members) > 1]


def _as_built(node: Node) -> Node:
    """The module that stood here before wrappers and adapters, which must neither make nor break a group."""
    node = node.inner
    if holds_adapters(node.module):
        adapted = node.children.get("base_layer") or node.children.get("original_module")
        return _as_built(adapted) if adapted else node
    return node


def _parts(node: Node) -> list[Node]:
    """Its children, apart from where torch keeps parametrizations such as weight norm."""
    return [child for name, child in node.children.items() if name != "parametrizations"]
