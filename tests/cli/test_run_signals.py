"""Signals reach a script alike under `compile-explorer run` and under Python."""

import signal
import sys
import textwrap

import pytest

from tests.forked import run_script

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")]
START = """
import asyncio, ctypes, multiprocessing, os, signal, subprocess, sys, threading, time, torch
from signal import SIGTERM

def say(*things):
    with open("said", "a") as file:
        print(*things, file=file)

def send_soon():
    subprocess.Popen(["sh", "-c", f"sleep 0.3; kill {os.getpid()}"])

say("started")
torch.nn.Linear(2, 2)(torch.ones(2))
"""
UNDER_RUN = """
import sys
from compile_explorer.cli.main import main
sys.argv[1:] = ["run", "--report", "run.html", "train.py"]
main()
"""
SCRIPTS = {
    "what it sees": """
        say([signal.getsignal(number) for number in sorted(signal.valid_signals())])
        say(signal.pthread_sigmask(signal.SIG_BLOCK, []), signal.set_wakeup_fd(-1), threading.active_count())
        say(repr(signal.signal(SIGTERM, signal.SIG_IGN)), repr(signal.getsignal(SIGTERM)))
        signal.raise_signal(SIGTERM)
        say(subprocess.run(["sh", "-c", "kill $$"]).returncode)
        say(repr(signal.signal(SIGTERM, signal.SIG_DFL)), repr(signal.getsignal(SIGTERM)))
        say(subprocess.run(["sh", "-c", "kill $$"]).returncode)
        try:
            os.wait()
        except ChildProcessError:
            say("no children")
    """,
    "a chained handler": """
        def handler(*arguments):
            callable(previous) and previous(*arguments)
            say("checkpoint")
        previous = signal.signal(SIGTERM, handler)
        os.kill(os.getpid(), SIGTERM)
        sys.exit(5)
    """,
    "a handler that ends with the default action": """
        def handler(number, frame):
            say("checkpoint")
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
            say("too late")
        signal.signal(SIGTERM, handler)
        os.kill(os.getpid(), SIGTERM)
    """,
    "asyncio": """
        async def serve():
            loop, stop = asyncio.get_running_loop(), asyncio.Event()
            loop.add_signal_handler(SIGTERM, stop.set)
            os.kill(os.getpid(), SIGTERM)
            await stop.wait()
            say("checkpoint")
        asyncio.run(serve())
        os.kill(os.getpid(), SIGTERM)
        say("too late")
    """,
    "forked children": """
        multiprocessing.current_process().daemon = False
        for wait_s in (0, 0, 0, 0.3):
            child = multiprocessing.get_context("fork").Process(target=sum, args=(range(10**10),))
            child.start(), time.sleep(wait_s), child.terminate(), child.join(10)
            say(child.exitcode)
            child.kill()
    """,
    "a main thread that waits in C, as in a collective": """
        send_soon()
        mutex, libc = ctypes.create_string_buffer(128), ctypes.CDLL(None)
        libc.pthread_mutex_init(mutex, None), libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)
    """,
    "an exit handler": """
        import atexit
        atexit.register(lambda: (os.kill(os.getpid(), SIGTERM), say("too late")))
    """,
}


def outcome(folder, source, first="train.py"):
    folder.mkdir()
    (folder / "train.py").write_text(START + textwrap.dedent(source))
    (folder / "under_run.py").write_text(UNDER_RUN)
    return run_script(folder / first), (folder / "said").read_text()


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_behaves_alike_and_the_report_is_written(name, tmp_path):
    plain = outcome(tmp_path / "plain", SCRIPTS[name])
    assert plain[0] in (0, 5, -signal.SIGTERM)
    assert outcome(tmp_path / "run", SCRIPTS[name], "under_run.py") == plain
    page = (tmp_path / "run" / "run.html").read_text()
    assert "1 step" in page
    assert ("SIGTERM" in page) == (plain[0] == -signal.SIGTERM and name != "an exit handler")


def test_sigterm_ends_a_script_that_never_releases_the_gil(tmp_path):
    source = "send_soon(), sum(range(10**10)), say('too late')"
    assert outcome(tmp_path / "run", source, "under_run.py") == (-signal.SIGKILL, "started\n")
