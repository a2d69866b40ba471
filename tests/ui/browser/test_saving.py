"""What a saved notebook shows without its kernel."""

import re
import time
from base64 import b64decode

import nbformat
import pytest
from playwright.sync_api import expect

from scripts.jupyter_browser import PATIENCE_S
from tests.ui.browser.page import button, rules, shown

pytestmark = pytest.mark.browser

PICTURE_NOW = """from compile_explorer.ui.widgets import picture
print(picture._picture(ex._store)["image/png"])"""


def saved_picture(jupyter):
    """It saves once, and waits until the file holds a picture of the present state."""
    jupyter.command("docmanager:save")
    wanted, deadline = b64decode(jupyter.python(PICTURE_NOW)), time.monotonic() + PATIENCE_S
    while True:
        content = jupyter.page.evaluate(
            "async () => (await jupyterapp.serviceManager.contents.get('test.ipynb')).content"
        )
        notebook = nbformat.from_dict(content)
        if b64decode(notebook.cells[0].outputs[1].data["image/png"]) == wanted:
            return wanted, notebook
        assert time.monotonic() < deadline, "The file holds an older picture."
        jupyter.page.wait_for_timeout(200)


def test_the_saved_picture_is_of_the_screen_also_after_a_reload(jupyter):
    explorer = shown(jupyter, "ex = blocks(plan=AOT); ex")
    picture = jupyter.page.locator(".jp-Cell").first.locator(".jp-RenderedImage img")
    expect(picture).to_be_hidden()
    jupyter.python("ex.run(sampling_s=0, warm_compile=False); ex.wait()")
    first, _ = saved_picture(jupyter)

    jupyter.reload()
    button(explorer, "Whole model").click()
    expect(rules(explorer)).to_have_text(["@root → aot_eager"])
    explorer.get_by_role("searchbox").fill("nonesuch")
    second, notebook = saved_picture(jupyter)
    assert second != first
    [text] = filter(None, (output.data["text/plain"] for output in notebook.cells[0].outputs))
    assert "[.]   + layers Block × 3" in text
    assert text.endswith("Plan, not run yet: @root → aot_eager")

    # Jupyter shows widgets only in a notebook that it has saved itself.
    jupyter.page.evaluate(
        """async (content) => {
            await jupyterapp.serviceManager.contents.save("copy.ipynb", { type: "notebook", format: "json", content });
        }""",
        notebook,
    )
    jupyter.open("copy.ipynb")
    expect(picture).to_be_visible()
    expect(jupyter.page.get_by_text(re.compile("Loading widget|model not found"))).to_have_count(1)
    expect(jupyter.page.get_by_text(re.compile("Loading widget|model not found"))).to_be_hidden()
    expect(jupyter.page.get_by_text("This picture stands in")).to_be_visible()
    assert b64decode(picture.get_attribute("src").split(",")[1]) == second
    jupyter.open("test.ipynb")
