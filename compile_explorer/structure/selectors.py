"""Matching selectors against a model."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import NamedTuple

from compile_explorer.errors import SelectorError, did_you_mean
from compile_explorer.structure.layers import declared_layers, layers_if_declared
from compile_explorer.structure.pipelines import Model
from compile_explorer.structure.repeats import repeated_nodes, rest_nodes
from compile_explorer.structure.selector_syntax import ANY_LEVELS, KEYWORDS, Selector, Term, is_plain, parse
from compile_explorer.structure.tree import ModuleTree, Node, as_tree, join

_MOST_CANDIDATES = 200
_LISTED = 8
_KEYWORDS: dict[str, Callable[[ModuleTree, Node], set[Node]]] = {
    "@root": lambda tree, top: {top.inner},
    "@repeated": repeated_nodes,
    "@layers": declared_layers,
    "@rest": rest_nodes,
}


class Hint(NamedTuple):
    text: str = ""
    selector: str = ""
    """One that would do what was meant, if there is one."""


def select(model: Model | ModuleTree, selector: Selector) -> list[str]:
    """The paths that `selector` matches, in `named_modules()` order. The root is `""`."""
    tree = as_tree(model)
    matches = select_nodes(tree, selector)
    return [path for path, node in tree.nodes.items() if node in matches]


def select_nodes(tree: ModuleTree, selector: Selector) -> set[Node]:
    included: set[Node] = set()
    excluded: set[Node] = set()
    for term in parse(selector):
        (excluded if term.excludes else included).update(_match(tree, term))
    # A wrapped block and the block inside are the same thing to exclude.
    excluded = {node.inner for node in excluded}
    return {node for node in included if node.inner not in excluded}


def idle_exclusions(tree: ModuleTree, selector: str) -> dict[str, set[Node]]:
    """The `!` terms that take nothing out of the matches, each with the modules that it names."""
    terms = parse(selector)
    if not any(term.excludes for term in terms):
        return {}
    included = {node.inner for term in terms if not term.excludes for node in _match(tree, term)}
    named = {term.text: _match(tree, term) for term in terms if term.excludes}
    return {text: nodes for text, nodes in named.items() if included.isdisjoint(n.inner for n in nodes)}


def misplaced_position(tree: ModuleTree, selector: Selector) -> Hint:
    """For a selector without matches, such as `@repeated[-3:].mlp`, whose position was meant for the blocks."""
    found = (
        re.search(r"(@repeated|@layers|\.\*)(\[[^\]]*\])", selector) if isinstance(selector, str) else None
    )
    if found is None:
        return Hint()
    before, after = found.string[: found.start()], found.string[found.start(2) :]
    text = f"{found[2]} counts the children of each match of {found[1].lstrip('.')}, and not the matches."
    blocks = select_nodes(tree, before.rpartition(",")[2].strip().lstrip("!") + found[1])
    holders = {node.path.rpartition(".")[0] for node in blocks}
    if len(holders) == 1 and is_plain(holder := holders.pop()):
        instead = re.sub(r"[^,! ]*$", "", before) + holder + after
        if select_nodes(tree, instead):
            return Hint(f"{text} Put it after the list that holds them: {instead!r}.", instead)
    return Hint(f"{text} Put it after the list that holds them.")


def what_there_is(tree: ModuleTree) -> str:
    """For an error about a plan that was made for another model."""

    def listed(names: list[str]) -> str:
        return ", ".join(names[:_LISTED]) + (
            f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
        )

    root, repeated = tree.root.inner, repeated_nodes(tree)
    if not root.children:
        return f"{root.class_name} has no submodules."
    parts = listed([f"{name} ({child.class_name})" for name, child in root.children.items()])
    blocks = Counter(
        f"{node.inner.class_name} in {node.path.rpartition('.')[0] or '@root'}"
        for node in tree.nodes.values()
        if node in repeated
    )
    repeats = (
        f" Its repeated blocks: {listed([f'{n} × {place}' for place, n in blocks.items()])}."
        if blocks
        else ""
    )
    return f"{root.class_name} holds {parts}.{repeats}"


def _match(tree: ModuleTree, term: Term) -> set[Node]:
    if term.keyword:
        return _follow(tree, _KEYWORDS[term.keyword](tree, tree.root), term)
    if not term.steps:
        return _follow(tree, {tree.root.inner}, term)
    if term.is_plain_path and term.text in tree.nodes:
        return {tree.nodes[term.text]}
    start: Node | None = tree.root
    while start:
        if matches := _follow(tree, {start}, term):
            return matches
        start = start.wraps
    if term.is_plain_path:
        is_foreign = term.steps[0] not in {*tree.root.children, *tree.root.inner.children}
        listed = f" {what_there_is(tree)}" if is_foreign and tree.root.children else ""
        raise SelectorError(f"The model has no module {term.text!r}. {_nearest(tree, term)}{listed}")
    if term.has_inner_keyword and is_plain(path := term.text.partition(".@")[0]):
        select_nodes(tree, [path])  # A misspelt path is an error here too.
    return set()


def _follow(tree: ModuleTree, nodes: set[Node], term: Term) -> set[Node]:
    for index, step in enumerate(term.steps):
        if step == ANY_LEVELS and not term.is_plain_path:
            nodes = _with_descendants(nodes)
            continue
        found: set[Node] = set()
        for node in nodes:
            if step in KEYWORDS and not term.is_plain_path:
                found.update(_named(node, step) or _from_keyword(tree, node, str(step), len(nodes) == 1))
            # A wrapped block answers for the block inside. The root's wrappers are tried one by one.
            elif node.wraps and (index or term.keyword):
                found.update(_children(node.inner, step, term.is_plain_path) or _named(node, step))
            else:
                found.update(_children(node, step, term.is_plain_path))
        nodes = found
    if term.class_name is None:
        return nodes
    pattern = term.class_name
    return {n for node in nodes for n in (node, node.inner) if fnmatchcase(n.class_name, pattern)}


def _from_keyword(tree: ModuleTree, node: Node, keyword: str, is_only_one: bool) -> set[Node]:
    """In `*.@layers`, a match that declares no layers adds none."""
    if keyword == "@layers" and not is_only_one:
        return layers_if_declared(tree, node)
    return _KEYWORDS[keyword](tree, node)


def _children(node: Node, step: str | slice, literal: bool) -> list[Node]:
    if isinstance(step, slice):
        return list(node.children.values())[step]
    if literal or not ("*" in step or "?" in step):
        return _named(node, step)
    return [child for name, child in node.children.items() if fnmatchcase(name, step)]


def _named(node: Node, step: str | slice) -> list[Node]:
    return [node.children[step]] if isinstance(step, str) and step in node.children else []


def _with_descendants(nodes: Iterable[Node]) -> set[Node]:
    found: set[Node] = set()
    for node in nodes:
        if node not in found:
            found.update(node.walk())
    return found


def _nearest(tree: ModuleTree, term: Term) -> str:
    """Mends each name in turn, since comparing whole paths is too slow for a keystroke on a large model."""
    node = tree.root if term.steps[0] in tree.root.children else tree.root.inner
    for step in term.steps[:-1]:
        nearest = _named(node, step) or [
            node.children[n] for n in get_close_matches(str(step), node.children, 1)
        ]
        if not nearest or not nearest[0].children:
            break
        node = nearest[0]
    candidates = [join(node.path, name) for name in node.children][:_MOST_CANDIDATES]
    if ".@" in term.text:
        candidates = [join(node.path, keyword) for keyword in KEYWORDS]
    ending = [path for path in tree.nodes if path.endswith(f".{term.text}")][:3]
    return did_you_mean(term.text, ending or candidates) or "It has no submodules; write '@root'."
