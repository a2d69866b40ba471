import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from scripts.jupyter_browser import PATIENCE_S, jupyter_in_chromium
from tests.ui.browser.page import SETUP

expect.set_options(timeout=PATIENCE_S * 1000)
CLOSE_ALL = "for name in ('ex', 'other', 'monitor'):\n    if name in globals(): globals().pop(name).close()"


@pytest.fixture(scope="package")
def hub():
    """The only hub that the kernel knows. It serves `files` by name, or answers all with `trouble`."""

    class Hub(BaseHTTPRequestHandler):
        files, trouble = {}, None

        def do_GET(self):
            content = self.files.get(self.path.rpartition("/")[2], b"")
            self.send_response(self.trouble or (200 if content else 404))
            headers = {
                "Retry-After": 7,
                "ETag": "1",
                "X-Repo-Commit": "1" * 40,
                "Content-Length": len(content),
            }
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content * (self.command == "GET"))

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as http:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        Hub.url = f"http://127.0.0.1:{http.server_port}"
        yield Hub
        http.shutdown()


@pytest.fixture(scope="package")
def server(hub, tmp_path_factory):
    variables = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path_factory.mktemp("hub")),
        "HF_HUB_OFFLINE": "0",
    }
    with jupyter_in_chromium(variables=variables) as jupyter:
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
