"""Take the README's picture: the explorer in JupyterLab, after a real trial.

    python scripts/screenshot.py [--model NAME] [--tokens N] [--sampling-s S] [--theme Dark] [--out FILE]

Run it on a quiet machine, since the picture shows what was measured. Without a clear verdict it writes nothing.
"""

import argparse
import sys
from pathlib import Path

from jupyter_browser import jupyter_in_chromium

PICTURE = Path(__file__).parent.parent / "docs" / "images" / "explorer.png"
CELL = """import torch

import compile_explorer as ce

ex = ce.explore({name!r}, torch.arange({tokens}).unsqueeze(0))
ex"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face name")
    parser.add_argument(
        "--tokens", default=16, type=int, help="fewer leave more of a step for compiling to gain"
    )
    parser.add_argument("--sampling-s", default=10, type=float)
    parser.add_argument("--theme", default="Light", choices=["Light", "Dark"])
    parser.add_argument("--out", default=PICTURE, type=Path)
    arguments = parser.parse_args()

    with jupyter_in_chromium(width=1500, scale=1.5) as jupyter:
        page = jupyter.page
        jupyter.open("screenshot.ipynb")
        jupyter.set_theme(arguments.theme)
        jupyter.run_cell(CELL.format(name=arguments.model or None, tokens=arguments.tokens))
        explorer = page.locator(".ce-explorer")
        explorer.get_by_role("button", name="Linked", exact=True).click()
        explorer.get_by_role("button", name="Remove rule 1").wait_for()
        jupyter.python("ex.plan = ce.Plan.linked(freeze_weights=True)")
        print(jupyter.python(f"ex.run(sampling_s={arguments.sampling_s}); result = ex.wait(); print(result)"))
        is_clear = jupyter.python("print(result.verdict in ('faster', 'slower') and result.matches_eager)")
        if is_clear != "True":
            sys.exit(f"The verdict is not clear, so {arguments.out} stays as it is. Is the machine quiet?")
        jupyter.python("ex.expand('model.layers.0'); ex.selector = '**.mlp'")
        explorer.locator(".ce-tiles").get_by_text("Verdict", exact=True).wait_for()
        explorer.locator(".ce-match").first.wait_for()
        explorer.locator(".ce-figure-latency .ce-plot-key").first.wait_for()
        page.mouse.move(0, 0)
        explorer.screenshot(path=arguments.out)
        jupyter.python("ex.close()")
    print(f"Wrote {arguments.out}")


if __name__ == "__main__":
    main()
