"""A part of the page that has a script of its own, and the data that the kernel shares with it."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import anywidget
import ipywidgets
import traitlets


def front_end(*names: str) -> str:
    folder = files("compile_explorer.ui.widgets") / "front_end"
    return "\n".join((folder / name).read_text("utf-8") for name in names)


def new_link(data: Mapping[str, Any]) -> Any:
    """A widget with a synced trait for each entry. The page may draw these first values, so they must be valid.

    It is a plain widget, because an anywidget whose script takes over two seconds to load drops every later message.
    """
    traits = {name: traitlets.Any().tag(sync=True) for name in data}
    return type("Link", (ipywidgets.Widget,), traits)(**data)


class Host(anywidget.AnyWidget):
    """Runs a link's script. Nothing in it changes after it is made."""

    link = traitlets.Instance(ipywidgets.Widget).tag(sync=True, **ipywidgets.widget_serialization)


class StyledHost(Host):
    """The page keeps one style sheet for each class of anywidget."""

    _css = front_end("explorer.css", "tree.css", "kernels.css", "plot.css")
