"""Using an explorer's widgets without a browser, through the messages that a page would send."""

import html
import re

import ipywidgets
import torch
from torch import nn

QUICK = {"sampling_s": 0, "warm_compile": False}
HOSTILE = "<img src=x onerror=alert(1)>"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x).relu() + x


def stack(*blocks):
    """A model and its input."""
    return nn.Sequential(*(blocks or (Block() for _ in range(3)))), torch.ones(2, 8)


def visible(widget):
    if "ce-hidden" not in widget._dom_classes:
        yield widget
        for child in getattr(widget, "children", ()):
            yield from visible(child)


def control(ex, description):
    [found] = [w for w in visible(ex._shown().widget) if getattr(w, "description", None) == description]
    return found


def click(ex, description):
    button = control(ex, description)
    assert not button.disabled
    button.click()


def markup(ex):
    return "\n".join(w.value for w in visible(ex._shown().widget) if isinstance(w, ipywidgets.HTML))


def text(ex):
    return "\n".join([html.unescape(re.sub(r"( *<[^>]*> *)+", " ", markup(ex))), *messages(ex)])


def messages(ex):
    return [message["text"] for message in ex._shown().messages.link.messages]


def send(link, **message):
    link._handle_custom_msg(message, [])


def answer(ex, label):
    [(yes, no)] = [
        message["answers"] for message in ex._shown().messages.link.messages if "answers" in message
    ]
    send(ex._shown().messages.link, yes={yes: True, no: False}[label])


def form(ex):
    return ex._shown().panels["module"].form.link


def set_field(ex, name, value):
    send(form(ex), row=form(ex).shown["row"], name=name, value=value)


def effect(ex):
    """Each region's settings that differ from the default."""
    return {path: region.settings.changed() for path, region in ex._store.state.regions.items()}


def tree(ex):
    return ex._shown().tree.link


def row(ex, path):
    return ex._store.outline.row_of[ex._store.outline.tree.nodes[path]]


def on_row(ex, action, path, **more):
    send(tree(ex), action=action, row=row(ex, path), **more)


def switch(ex, path):
    switches = tree(ex).switches
    return tuple(switches["kinds"][switches["rows"][row(ex, path)]][:2])
