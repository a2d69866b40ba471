"""Handling a widget's clicks while a cell runs, when the kernel would only queue them.

Between two steps, this takes the messages that wait for the kernel. Those for our widgets are handled at once, and
all others go to the kernel's queue as usual, in their order. JupyterLab's subshells would not do: they are off by
default, and would draw beside the step that is being timed.
"""

import threading
from collections.abc import Callable
from typing import Any

_MOST_AT_ONCE = 50


class Inbox:
    def __init__(self, kernel: Any, is_ours: Callable[[str], bool]) -> None:
        """Raises `AttributeError` for a kernel that is not built like ipykernel 6 or 7."""
        self._kernel, self._is_ours = kernel, is_ours
        if router := getattr(kernel, "shell_channel_thread", None):
            self._stream = router.manager.get_shell_channel_to_subshell_pair(None).to_stream
        else:
            self._stream = kernel.shell_stream
        self._queue = self._stream._recv_callback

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
        if envelope["msg_type"] != "comm_msg" or not self._is_ours(
            session.unpack(envelope["content"])["comm_id"]
        ):
            return False
        message = session.deserialize(parts, content=True, copy=False)
        try:
            kernel.comm_manager.comm_msg(self._stream, senders, message)
        finally:
            # A widget sends its next change only after "idle", but the cell is still running.
            kernel._publish_status("idle", "shell", message)
            kernel._publish_status("busy", "shell")
        return True
