"""The `compile-explorer` command. Each subcommand turns its options into a call of the library."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import compile_explorer as ce
from compile_explorer.cli import diagnoses, running
from compile_explorer.cli import options as o
from compile_explorer.cli.answers import Answer, Exit, answering, as_data
from compile_explorer.cli.doctor import run_checks
from compile_explorer.cli.kernel_listing import kernels
from compile_explorer.cli.models import load_structure
from compile_explorer.cli.timing import compare, measure, profile, tune
from compile_explorer.cli.tree_listing import matches_document, tree_data, tree_document
from compile_explorer.errors import SelectorError
from compile_explorer.present.document import Table
from compile_explorer.present.wording import one_line
from compile_explorer.sessions.progress import shown_progress
from compile_explorer.structure.tree import ModuleTree
from compile_explorer.trials import nsys
from compile_explorer.worker.jobs.replay_job import REPEATS
from compile_explorer.workloads.named.quantisation import missing_quantisation

app = typer.Typer(
    help="Which parts of a model should be compiled, with what, and is it worth it?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"compile-explorer {ce.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> None:
    # On Windows a redirected stream has a code page that lacks signs such as → and ….
    if sys.argv[1:2] != ["run"]:
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        app(prog_name="compile-explorer")
    except running.Interrupted:
        sys.excepthook = lambda *printed_already: None
        raise KeyboardInterrupt from None


def tree(
    model: o.Model,
    select: Annotated[str | None, typer.Option(help="List what this selector matches.")] = None,
    depth: Annotated[int, typer.Option(min=0, help="How many levels to draw.")] = 4,
    as_json: o.Json = False,
) -> Answer:
    """Show the model's modules and repeated blocks. No weights are downloaded."""
    module = load_structure(model)
    modules, paths = ModuleTree(module), None if select is None else ce.select(module, select)
    if method := missing_quantisation(module):
        print(f"warning: Plain layers are shown in place of quantised ones ({method}).", file=sys.stderr)
    if paths == []:
        raise SelectorError(f"The selector {select!r} matches nothing. Leave it out to see the tree.")
    shown = matches_document(modules, paths) if paths else tree_document(modules, depth)
    return Answer(shown, tree_data(modules, paths))


def doctor(as_json: o.Json = False) -> Answer:
    """Check the compiler, CUDA, Triton, Thunder, ONNX Runtime and the widget's front end."""
    checks = run_checks()
    rows: list[tuple[str, str, str]] = []
    for check in checks:
        rows += [(check.state, check.name, one_line(check.detail))]
        rows += [("", "", f"Remedy: {check.remedy}")] if check.remedy else []
    code = Exit.UNFIT if any(check.state == "problem" for check in checks) else Exit.OK
    return Answer([Table((), rows)], {"checks": list(map(as_data, checks))}, code)


def replay(folder: Path, as_json: o.Json = False) -> Answer:
    """Run the steps that an nsys command records. It unpickles the folder, so use only your own."""
    with shown_progress(False) as show:
        regions = nsys.replay(folder, show)
    compiled = sum(status.ran_compiled for status in regions.values())
    text = f"Ran {REPEATS} steps on each batch; {compiled} of {len(regions)} regions ran compiled."
    data = {"regions": {path: as_data(status) for path, status in regions.items()}}
    return Answer(text, data, Exit.UNFIT if regions and not compiled else Exit.OK)


_ANSWERING = (
    tree,
    measure,
    compare,
    tune,
    profile,
    kernels,
    diagnoses.check,
    diagnoses.diff,
    diagnoses.blame,
    doctor,
)
for _command in _ANSWERING:
    app.command()(answering(o.with_groups(_command)))
app.command(hidden=True)(answering(replay))
app.command(context_settings=running.SETTINGS)(o.with_groups(running.run))
