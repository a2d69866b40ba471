"""A `!` in a selector that takes nothing out, and what the user may have meant by it."""

from typing import NamedTuple

from compile_explorer.structure.selectors import idle_exclusions, select_nodes
from compile_explorer.ui.model import plan_edits
from compile_explorer.ui.model.outline import Outline


class Hint(NamedTuple):
    text: str = ""
    selector: str = ""
    """One that would do what was meant, if there is one."""


def hint(outline: Outline, selector: str) -> Hint:
    """For the first such term."""
    idle = idle_exclusions(outline.tree, selector)
    if not idle:
        return Hint()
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
