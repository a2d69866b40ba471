"""A model's tree as text and as data."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from compile_explorer.results import wording
from compile_explorer.results.text import text_table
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


def matches_text(tree: ModuleTree, paths: list[str]) -> str:
    nodes = [tree.nodes[path] for path in paths]
    return text_table(
        [(node.path or "@root", node.class_name, wording.size(node.parameters)) for node in nodes]
    )


def tree_text(tree: ModuleTree, depth: int) -> str:
    """Alike neighbours in a repeat group share a row."""
    grouped = {path for group in find_repeats(tree) for path in group.paths}
    repeated = repeated_nodes(tree)

    def rows(node: Node, indent: str, levels: int) -> Iterator[tuple[str, str, str, str]]:
        def likeness(name: str) -> tuple[str, str]:
            return node.children[name].variant, "" if join(node.path, name) in grouped else name

        runs = [list(names) for _, names in groupby(node.children, likeness)] if levels else []
        for names in runs:
            child, is_last = node.children[names[0]], names is runs[-1]
            label = names[0] if len(names) == 1 else f"{names[0]} … {names[-1]} (×{len(names)})"
            is_alias = child.path != join(node.path, names[0])
            remark = f"the same as {child.path}" if is_alias else "@repeated" * (child in repeated)
            yield (
                f"{indent}{'└─' if is_last else '├─'} {label}",
                child.class_name,
                wording.size(child.parameters),
                remark,
            )
            if not is_alias:
                yield from rows(child, indent + ("   " if is_last else "│  "), levels - 1)

    root = ("@root", tree.root.class_name, wording.size(tree.root.parameters), "")
    return text_table([("Module", "Class", "Parameters", ""), root, *rows(tree.root, "", depth)])
