"""How quickly the explorer answers, in real JupyterLab and Chromium.

    python -m benchmarks.explorer [--part size|live|plots] [--quick]

size: opening, selector keystrokes and widget models, at 1,000 and 10,000 modules.
live: click to first new sample where the graph exists, and step time with the plots on against off.
plots: the kernel's processor time for the plots in live mode.
Run it on a quiet machine. It prints the tables of docs/explorer.md.
"""

import argparse
import json
import random
import sys
from statistics import fmean, median

from playwright.sync_api import Locator

from scripts.jupyter_browser import Jupyter, jupyter_in_chromium

SETUP = """
import gc, json, time, ipywidgets, torch, transformers
import compile_explorer as ce

def llama(layers):
    config = transformers.LlamaConfig(
        vocab_size=1024, hidden_size=WIDTH, intermediate_size=2 * WIDTH, num_attention_heads=4,
        num_key_value_heads=2, num_hidden_layers=layers)
    return transformers.LlamaForCausalLM(config).eval()

def widget_models():
    return sum(isinstance(o, ipywidgets.Widget) and o.comm is not None for o in gc.get_objects())
"""
MODULES_IN_A_LAYER = 13
SELECTORS = ["model.layers.*.mlp", "**.q_proj", "@repeated", ":Linear", "model.layers[::2]"]

# Each resolves to the milliseconds from an input until the frame after the page has changed.
_UNTIL = """const until = (done) => new Promise((resolve) => {
    const start = performance.now();
    const look = () => (done() ? resolve(performance.now() - start) : requestAnimationFrame(look));
    requestAnimationFrame(look);
});"""
OPEN = f"""() => {{ {_UNTIL}
    const before = document.querySelector(".ce-tree");
    jupyterapp.commands.execute("notebook:run-cell");
    return until(() => [...document.querySelectorAll(".ce-row")].some((row) => !before?.contains(row)));
}}"""
KEYSTROKE = f"""(input, text) => {{ {_UNTIL}
    input.value = text;
    input.dispatchEvent(new Event("input"));
    return until(() => input.dataset.answered === text);
}}"""
# It waits for changes: asking in every frame would take a core from the steps that it waits for.
CLICK = """(toggle, plan) => {
    const drawn = (element, isDone) => new Promise((resolve) => {
        const observer = new MutationObserver(() => {
            if (!isDone()) return;
            observer.disconnect();
            requestAnimationFrame(() => resolve(performance.now() - start));
        });
        observer.observe(element, { attributes: true, childList: true, subtree: true });
    });
    const [results, plot] = [".ce-results", ".ce-figure-latency"].map((name) => document.querySelector(name));
    const isTimed = () => new RegExp(`Step, plan ${plan}[0-9.,]+ [µm]?s`).test(results.textContent);
    const both = Promise.all([drawn(results, isTimed), drawn(plot, isTimed)]);
    const start = performance.now();
    toggle.click();
    return both;
}"""


def size(jupyter: Jupyter, sizes: list[int], repeats: int) -> None:
    jupyter.python("WIDTH = 8")
    jupyter.run_cell("model = llama(2); ex = ce.explore(model); ex")  # Imports, in the kernel and the page.
    jupyter.page.locator(".ce-row").first.wait_for()
    print("| Modules | Opens | Keystroke, median | Keystroke, 95% | Widget models |\n|---|---|---|---|---|")
    opening = []
    for modules in sizes:
        jupyter.run_cell(f"ex.close(); model = llama({-(-modules // MODULES_IN_A_LAYER)})")
        times = []
        for _ in range(repeats):
            jupyter.run_cell("ex.close(); gc.collect();")
            jupyter.page.evaluate(
                "(code) => jupyterapp.shell.currentWidget.content.activeCell.model.sharedModel.setSource(code)",
                "ex = ce.explore(model); ex",
            )
            times.append(jupyter.page.evaluate(OPEN))
        box = jupyter.page.get_by_role("combobox", name="Selector")
        box.focus()
        # Typed while the worker starts, as a user would.
        keys = sorted(
            box.evaluate(KEYSTROKE, text[:end]) for text in SELECTORS for end in range(1, len(text) + 1)
        )
        count, models = map(int, jupyter.python("print(len(list(model.modules())), widget_models())").split())
        opening.append(median(times))
        print(
            f"| {count:,} | {opening[-1]:.0f} ms | {median(keys):.0f} ms | {keys[len(keys) * 95 // 100]:.0f} ms "
            f"| {models} |"
        )
    print(f"\n{sizes[-1] / sizes[0]:.0f}× the modules open in {opening[-1] / opening[0]:.1f}× the time.")
    print("Targets at 10,000: opens in 1,000 ms, a keystroke in 100 ms, under 300 models, linear growth.\n")
    jupyter.python("ex.close()")


