import os
import tempfile

import pytest


def pytest_configure(config: pytest.Config) -> None:
    """Tests and lessons must neither wait for each other's trials, nor for the developer's own."""
    locks = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    config.add_cleanup(locks.cleanup)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["COMPILE_EXPLORER_LOCK_DIR"] = locks.name
