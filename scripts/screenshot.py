"""Take the README's picture: the explorer in JupyterLab, after a real trial of a pretrained model.

    python scripts/screenshot.py [--model NAME] [--theme Dark] [--out FILE]

Run it on a quiet machine, since the picture shows what was measured.
"""

import argparse
from pathlib import Path

from jupyter_browser import jupyter_in_chromium

PICTURE = Path(__file__).parent.parent / "docs" / "images" / "explorer.png"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--theme", default="Light", choices=["Light", "Dark"])
    parser.add_argument("--out", default=PICTURE, type=Path)
    arguments = parser.parse_args()

    with jupyter_in_chromium(width=1320, scale=1.5) as jupyter:
        page = jupyter.page
        jupyter.open("screenshot.ipynb")
        jupyter.set_theme(arguments.theme)
        jupyter.run_cell(f"import compile_explorer as ce\n\nex = ce.explore({arguments.model!r})\nex")
        explorer = page.locator(".ce-explorer")
        explorer.get_by_role("button", name="Regional", exact=True).click()
        explorer.get_by_role("combobox", name="Selector").fill("**.mlp")
        explorer.get_by_role("button", name="Run", exact=True).click()
        explorer.locator("button:enabled", has_text="Cancel").wait_for()
        print(jupyter.python("print(ex.wait())"))
        explorer.locator(".ce-tiles").get_by_text("Verdict", exact=True).wait_for()
        page.wait_for_function(
            "[...document.querySelectorAll('img.ce-figure')].every((image) => image.complete)"
        )
        page.mouse.move(0, 0)
        explorer.screenshot(path=arguments.out)
        jupyter.python("ex.close()")
    print(f"Wrote {arguments.out}")


if __name__ == "__main__":
    main()
