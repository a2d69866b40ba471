"""A private Jupyter server and a real Chromium, for the browser tests, the screenshot and the benchmark.

Chromium is $CHROMIUM if set, else the one on PATH, else Playwright's own. $EXPLORER_FIREFOX, if set, names a
stock Firefox to drive instead. The packages in the folder $EXPLORER_KERNEL_PACKAGES, if set, come first for
the kernel, which is how colab_versions.py tries older ones.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import nbformat
import psutil
from playwright.sync_api import Browser, Locator, Page, Playwright, sync_playwright

PATIENCE_S = 180
_QUIET_CHROMIUM = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "docmanager-extension/plugin": {"autosave": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


@dataclass(frozen=True)
class Jupyter:
    url: str
    token: str
    folder: Path
    page: Page

    def open(self, name: str, front_end: str = "lab") -> None:
        """Show a notebook in JupyterLab (`"lab"`) or Notebook 7 (`"notebook"`), creating it if need be."""
        if not (self.folder / name).exists():
            kernel = {"name": "explorer", "display_name": "Python", "language": "python"}
            cells = [nbformat.v4.new_code_cell()]
            nbformat.write(
                nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), self.folder / name
            )
        route = {"lab": "doc/tree", "notebook": "notebooks"}[front_end]
        self.page.goto(f"{self.url}{route}/{name}?token={self.token}")
        self._wait_for_kernel()

    def _wait_for_kernel(self) -> None:
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def run_cell(self, source: str, index: int = 0, wait: bool = True) -> Locator:
        """Put `source` in a cell, run it, by default to its end, and give the cell."""
        self.page.evaluate(
            """async ([source, index, wait]) => {
                const notebook = jupyterapp.shell.currentWidget.content;
                while (notebook.widgets.length <= index) {
                    notebook.model.sharedModel.addCell({cell_type: "code", metadata: {trusted: true}});
                }
                notebook.widgets[index].model.sharedModel.setSource(source);
                notebook.deselectAll();
                notebook.activeCellIndex = index;
                const running = jupyterapp.commands.execute("notebook:run-cell");
                if (wait) await running;
            }""",
            [source, index, wait],
        )
        cell = self.page.locator(".jp-Notebook .jp-Cell").nth(index)
        if "Traceback (most recent call last)" in (text := cell.inner_text()):
            raise RuntimeError(f"The cell failed:\n{text}")
        return cell

    def python(self, source: str) -> str:
        """Run code in the notebook's kernel, outside any cell, and give what it printed."""
        printed, error = self.page.evaluate(
            """async (code) => {
                const {kernel} = jupyterapp.shell.currentWidget.sessionContext.session;
                const future = kernel.requestExecute({code, store_history: false});
                let printed = "";
                future.onIOPub = ({content}) => { if (content.name === "stdout") printed += content.text; };
                const {content} = await future.done;
                return [printed, content.traceback?.join("\\n")];
            }""",
            source,
        )
        if error:
            raise RuntimeError(error)
        return printed.strip()

    def reload(self) -> None:
        self.command("docmanager:save")
        self.page.reload()
        self._wait_for_kernel()

    def restart_kernel(self) -> None:
        self.page.evaluate(
            "async () => { await jupyterapp.shell.currentWidget.sessionContext.restartKernel(); }"
        )
        self._wait_for_kernel()

    def command(self, name: str, **arguments: object) -> None:
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args); }", [name, arguments]
        )

    def set_theme(self, theme: str) -> None:
        """`"Light"` or `"Dark"`."""
        self.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        self.page.locator(f"body[data-jp-theme-name='JupyterLab {theme}']").wait_for(state="attached")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")


@contextmanager
def jupyter_in_chromium(
    width: int = 1200, height: int = 1300, scale: float = 1, variables: Mapping[str, str] | None = None
) -> Iterator[Jupyter]:
    """`variables` are set for the server and its kernels."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, sync_playwright() as playwright:
        token = secrets.token_hex(16)
        with _server(Path(home), token, variables or {}) as url, _browser(playwright) as browser:
            page = browser.new_page(viewport={"width": width, "height": height}, device_scale_factor=scale)
            page.set_default_timeout(PATIENCE_S * 1000)
            page.on("dialog", lambda dialog: dialog.accept())  # "Leave this page?"
            yield Jupyter(url, token, Path(home) / "notebooks", page)


def _browser(playwright: Playwright) -> Browser:
    if firefox := os.environ.get("EXPLORER_FIREFOX"):
        return playwright.firefox.launch(
            channel="moz-firefox", executable_path=shutil.which(firefox) or firefox
        )
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    return playwright.chromium.launch(executable_path=program, args=_QUIET_CHROMIUM)


@contextmanager
def _server(home: Path, token: str, variables: Mapping[str, str]) -> Iterator[str]:
    packages = os.environ.get("EXPLORER_KERNEL_PACKAGES")
    kernel = {
        "argv": [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        "display_name": "Python",
    }
    kernel |= {"env": {"PYTHONPATH": packages}} if packages else {}
    files = {f"settings/@jupyterlab/{name}.jupyterlab-settings": data for name, data in _SETTINGS.items()}
    for name, data in (
        files | {"data/kernels/explorer/kernel.json": kernel | {"language": "python"}}
    ).items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(json.dumps(data))
    (home / "notebooks").mkdir()
    folders = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
    }
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
        f"--ServerApp.root_dir={home / 'notebooks'}",
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        "--LabApp.expose_app_in_browser=True",
        "--JupyterNotebookApp.expose_app_in_browser=True",
    ]
    environment = {**os.environ, **variables} | {name: str(home / folder) for name, folder in folders.items()}
    environment |= {"JUPYTER_PATH": str(Path(packages, "share", "jupyter"))} if packages else {}
    log = home / "server.log"
    with log.open("w") as file:
        server = psutil.Popen(
            command, env=environment | {"JUPYTER_TOKEN": token}, stdout=file, stderr=subprocess.STDOUT
        )
    try:
        deadline = time.monotonic() + PATIENCE_S
        while not (
            notes := [text for note in home.glob("runtime/jpserver-*.json") if (text := note.read_text())]
        ):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"JupyterLab did not start:\n{log.read_text()}")
            time.sleep(0.1)
        while "is running at" not in log.read_text() and time.monotonic() < deadline:
            time.sleep(0.1)
        yield json.loads(notes[0])["url"]
    finally:
        started = [server, *server.children(recursive=True)] if server.poll() is None else []
        server.terminate()
        for process in psutil.wait_procs(started, timeout=15)[1]:
            process.kill()
