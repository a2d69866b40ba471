"""Documents as the widget shows them."""

import linecache
import re
from collections.abc import Callable
from html import escape

from IPython.core.getipython import get_ipython

from compile_explorer.present.document import Block
from compile_explorer.present.markup import as_html


def html_of(*blocks: Block) -> str:
    return by_cell(as_html(list(blocks)), escape)


def by_cell(text: str, spelled: Callable[[str], str] = str) -> str:
    """`text`, with "Cell In[3], line 8" for a line of the file name that IPython made up for a cell."""
    name_of = getattr(getattr(get_ipython(), "compile", None), "format_code_name", None)  # Since IPython 8.
    if name_of is None or not re.search(r":\d", text):
        return text
    for file in list(linecache.cache):
        if (name := name_of(file)) and spelled(file) in text:
            text = re.sub(rf"{re.escape(spelled(file))}:(\d+)", rf"{' '.join(name)}, line \1", text)
    return text