def live(jupyter: Jupyter, layers: int, backend: str, rounds: int, seconds: float) -> None:
    jupyter.run_cell(
        f"WIDTH = 128\nplan = ce.Plan.regional(backend={backend!r})\n"
        f"ex = ce.explore(llama({layers}), torch.randint(1024, (1, 32)), plan=plan)\n"
        "ex.expand('model.layers'); ex.live(); ex"
    )
    jupyter.python("ex.wait()")
    toggle = jupyter.page.get_by_role("checkbox", name="Compile 1", exact=True)
    clicks = [_switch_off_and_on(jupyter, toggle, 2 + 2 * number) for number in range(rounds)]

    ratios: dict[str, list[float]] = {"median": [], "mean": []}
    for _ in range(rounds):
        # The plots are drawn only while their tab is open.
        steps = {tab: _steps_ms(jupyter, tab, seconds) for tab in random.sample(["results", "import"], 2)}
        ratios["median"].append(median(steps["results"]) / median(steps["import"]))
        ratios["mean"].append(fmean(steps["results"]) / fmean(steps["import"]))
    print(f"| {layers}-layer Llama, {backend} | Median of {rounds} | Range | Target |\n|---|---|---|---|")
    for place, times in zip(("in the Step tile", "in the plot"), zip(*clicks, strict=True), strict=True):
        print(
            f"| Click to first new sample {place} | {median(times):.0f} ms "
            f"| {min(times):.0f} to {max(times):.0f} ms | 300 ms |"
        )
    for name, found in ratios.items():
        print(
            f"| {name.capitalize()} step, plots on over off | {median(found):.3f}× "
            f"| {min(found):.3f} to {max(found):.3f} | 1.03× |"
        )
    jupyter.python("ex.close()")


def plots(jupyter: Jupyter, seconds: float) -> None:
    """On a small model, whose steps soon fill all that the plot keeps."""
    jupyter.run_cell(
        "WIDTH = 64\nplan = ce.Plan.regional(backend='aot_eager')\n"
        "ex = ce.explore(llama(2), torch.randint(1024, (1, 32)), plan=plan); ex.live(); ex"
    )
    jupyter.python("ex.wait()")
    jupyter.page.wait_for_timeout(seconds * 1000)
    jupyter.python(
        f"import sys; sys.path[:0] = {json.dumps(sys.path[:1])}\n"
        "from benchmarks.drawing_time import DrawingTime\n"
        "plotting, whole, view = DrawingTime(), DrawingTime(), ex._view\n"
        "view.panels['results']._plot = plotting.wrapped(view.panels['results']._plot)\n"
        "ex._store.on_redraw, began = whole.wrapped(view.draw), time.monotonic()"
    )
    jupyter.page.wait_for_timeout(seconds * 1000)
    *shares, samples = jupyter.python(
        "print(*(each.seconds() / (time.monotonic() - began) for each in (plotting, whole)), "
        "len(ex._store.state.activity.samples)); ex.close()"
    ).split()
    print(
        f"The kernel's processor time in live mode, of the time that it steps, with {samples} samples: "
        f"{float(shares[0]):.2%} for plots (target: under 1%), {float(shares[1]):.2%} for the whole widget."
    )


def _switch_off_and_on(jupyter: Jupyter, toggle: Locator, plan_number: int) -> list[float]:
    for number in (plan_number, plan_number + 1):
        jupyter.page.wait_for_timeout(random.uniform(1000, 3000))  # A look at the last change.
        taken_ms = toggle.evaluate(CLICK, number)
    return taken_ms


def _steps_ms(jupyter: Jupyter, tab: str, seconds: float) -> list[float]:
    first = jupyter.python(f"ex.show({tab!r}); print(ex._store.state.activity.samples[-1].index + 2)")
    jupyter.page.wait_for_timeout(seconds * 1000)
    return json.loads(
        jupyter.python(f"print([s.plan_ms for s in ex._store.state.activity.samples if s.index >= {first}])")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["size", "live", "plots"])
    parser.add_argument("--quick", action="store_true", help="a small size, to see that it runs")
    arguments = parser.parse_args()
    with jupyter_in_chromium() as jupyter:
        jupyter.open("benchmark.ipynb")
        jupyter.python(SETUP)
        if arguments.part in (None, "size"):
            size(jupyter, *(([100, 1000], 1) if arguments.quick else ([1000, 10_000], 5)))
        if arguments.part in (None, "live"):
            live(jupyter, *((4, "aot_eager", 2, 2) if arguments.quick else (24, "inductor", 11, 5)))
        if arguments.part in (None, "plots"):
            plots(jupyter, 2 if arguments.quick else 15)


if __name__ == "__main__":
    main()
