"""Help with writing a selector: ways to finish it, and a hint where it does not do what was meant."""

from collections.abc import Iterable
from itertools import islice

from compile_explorer.errors import SelectorError
from compile_explorer.structure.selector_syntax import KEYWORDS, is_plain
from compile_explorer.structure.selectors import Hint, idle_exclusions, misplaced_position, select_nodes
from compile_explorer.structure.tree import ModuleTree
from compile_explorer.ui.model import plan_edits
from compile_explorer.ui.model.outline import Outline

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


def hint(outline: Outline, selector: str) -> Hint:
    """For the first `!` term that takes nothing out, or a position that finds nothing."""
    idle = idle_exclusions(outline.tree, selector)
    if not idle:
        is_empty = "[" in selector and not select_nodes(outline.tree, selector)
        return misplaced_position(outline.tree, selector) if is_empty else Hint()
    term, named = next(iter(idle.items()))
    matches = select_nodes(outline.tree, selector)
    start = f"'!{term}' excludes nothing"
    if held := matches.intersection(below for node in named for below in node.walk()):
        wider = plan_edits.describe(outline, held) if ":" in term.rpartition("]")[2] else f"{term}.**"
        text = f"{start}: it names a module around the matches, and '!' takes out only what it names."
        if not isinstance(wider, str):
            return Hint(text)
        terms = (part.strip() for part in selector.split(","))
        instead = ", ".join(f"!{part}" for part in wider.split(", "))
        return Hint(text, ", ".join(instead if t[:1] == "!" and t[1:].strip() == term else t for t in terms))
    if any(below in named for node in matches for below in node.walk()):
        return Hint(
            f"{start}: it lies inside a match. To keep it eager, compile the matches, then exclude {term}."
        )
    return Hint(f"{start}: it names {'none of the matches' if named else 'no module'}.")
