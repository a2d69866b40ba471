"""The call of a region that a thread is in. Compiled code and its guards find their state here."""

import threading
from typing import Any


class _Current(threading.local):
    call: Any = None


current = _Current()
