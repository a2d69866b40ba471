"""The lessons' cells, run twice, by other paths, and with wrong answers. Those tagged "trial" are nbval's."""

import ast
import contextlib
import io
import logging
import re
import shlex
import sys
from functools import partial
from pathlib import Path
from types import ModuleType

import matplotlib.pyplot as plt
import nbformat
import pytest
import torch
from typer.testing import CliRunner

import compile_explorer as ce
from compile_explorer.cli.main import app

FOLDER = Path(__file__).parents[2] / "notebooks"
NO_DOWNLOAD = ('name = "HuggingFaceTB/SmolLM2-135M-Instruct"', "name = None")
MLP = """
class Answer(Block):
    def forward(self, x):
        h = self.up(x).relu()
        return x + self.down({})
check(Answer)"""
WRONG = {
    1: [
        'check("@repeated[-3:].mlp")',
        'check("**[-3:]")',
        'check("**[:3].mlp")',
        'check("**[-4:].mlp")',
        'check("**.nothing")',
    ],
    2: [
        "check(lambda a, b: b[0] * 1000 / (a[1] - b[1]))",
        "check(lambda a, b: (b[0] - a[0]) / (a[1] - b[1]))",
        "check(lambda a, b: (b[0] - a[0]) * 1000 / (b[1] - a[1]))",
        "check(lambda a, b: 1000)",
        "check(lambda a, b: float('nan'))",
    ],
    3: ['check("**.layers[:-1]", 4)', 'check("**.stages[1:].layers[1:]", 3)', 'check("**.layers[1:]", 1)'],
    4: [
        MLP.format(hidden)
        for hidden in (
            "h",
            "h / h.max()",
            "h / h.max().clamp(min=1)",
            "h / h.max().clamp(min=10)",
            "h / torch.where(h.max() > 9, h.max(), 1.0)",
            "h / torch.where(h.max() > 11, h.max(), 1.0)",
            "torch.where(h > 10, h / h.max(), h)",
        )
    ],
    5: [
        'check(ce.Plan.regional().compile("model.layers[-1]", backend="thunder"))',
        'check(ce.Plan().compile("model.layers[-1]", backend="thunder").compile("model.layers[1:]"))',
        'check(ce.Plan.full().compile("model.layers[-1]", backend="thunder").eager("model.layers[0]"))',
    ],
    6: [
        'check(ce.Plan().compile("**.mlp", backend="eager", dynamic=True))',
        'check(ce.Plan.regional(backend="eager", dynamic=False, recompile_limit=1))',
        "check(ce.Plan())",
    ],
    7: [
        *(
            f"check(transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of={n}))"
            for n in (4, 16, 24)
        ),
        "check(lambda rows: tokenizer.pad([{'input_ids': r['input_ids'][:6]} for r in rows], return_tensors='pt'))",
    ],
    8: ["check([])", "check([2, 8])", "check([8, 1])", "check([1, 2, 8])"],
    9: [
        "check(lambda step, module: sum(step.values()) / (sum(step.values()) - sum(module.values())))",
        "check(lambda step, module: sum(step.values()) / (sum(step.values()) - module['overhead']))",
        "check(lambda step, module: float('nan'))",
        "check(lambda step, module: sum(step.values()) / (step['products'] + step['attention']))",
    ],
}
ALSO_RIGHT = {1: 'check("model.layers[-3:].mlp")', 3: 'check("@repeated, !**.layers[0]", 4)'}


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs a cell, and gives what it shows. Explorers measure in this process, and generate no code."""
    monkeypatch.setitem(sys.modules, "lesson", ModuleType("lesson"))  # Dynamo imports a class's module.
    names = vars(sys.modules["lesson"])
    plan = ce.Plan.regional(backend="aot_eager")
    monkeypatch.setattr(ce, "explore", partial(ce.explore, in_process=True, plan=plan))
    monkeypatch.setattr(plt, "show", plt.close)
    monkeypatch.chdir(tmp_path)
    levels = {name: logging.getLogger(name).level for name in ("torch._dynamo", "compile_explorer")}

    def run(source):
        *statements, last = ast.parse(re.sub(r"(?m)^%.*", "", source).replace(*NO_DOWNLOAD)).body
        is_shown = isinstance(last, ast.Expr)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(ast.unparse(statements if is_shown else [*statements, last]), names)
            value = eval(ast.unparse(last), names) if is_shown else None
        return printed.getvalue() + ("" if value is None else str(value))

    yield run
    for name in names.keys() & {"ex", "monitor"}:
        names[name].close()
    torch.compiler.reset()
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)


def cells_of(lesson, kind="code"):
    [path] = FOLDER.glob(f"0{lesson}_*.ipynb")
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == kind]


@pytest.mark.slow
@pytest.mark.parametrize("lesson", WRONG)
def test_a_cell_shows_the_same_twice_and_the_check_refuses_wrong_answers(run, lesson):
    shown = []
    for cell in cells_of(lesson):
        if "trial" not in cell.metadata.get("tags", ()):
            shown.append(run(cell.source))
            assert run(cell.source) == shown[-1]
    assert [text[:7] for text in shown[-2:]] == ["Not yet", "Correct"]
    refusal = "Not yet: it is compiled; same results: False" if lesson == 4 else "Not yet"
    assert [answer for answer in WRONG[lesson] if not run(answer).startswith(refusal)] == []
    if lesson in ALSO_RIGHT:
        assert run(ALSO_RIGHT[lesson]).startswith("Correct")


@pytest.mark.slow
def test_lesson_1_goes_on_after_run_was_pressed_and_its_last_instruction_changes_the_plan(run):
    cells = cells_of(1)
    pressed_at = next(at for at, cell in enumerate(cells) if "ex.run(" in cell.source)
    for cell in cells[:pressed_at]:
        run(cell.source)
    run("ex.run(sampling_s=0, warm_compile=False)")
    shown = "\n".join(run(cell.source) for cell in cells[pressed_at:] if "freeze" not in cell.source)
    assert "layers that ran compiled: 12 of 12" in shown
    assert run("len(ex.results)") == "1"
    assert run("ex.preset('eager'); ex.compile('**[-3:].mlp'); ex.plan") == 'ce.Plan().compile("**[-3:].mlp")'


@pytest.mark.slow
def test_lesson_8s_line_for_ci_passes_and_fails_as_it_says(run, monkeypatch):
    for cell in cells_of(8):
        if "trial" not in cell.metadata.get("tags", ()):
            run(cell.source)
        if "class Careful" in cell.source:
            break
    [line] = re.findall(
        r"(?m)^compile-explorer (.+)", "\n".join(cell.source for cell in cells_of(8, "markdown"))
    )
    lesson, command = sys.modules["lesson"], [*shlex.split(line), "--in-process"]
    monkeypatch.setitem(sys.modules, "my_models", lesson)
    monkeypatch.chdir(lesson.folder)
    assert CliRunner().invoke(app, command).exit_code == 0
    lesson.workload = partial(lesson.workload, lesson.Careful)
    assert CliRunner().invoke(app, command).exit_code == 3
