"""What the last action has to say: its error, its notices, and an offer that waits for an answer."""

import traceback
from typing import Any

from compile_explorer.errors import ExplorerError
from compile_explorer.ui.model.state import State
from compile_explorer.ui.widgets.kit import Kit
from compile_explorer.ui.widgets.texts import by_cell


class Messages:
    def __init__(self, kit: Kit) -> None:
        self.link, self.widget = kit.part(
            "messages.js", lambda message: kit.store.answer(message["yes"]), "ce-messages", messages=[]
        )

    def draw(self, state: State) -> None:
        errors = (state.error, state.activity.error if state.activity else None)
        notices = filter(None, (*state.notices, state.why_not_runnable))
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
