from typer.testing import CliRunner

import compile_explorer as ce
from compile_explorer.cli.main import app


def test_the_command_prints_the_packages_version():
    finished = CliRunner().invoke(app, ["--version"])
    assert (finished.exit_code, finished.output) == (0, f"compile-explorer {ce.__version__}\n")
