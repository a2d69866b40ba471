"""What the last action has to say: its error, its notices, and an offer that waits for an answer."""

import traceback
from typing import Any

import traitlets

from compile_explorer.errors import ExplorerError
from compile_explorer.ui.model.state import State
from compile_explorer.ui.widgets.kit import Kit
from compile_explorer.ui.widgets.link import Link
from compile_explorer.ui.widgets.texts import by_cell


class MessagesLink(Link):
    scripts = ("messages.js",)
    messages = traitlets.Any([]).tag(sync=True)


class Messages:
    def __init__(self, kit: Kit) -> None:
        self.kit = kit
        self.link = MessagesLink()
        self.widget = kit.part(self.link, lambda message: kit.store.answer(message["yes"]), "ce-messages")

    def draw(self, state: State) -> None:
        errors = (state.error, state.activity.error if state.activity else None)
        notices = filter(None, (*state.notices, self.kit.store.why_not_runnable))
        messages = [_error(error) for error in errors if error]
        messages += [{"tone": "plain", "text": text} for text in notices]
        if offer := state.offer:
            messages.append({"tone": "warning", "text": offer.text, "answers": [offer.yes, offer.no]})
        self.link.messages = messages


def _error(error: Exception) -> dict[str, Any]:
    if isinstance(error, ExplorerError):
        text, details = str(error), "\n".join(getattr(error, "__notes__", []))
    else:
        text, details = f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error))
    return {"tone": "error", "text": f"✕ {by_cell(text)}", "details": details}
