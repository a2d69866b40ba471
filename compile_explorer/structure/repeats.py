"""Repeat groups: the sibling blocks that regional compilation builds one graph for."""

import re
from collections import defaultdict
from dataclasses import dataclass

from torch import nn

from compile_explorer.structure.tree import ModuleTree, Node, as_tree, join
from compile_explorer.structure.wrappers import declared_class, holds_adapters


@dataclass(frozen=True)
class RepeatGroup:
    """Two or more siblings of one class."""

    parent: str
    class_name: str
    paths: tuple[str, ...]
    variants: tuple[tuple[str, ...], ...]
    """The paths, split by structure and parameter shapes."""
    parameters: int


def find_repeats(model: nn.Module | ModuleTree) -> list[RepeatGroup]:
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
                    class_name=next(iter(members.values())).inner.class_name,
                    paths=tuple(join(parent.path, name) for name in members),
                    variants=tuple(map(tuple, variants.values())),
                    parameters=sum(node.parameters for node in set(members.values())),
                )
            )
    return sorted(groups, key=lambda group: -group.parameters)


def repeated_nodes(tree: ModuleTree) -> set[Node]:
    """What `@repeated` selects: the members of the outermost groups."""
    groups = _groups_by_parent(tree)

    def outermost(node: Node) -> set[Node]:
        found: set[Node] = set()
        for members in groups.get(node, []):
            unalike = len({member.inner.variant for member in members.values()}) == len(members)
            holds_groups = unalike and any(below in groups for m in members.values() for below in m.walk())
            if not holds_groups:
                found.update(members.values())
        return found.union(*(outermost(child) for child in node.children.values() if child not in found))

    return outermost(tree.root)


def rest_nodes(tree: ModuleTree) -> set[Node]:
    """What `@rest` selects: the largest subtrees outside `@repeated` that hold none of it."""
    repeated = repeated_nodes(tree)

    def outside(node: Node) -> set[Node]:
        if node in repeated:
            return set()
        if repeated.isdisjoint(node.walk()):
            return {node}
        return set().union(*map(outside, node.children.values()))

    return outside(tree.root.inner)


def _groups_by_parent(tree: ModuleTree) -> dict[Node, list[dict[str, Node]]]:
    adapters = {
        child
        for node in tree.nodes.values()
        if holds_adapters(node.module)
        for child in node.children.values()
        if isinstance(child.module, nn.ModuleDict)
    }
    found = ((node, _sibling_groups(node)) for node in tree.nodes.values() if len(node.children) > 1)
    return {node: groups for node, groups in found if groups and node not in adapters}


def _sibling_groups(parent: Node) -> list[dict[str, Node]]:
    is_container = isinstance(parent.module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    candidates: dict[tuple[type, str], dict[str, Node]] = defaultdict(dict)
    for name, child in parent.children.items():
        if is_container:
            stem = ""
        elif not child.children or (stem := re.sub(r"\d+", "#", name)) == name:
            continue
        candidates[declared_class(child.inner.module), stem][name] = child
    return [members for members in candidates.values() if len(members) > 1]
