import re

import pytest
from playwright.sync_api import expect

from scripts.jupyter_browser import PATIENCE_S, jupyter_in_chromium
from tests.ui.browser.page import SETUP

expect.set_options(timeout=PATIENCE_S * 1000)
CLOSE_ALL = "for name in ('ex', 'other', 'monitor'):\n    if name in globals(): globals().pop(name).close()"


@pytest.fixture(scope="package")
def server():
    with jupyter_in_chromium() as jupyter:
        jupyter.open("test.ipynb")
        jupyter.python(SETUP)
        yield jupyter


@pytest.fixture
def jupyter(server):
    """One kernel serves every test, as importing torch is most of the cost."""
    faults = []

    def record(fault):
        # Under load anywidget reports that a script was slow to load, which the explorer survives.
        if re.search(r"blob:|anywidget", fault.stack or "") and "initialize model" not in fault.message:
            faults.append(fault.stack)

    server.page.on("pageerror", record)
    yield server
    server.page.remove_listener("pageerror", record)
    server.python(CLOSE_ALL)
    server.command("notebook:clear-all-cell-outputs")
    assert faults == []
