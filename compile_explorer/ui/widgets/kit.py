"""What every panel builds with: widgets that are closed together, and handlers whose errors are seen."""

from collections.abc import Callable
from typing import Any, Protocol

import ipywidgets

from compile_explorer.runtime.backends import backends
from compile_explorer.ui.editing.store import Store
from compile_explorer.ui.model.state import State
from compile_explorer.ui.widgets.link import Host, front_end, new_link

_HIDDEN = "ce-hidden"


class Panel(Protocol):
    widget: Any

    def draw(self, state: State) -> None: ...


class Tab(Panel, Protocol):
    tab: tuple[str, str]
    """Its title and its tooltip."""


class Kit:
    def __init__(self, store: Store) -> None:
        self.store, self.outline = store, store.outline
        self.must_plot = False
        self.backends = backends(store.device)
        self._widgets: list[Any] = []
        self._shared: dict[type, Any] = {}
        self._drawn: dict[object, tuple[object, ...]] = {}

    def make(self, kind: Any, *classes: str, **traits: Any) -> Any:
        """Make a widget. All share their `layout` and `style`, since ipywidgets syncs each as one more widget."""
        for name, trait in kind.class_traits().items():
            if name in ("layout", "style"):
                if trait.klass not in self._shared:
                    self._shared[trait.klass] = trait.klass()
                traits[name] = self._shared[trait.klass]
        widget = kind(_dom_classes=classes, **traits)
        self._widgets.append(widget)
        return widget

    def part(
        self, scripts: str, on_message: Callable[[Any], object], *classes: str, host: type = Host, **data: Any
    ) -> tuple[Any, Any]:
        """Make two widgets: a link, whose traits sync `data` with the page, and a host that runs `scripts`.

        `scripts` names files in `front_end`. To hide the host, hide a box around it.
        """
        link = new_link(data)
        handle = self.guarded(on_message)

        def answer(_: object, message: dict[str, Any], buffers: object) -> None:
            handle(message)
            if "ticket" in message:
                link.send({"ticket": message["ticket"]})

        link.on_msg(answer)
        self._widgets.append(link)
        return link, self.make(host, *classes, link=link, _esm=front_end("page.js", *scripts.split()))

    def guarded(self, handler: Callable[..., object]) -> Callable[..., None]:
        """Wrap `handler` so that its exception is shown in the widget. ipywidgets would only log it."""

        def handle(*args: Any) -> None:
            try:
                handler(*args)
            except Exception as error:  # noqa: BLE001  It is shown, and wait() raises it.
                self.store.fail(error)

        return handle

    def owns(self, model_id: str) -> bool:
        return any(widget.comm and widget.model_id == model_id for widget in self._widgets)

    def changed(self, key: object, *inputs: object) -> bool:
        """Whether `inputs` differ from those of the last call with this `key`. They are kept for the next."""
        before, self._drawn[key] = self._drawn.get(key), inputs
        return before != inputs

    def button(self, text: str, tooltip: str, on_click: Callable[[], object], *classes: str) -> Any:
        button = self.make(ipywidgets.Button, *classes, description=text, tooltip=tooltip)

        def if_offered(_: object) -> None:
            # The second half of a double click is sent before the page knows what the first has done.
            if not button.disabled and _HIDDEN not in button._dom_classes:  # noqa: SLF001  Nothing public reads them.
                on_click()

        button.on_click(self.guarded(if_offered))
        return button

    def html(self, value: str = "", *classes: str) -> Any:
        return self.make(ipywidgets.HTML, *classes, value=value)

    def line(self, *children: Any, classes: tuple[str, ...] = ()) -> Any:
        return self.make(ipywidgets.HBox, "ce-line", *classes, children=children)

    def stack(self, *children: Any, classes: tuple[str, ...] = ()) -> Any:
        return self.make(ipywidgets.VBox, "ce-stack", *classes, children=children)

    def close(self) -> None:
        for widget in (*reversed(self._widgets), *self._shared.values()):
            widget.close()
        for held in (self._widgets, self._shared, self._drawn):
            held.clear()


def set_class(widget: Any, name: str, present: bool) -> None:
    (widget.add_class if present else widget.remove_class)(name)


def set_visible(widget: Any, visible: bool) -> None:
    set_class(widget, _HIDDEN, not visible)
