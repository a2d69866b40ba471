"""A part of the page that has a script of its own, and the data that the kernel shares with it."""

from importlib.resources import files
from typing import ClassVar

import anywidget
import ipywidgets
import traitlets


def front_end(*names: str) -> str:
    folder = files("compile_explorer.ui.widgets") / "front_end"
    return "\n".join((folder / name).read_text("utf-8") for name in names)


class Link(ipywidgets.Widget):
    """A part's data and messages. The page may draw before any update, so each trait starts out drawable.

    It is no anywidget, because one whose script takes over two seconds to load drops every later message.
    """

    scripts: ClassVar[tuple[str, ...]]


class Host(anywidget.AnyWidget):
    """Runs a link's script. Nothing in it changes after it is made."""

    link = traitlets.Instance(Link).tag(sync=True, **ipywidgets.widget_serialization)


class StyledHost(Host):
    """The page keeps one style sheet for each class of anywidget."""

    _css = front_end("explorer.css", "tree.css")
