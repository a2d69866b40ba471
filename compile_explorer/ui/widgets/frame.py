"""The page's side of the explorer as a whole: its keys, polls, theme, saved picture and comings and goings."""

from collections.abc import Callable
from typing import Any

import traitlets

from compile_explorer.reports.theme import DARK, LIGHT
from compile_explorer.ui.widgets.kit import Kit
from compile_explorer.ui.widgets.link import Link, StyledHost


class FrameLink(Link):
    scripts = ("saved_picture.js", "frame.js")
    poll_ms = traitlets.Int().tag(sync=True)
    dark = traitlets.Bool().tag(sync=True)
    picture = traitlets.Dict().tag(sync=True)


class Frame:
    def __init__(self, kit: Kit, renew_picture: Callable[[], None]) -> None:
        self.kit, self._renew_picture = kit, renew_picture
        self.link = FrameLink()
        self.widget = kit.part(self.link, self._on_message, "ce-frame", host=StyledHost)
        self.link.observe(kit.guarded(self._on_theme), "dark")

    def ask_for_polls(self, pause_s: float) -> None:
        """Have the page ask for a drawing this often; 0 for never."""
        self.link.poll_ms = round(1000 * pause_s)

    def _on_theme(self, change: Any) -> None:
        self.kit.theme = DARK if change.new else LIGHT
        self.kit.store.redraw()

    def _on_message(self, message: dict[str, Any]) -> None:
        match message["action"]:
            case "poll":
                self.kit.store.redraw()
            case "shown":
                self.kit.controls.jobs.warm_up()
            case "removed":
                self.kit.controls.jobs.page_removed()
            case "saved":
                self._renew_picture()
