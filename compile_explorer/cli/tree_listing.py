"""A model's tree as a document and as data."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from compile_explorer.present.document import Branch, Document, Table, Tree
from compile_explorer.present.wording import size
from compile_explorer.structure.repeats import find_repeats, repeated_nodes
from compile_explorer.structure.tree import ModuleTree, Node, join


def tree_data(tree: ModuleTree, paths: list[str] | None) -> dict[str, Any]:
    nodes = tree.nodes if paths is None else {path: tree.nodes[path] for path in paths}
    return {
        "modules": [
            {"path": p, "class_name": n.class_name, "parameters": n.parameters} for p, n in nodes.items()
        ],
        "repeats": [vars(group) for group in find_repeats(tree)],
    }


def matches_document(tree: ModuleTree, paths: list[str]) -> Document:
    nodes = [tree.nodes[path] for path in paths]
    return [Table((), [(node.path or "@root", node.class_name, size(node.parameters)) for node in nodes])]


def tree_document(tree: ModuleTree, levels: int) -> Document:
    """Alike neighbours in a repeat group share a row."""
    grouped = {path for group in find_repeats(tree) for path in group.paths}
    repeated = repeated_nodes(tree)

    def branches(node: Node, name: str, depth: int, is_alias: bool = False) -> Iterator[Branch]:
        def likeness(child: str) -> tuple[str, str]:
            return node.children[child].variant, "" if join(node.path, child) in grouped else child

        is_folded = bool(node.children) and (is_alias or depth == levels)
        remark = f"the same as {node.path}" if is_alias else "@repeated" * (node in repeated)
        yield Branch(name, node.class_name, depth, is_folded, size=size(node.parameters), notes=remark)
        for _, (first, *others) in groupby(() if is_folded else node.children, likeness):
            label = f"{first} … {others[-1]} (×{len(others) + 1})" if others else first
            child = node.children[first]
            yield from branches(child, label, depth + 1, is_alias=child.path != join(node.path, first))

    return [Tree(list(branches(tree.root, "@root", 0)))]
