"""Ways to finish a half-typed selector."""

from collections.abc import Iterable
from itertools import islice

from compile_explorer.errors import SelectorError
from compile_explorer.structure.selector_syntax import KEYWORDS, is_plain
from compile_explorer.structure.selectors import select_nodes
from compile_explorer.structure.tree import ModuleTree

_MOST = 8


def completions(tree: ModuleTree, text: str) -> list[str]:
    """Whole selectors that begin as `text` does, with its last name finished."""
    term = text.rpartition(",")[2].lstrip().removeprefix("!").lstrip()
    if term.count("[") > term.count("]"):
        return []
    after_brackets = term.rpartition("]")[2]
    names: Iterable[str]
    if ":" in after_brackets:
        begun = after_brackets.rpartition(":")[2]
        names = (node.class_name for node in tree.nodes.values())
    elif "." in term:
        holder, _, begun = term.rpartition(".")
        names = KEYWORDS if begun.startswith("@") else _names_below(tree, holder)
    else:
        begun = term
        names = (*KEYWORDS, *_names_below(tree, "@root"))
    fitting = (
        name for name in dict.fromkeys(names) if name.lower().startswith(begun.lower()) and name != begun
    )
    return [text.removesuffix(begun) + name for name in islice(fitting, _MOST)]


def _names_below(tree: ModuleTree, selector: str) -> list[str]:
    try:
        holders = select_nodes(tree, selector)
    except SelectorError:
        return []  # The box shows this error already.
    every = dict.fromkeys(name for node in tree.nodes.values() if node in holders for name in node.children)
    names = [name for name in every if is_plain(name)]
    return ["*", *names] if names and names[0].isdigit() else names
