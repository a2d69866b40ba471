"""What every panel builds with: widgets that are closed together, and handlers whose errors are seen."""

from collections.abc import Callable
from html import escape
from typing import TYPE_CHECKING, Any

import ipywidgets

from compile_explorer.ui import figures

if TYPE_CHECKING:
    from compile_explorer.ui.explorer import Explorer


class Kit:
    def __init__(self, explorer: "Explorer") -> None:
        self.explorer = explorer
        self.outline = explorer._outline
        self.theme = figures.LIGHT
        self._widgets: list[Any] = []
        self._drawn: dict[object, tuple[object, ...]] = {}

    def own(self, widget: Any, *classes: str) -> Any:
        for name in classes:
            widget.add_class(name)
        self._widgets.append(widget)
        return widget

    def guarded(self, handler: Callable[..., object]) -> Callable[..., None]:
        """ipywidgets would only log a handler's exception."""

        def handle(*args: Any) -> None:
            try:
                handler(*args)
            except Exception as error:  # noqa: BLE001  It is shown, and wait() raises it.
                self.explorer._failed(error)
                self.explorer._redraw()

        return handle

    def changed(self, key: object, *inputs: object) -> bool:
        """Whether the part named `key` was last drawn from other inputs."""
        before, self._drawn[key] = self._drawn.get(key), inputs
        return before != inputs

    def button(self, text: str, tooltip: str, on_click: Callable[[], object], *classes: str) -> Any:
        button = self.own(ipywidgets.Button(description=text, tooltip=tooltip), *classes)
        button.on_click(self.guarded(lambda _: on_click()))
        return button

    def html(self, value: str = "", *classes: str) -> Any:
        return self.own(ipywidgets.HTML(value), *classes)

    def image(self, name: str) -> Any:
        return self.own(ipywidgets.Image(format="png"), "ce-figure", f"ce-figure-{name}")

    def line(self, *children: Any, classes: tuple[str, ...] = ()) -> Any:
        return self.own(ipywidgets.HBox(children), "ce-line", *classes)

    def stack(self, *children: Any, classes: tuple[str, ...] = ()) -> Any:
        return self.own(ipywidgets.VBox(children), "ce-stack", *classes)

    def close(self) -> None:
        for widget in reversed(self._widgets):
            for part in (widget, widget.layout, getattr(widget, "style", None)):
                if part is not None:
                    part.close()
        self._widgets.clear()
        self._drawn.clear()


def set_visible(widget: Any, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


def set_chosen(button: Any, chosen: bool) -> None:
    (button.add_class if chosen else button.remove_class)("ce-chosen")


def tag(name: str, text: object, css_class: str = "") -> str:
    """Markup around text. Whatever comes from a model or a user enters the page through here."""
    attribute = f' class="{css_class}"' if css_class else ""
    return f"<{name}{attribute}>{escape(str(text))}</{name}>"


def note(text: str, tone: str = "plain") -> str:
    return tag("div", text, f"ce-note ce-note-{tone}")


def table(titles: list[str], rows: list[list[str]]) -> str:
    head = "".join(tag("th", title) for title in titles)
    body = "".join(f"<tr>{''.join(tag('td', cell) for cell in row)}</tr>" for row in rows)
    return f'<div class="ce-scroll"><table><tr>{head}</tr>{body}</table></div>'


def folded(title: str, text: str) -> str:
    return f"<details>{tag('summary', title)}{tag('pre', text)}</details>"
