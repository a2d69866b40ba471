"""Code and places in code, as the widget shows them."""

import linecache
import re

from IPython.core.getipython import get_ipython

from compile_explorer.reports.markup import tag


def copyable(code: str) -> str:
    """frame.js makes the button work."""
    return f'<div class="ce-copyable"><button class="ce-copy">Copy</button>{tag("pre", code)}</div>'


def folded_code(title: str, code: str) -> str:
    return f"<details>{tag('summary', title)}{copyable(code)}</details>"


def by_cell(text: str) -> str:
    """`text`, with "Cell In[3], line 8" for a line of the file name that IPython made up for a cell."""
    name_of = getattr(getattr(get_ipython(), "compile", None), "format_code_name", None)  # Since IPython 8.
    if name_of is None:
        return text
    for file in list(linecache.cache):
        if file in text and (name := name_of(file)):
            text = re.sub(rf"{re.escape(file)}:(\d+)", rf"{' '.join(name)}, line \1", text)
    return text
