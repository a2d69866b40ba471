"""Running a script in a process of its own, without waiting each time for torch and transformers to load."""

import atexit
import multiprocessing
import os
import runpy
import sys

_CAN_FORK = sys.platform == "linux"
_LIBRARIES = ["torch._inductor.compile_fx", "transformers.models.llama.modeling_llama"]


def run_script(path):
    """In its own folder. Gives the exit code, and shows what it wrote where that is not 0."""
    context = multiprocessing.get_context("forkserver" if _CAN_FORK else "spawn")
    if _CAN_FORK:
        context.set_forkserver_preload(_LIBRARIES)
    log = path.with_suffix(".log")
    process = context.Process(target=_run, args=(path, log))
    process.start()
    process.join()
    if process.exitcode:
        print(log.read_text(encoding="utf-8"))
    return process.exitcode


def _run(path, log):
    with log.open("wb") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    os.chdir(path.parent)
    try:
        runpy.run_path(str(path), run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # A child of multiprocessing leaves without them.
