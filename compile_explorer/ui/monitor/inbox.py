"""Answering the page while a cell runs, when the kernel would only queue its messages.

Between two steps, this takes the messages that wait for the kernel. Clicks in a monitor are handled at once, and so
is what a reloaded page asks before it draws any widget. All others go to the kernel's queue as usual, in their order.
JupyterLab's subshells would not do: they are off by default, and would draw beside the step that is being timed.
"""

import inspect
import threading
import weakref
from contextlib import suppress
from typing import Any

from compile_explorer.ui.widgets.kit import Kit

_MOST_AT_ONCE = 1000
_WIDGET_STATES = "jupyter.widget.control"

_kits: "weakref.WeakSet[Kit]" = weakref.WeakSet()
"""Of every monitor, since whichever looks first takes all the messages."""


def answer_between_steps(kit: Kit) -> None:
    """No handler of its widgets may run the user's code while a cell does."""
    _kits.add(kit)


class Inbox:
    def __init__(self, kernel: Any, kit: Kit) -> None:
        """Raises `AttributeError` for a kernel that is not built like ipykernel 6 or 7."""
        self._kernel = kernel
        if router := getattr(kernel, "shell_channel_thread", None):
            self._stream = router.manager.get_shell_channel_to_subshell_pair(None).to_stream
            self._replies = router.manager.get_subshell_to_shell_channel_socket(None)
        else:
            self._stream = kernel.shell_stream
            self._replies = self._stream.socket
        self._queue = self._stream._recv_callback
        answer_between_steps(kit)

    def handle_waiting(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return  # The kernel is free, or busy with something else.
        import zmq  # It comes with the kernel.

        socket = self._stream.socket
        for _ in range(_MOST_AT_ONCE):
            if not socket.getsockopt(zmq.EVENTS) & zmq.POLLIN:
                break
            frames = socket.recv_multipart(zmq.NOBLOCK, copy=False)
            if not self._handle(frames):
                self._stream._run_callback(self._queue, frames)
        # Reading a socket's events clears the signal that the kernel's loop waits for.
        self._stream._rebuild_io_state()

    def _handle(self, frames: list[Any]) -> bool:
        kernel, session = self._kernel, self._kernel.session
        if len(frames) == 1:  # ipykernel's own internal message, not one from the page.
            return False
        senders, parts = session.feed_identities(frames, copy=False)
        envelope = session.deserialize(parts, content=False, copy=False)
        if not self._cannot_wait(envelope["msg_type"], session.unpack(envelope["content"])):
            return False
        message = session.deserialize(parts, content=True, copy=False)
        cell = kernel._parent_ident["shell"], kernel.get_parent("shell")
        if _asks_for_state(message["content"]):
            kernel.set_parent(senders, message, "shell")  # The page knows the answer by its parent.
        try:
            answering = kernel.shell_handlers[message["msg_type"]](self._replies, senders, message)
            if inspect.iscoroutine(answering):  # The kernel's handlers for these await nothing.
                with suppress(StopIteration):
                    answering.send(None)
        finally:
            if kernel.get_parent("shell") is message:
                kernel.set_parent(*cell, "shell")
            # A widget sends its next change only after "idle", but the cell is still running.
            kernel._publish_status("idle", "shell", message)
            kernel._publish_status("busy", "shell")
        return True

    def _cannot_wait(self, kind: str, content: dict[str, Any]) -> bool:
        """None of these runs the user's code."""
        if kind == "comm_open":
            return bool(content["target_name"] == _WIDGET_STATES)
        if kind not in ("comm_msg", "comm_close"):
            return kind in ("kernel_info_request", "comm_info_request")
        comm = self._kernel.comm_manager.comms.get(content["comm_id"])
        if comm is not None and comm.target_name == _WIDGET_STATES:
            return True
        is_ours = any(kit.owns(content["comm_id"]) for kit in _kits)
        return kind == "comm_msg" and (is_ours or _asks_for_state(content))


def _asks_for_state(content: dict[str, Any]) -> bool:
    """A page that has waited too long for all widgets' states, as during a long step, asks each for its own."""
    return content.get("data") == {"method": "request_state"}
