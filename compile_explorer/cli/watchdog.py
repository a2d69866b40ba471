"""A process that sees to it that SIGTERM ends a script under `run`, even one that never releases the GIL.

Its input is a socket, on which anything means SIGTERM. It imports nothing of this package, so it starts at once.
"""

import os
import select
import signal
import sys
import time

ANSWER = b"\0"
_ANSWER_S, _REPORT_S = 3.0, 25.0


def _has_ended_in_time() -> bool:
    if not (heard := os.read(0, 4096)):
        return True
    os.write(0, b"!")
    start = time.monotonic()
    while (left_s := start + (_REPORT_S if ANSWER in heard else _ANSWER_S) - time.monotonic()) > 0:
        if select.select([0], [], [], left_s)[0]:
            if not (more := os.read(0, 4096)):
                return True
            heard += more
    return False


# After the fork it is no child of the script's, which may wait for all of those.
if __name__ == "__main__" and not os.fork() and not _has_ended_in_time():
    os.kill(int(sys.argv[1]), signal.SIGKILL)
