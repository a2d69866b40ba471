"""Runs the course's notebooks and stores their outputs: python scripts/refresh_notebooks.py [NOTEBOOK ...]"""

import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from compile_explorer.files import write_atomically

ROOT = Path(__file__).resolve().parent.parent
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


def refresh(path: Path) -> None:
    """The file stays as it was if a cell fails, or prints a path of this machine."""
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(
        notebook,
        resources={"metadata": {"path": str(path.parent)}},
        coalesce_streams=True,
        record_timing=False,
        store_widget_state=False,
    ).execute()
    notebook.metadata.pop("widgets", None)
    notebook.metadata["language_info"] = {"name": "python"}
    local_paths = [f"{folder}/" for folder in (ROOT, Path.home(), sys.prefix, tempfile.gettempdir())]
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            # A widget dies with its kernel. The picture stands in for it.
            output.get("data", {}).pop(WIDGET_VIEW, None)
            text = output.get("text") or output.get("data", {}).get("text/plain", "")
            if any(local in text for local in local_paths):
                sys.exit(f"{path.name}: cell {cell.execution_count} prints a path of this machine:\n{text}")
    write_atomically(path, nbformat.writes(notebook) + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted((ROOT / "notebooks").glob("*.ipynb")):
        start = time.monotonic()
        refresh(Path(name).resolve())
        print(f"{Path(name).name}: {time.monotonic() - start:.0f} s", flush=True)
