"""The rows behind the tree widget, the text tree and the still picture."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from compile_explorer.structure.repeats import RepeatGroup, find_repeats
from compile_explorer.structure.tree import ModuleTree, Node, join

NO_PARENT = -1
_ROWS_AT_FIRST = 14


@dataclass(frozen=True, slots=True)
class Row:
    """One module, or one repeat group with its members below it."""

    parent: int
    depth: int
    name: str
    path: str
    """A group has the path of the module that holds it."""
    nodes: tuple[Node, ...]
    variants: int = 0
    """How many structures a group's members have; 0 for a module."""
    is_member: bool = False
    is_alias: bool = False
    """The module has its own row elsewhere, under its first path."""

    @property
    def is_group(self) -> bool:
        return self.variants > 0

    @property
    def class_name(self) -> str:
        return self.nodes[0].inner.class_name if self.is_group else self.nodes[0].class_name

    @property
    def label(self) -> str:
        return f"{self.class_name} × {len(self.nodes)}" if self.is_group else self.class_name

    @property
    def parameters(self) -> int:
        return sum(node.parameters for node in set(self.nodes)) if self.is_group else self.nodes[0].parameters


class Outline:
    """A model's rows, parents first. A row is known by its position."""

    def __init__(self, tree: ModuleTree) -> None:
        self.tree = tree
        self.rows: list[Row] = []
        self.row_of: dict[Node, int] = {}
        self._groups: dict[str, list[RepeatGroup]] = defaultdict(list)
        for group in find_repeats(tree):
            self._groups[group.parent].append(group)
        self._add(tree.root, "", "", NO_PARENT, is_member=False)
        self.parents = frozenset(row.parent for row in self.rows[1:])
        self.holds_repeats = self.above(i for i, row in enumerate(self.rows) if row.is_group)

    def ancestors(self, index: int) -> Iterator[int]:
        while (index := self.rows[index].parent) != NO_PARENT:
            yield index

    def above(self, indices: Iterable[int]) -> frozenset[int]:
        """Every row that has one of these below it."""
        found: set[int] = set()
        for index in indices:
            for ancestor in self.ancestors(index):
                if ancestor in found:
                    break
                found.add(ancestor)
        return frozenset(found)

    def row_for(self, nodes: set[Node]) -> int | None:
        """The row that stands for exactly these modules."""
        if not nodes:
            return None
        first = min(self.row_of[node] for node in nodes)
        if len(nodes) == 1:
            return first
        parent = self.rows[first].parent
        return parent if parent != NO_PARENT and set(self.rows[parent].nodes) == nodes else None

    def visible(self, expanded: frozenset[int]) -> list[int]:
        shown = {0}
        for index, row in enumerate(self.rows):
            if row.parent in shown and row.parent in expanded:
                shown.add(index)
        return sorted(shown)

    def found(self, text: str, expanded: frozenset[int]) -> list[int]:
        """The rows that `text` finds, those above them, and what is unfolded below them. As in tree.js."""
        wanted = text.strip().lower()
        opened: set[int] = set()
        for index, row in enumerate(self.rows):
            if (row.parent in opened and row.parent in expanded) or _is_found(row, wanted):
                opened.add(index)
        return sorted(opened | self.above(opened))

    def first_expanded(self) -> frozenset[int]:
        """Open as far as the outermost repeat groups, which stay folded. A pipeline shows its components."""
        if self.tree.is_pipeline:
            return frozenset({0})
        groups = frozenset(i for i, row in enumerate(self.rows) if row.is_group)
        shallow = self.parents - groups
        to_groups = (self.holds_repeats - groups) | {0}
        opened = shallow if not groups and len(self.rows) <= _ROWS_AT_FIRST else to_groups
        return opened.intersection(self.visible(opened))

    def tags(self, index: int) -> list[tuple[str, str]]:
        """Short facts about a row, each with its explanation."""
        row = self.rows[index]
        node = row.nodes[0]
        if row.is_alias:
            return [("shared", f"The same module as {node.path}")]
        tags = []
        if row.variants > 1:
            tags.append(
                (f"{row.variants} variants", "Members differ in structure or shapes; each kind compiles")
            )
        if not row.is_group and node.compiled_by_user:
            tags.append(("already compiled", "torch.compile was applied to it before exploring"))
        elif self.tree.root.holds_compiled and any(n.holds_compiled or n.compiled_by_user for n in row.nodes):
            tags.append(("holds compiled", "torch.compile was applied to a module in it before exploring"))
        if not row.is_group and (others := self.tree.tied_weights.get(node.path)):
            tags.append(("tied", f"Shares weights with {', '.join(others[:5])}"))
        return tags

    def _add(self, node: Node, name: str, path: str, parent: int, is_member: bool) -> None:
        depth = 0 if parent == NO_PARENT else self.rows[parent].depth + 1
        if node.path != path:
            self.rows.append(Row(parent, depth, name, path, (node,), is_member=is_member, is_alias=True))
            return
        index = self.row_of[node] = len(self.rows)
        groups = self._groups.get(path, [])
        # A list of like blocks has no code of its own, so one row serves for it and its group.
        if not node.has_forward and groups and len(groups[0].paths) == len(node.children):
            self._add_group(node, groups[0], name, parent, depth)
            return
        self.rows.append(Row(parent, depth, name, path, (node,), is_member=is_member))
        if not node.children:
            return
        group_of = {member: group for group in groups for member in group.paths}
        for child_name, child in node.children.items():
            child_path = join(path, child_name)
            group = group_of.get(child_path)
            if group is None:
                self._add(child, child_name, child_path, index, is_member=False)
            elif group.paths[0] == child_path:
                self._add_group(node, group, _group_name(group, list(node.children)), index, depth + 1)

    def _add_group(self, holder: Node, group: RepeatGroup, name: str, parent: int, depth: int) -> None:
        index = len(self.rows)
        members = tuple(holder.children[_last_name(path)] for path in group.paths)
        self.rows.append(Row(parent, depth, name, holder.path, members, variants=len(group.variants)))
        for path, member in zip(group.paths, members, strict=True):
            self._add(member, _last_name(path), path, index, is_member=True)


def class_hue(class_name: str) -> int:
    """The same colour for a class in every model and every session."""
    return zlib.crc32(class_name.encode()) % 360


def _is_found(row: Row, wanted: str) -> bool:
    """A path counts if the text reaches its last name, or "layers" would find all that is in the layers."""
    place = row.path if row.path.endswith(row.name) else row.name
    return wanted in place.lower()[-len(row.name) - len(wanted) :] or wanted in row.label.lower()


def _group_name(group: RepeatGroup, siblings: list[str]) -> str:
    """A range would seem to take in the other modules between its members."""
    names = list(map(_last_name, group.paths))
    if siblings[siblings.index(names[0]) :][: len(names)] == names:
        return f"{names[0]} … {names[-1]}"
    return ", ".join(names if len(names) <= 3 else [*names[:2], "…"])


def _last_name(path: str) -> str:
    return path.rpartition(".")[2]
