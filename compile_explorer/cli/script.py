"""Running a script or module in this process, as `python` would."""

import os
import runpy
import sys
import threading
from importlib.util import find_spec
from pathlib import Path
from types import TracebackType

from compile_explorer.errors import FileError

_OURS = (__file__, runpy.__file__, "<frozen runpy>")


def prepare(target: str, is_module: bool, arguments: list[str]) -> None:
    if not (is_module or Path(target).exists()):
        raise FileError(f"There is no script {target}. Check the path, or use -m for a module.")
    if not sys.flags.safe_path:
        sys.path[0] = str(Path.cwd() if is_module else Path(target).resolve().parent)
    # Looking for a dotted name would import its package, which is the program's to do.
    if is_module and not (target.partition(".")[0] and find_spec(target.partition(".")[0])):
        raise FileError(f"There is no module {target!r} in this folder or among those installed.")
    sys.argv[:] = [target, *arguments]


def run(target: str, is_module: bool) -> BaseException | None:
    """Gives what ended it early. A traceback has been printed by then, and its threads have ended."""
    ending: BaseException | None = None
    try:
        if is_module:
            runpy._run_module_as_main(target)  # type: ignore[attr-defined]
        else:
            _run_file(target)
    except SystemExit as asked:
        ending = asked
    except BaseException as error:  # noqa: BLE001 - it is printed, and decides the exit code
        ending = error.with_traceback(_from_script(error.__traceback__))
        sys.excepthook(type(error), error, error.__traceback__)
    try:
        threading._shutdown()  # type: ignore[attr-defined]
    except KeyboardInterrupt as interrupt:
        ending = ending or interrupt
    return ending


def become_main() -> None:
    """The program gets a `__main__` of its own that lasts, for pickles, spawned children and exit handlers."""
    sys.modules["__compile_explorer_main__"] = sys.modules["__main__"]
    sys.modules["__main__"] = type(sys)("__main__")


def _run_file(target: str) -> None:
    if Path(target).suffix in (".zip", ".pyc", ".pyz") or Path(target).is_dir():
        runpy.run_path(target, run_name="__main__")
        return
    file, names = os.path.abspath(target), vars(sys.modules["__main__"])  # noqa: PTH100  As Python does.
    names.update(__file__=file, __cached__=None)
    exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), names)


def _from_script(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and traceback.tb_frame.f_code.co_filename in _OURS:
        traceback = traceback.tb_next
    return traceback
