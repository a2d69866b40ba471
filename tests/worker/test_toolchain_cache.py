"""Workers share the toolchain's own files, and nothing that a trial compiles."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from torch._inductor import config, cpp_builder
from torch._inductor.cpu_vec_isa import VecAVX2, VecISA

import compile_explorer as ce
from compile_explorer.sessions.session import Session
from compile_explorer.torch_private.measuring.toolchain_files import toolchain_files_from
from compile_explorer.worker.jobs.measure_job import MeasureJob
from compile_explorer.worker.stepping import toolchain_cache
from compile_explorer.worker.stepping.toolchain_cache import ToolchainCache
from tests.toys import stack_workload


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def cache(folder):
    return ToolchainCache(folder, pytest.fail)


@pytest.fixture
def built(tmp_path):
    (tmp_path / "built").write_bytes(b"header" * 1000)
    return tmp_path / "built"


def test_a_file_comes_back_under_its_own_key_alone(cache, built, tmp_path):
    cache.keep("one", built)
    assert not cache.fetch("other", tmp_path / "copy")
    assert cache.fetch("one", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == built.read_bytes()


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b"x" + b[1:]])
def test_a_damaged_file_is_never_used_and_is_replaced(damage, cache, folder, built, tmp_path):
    cache.keep("key", built)
    [entry] = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert not cache.fetch("key", tmp_path / "copy")
    assert set(tmp_path.iterdir()) == {folder, built}
    cache.keep("key", built)
    assert cache.fetch("key", tmp_path / "copy")


def test_writers_and_readers_at_once_see_whole_files(folder, tmp_path):
    def work(number):
        cache, mine = ToolchainCache(folder, pytest.fail), tmp_path / str(number)
        mine.write_bytes(bytes([number]) * 2**21)
        cache.keep("key", mine)
        mine.unlink()
        assert cache.fetch("key", mine)
        return len(content := mine.read_bytes()), len(set(content))

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(work, range(8))) == {(2**21, 1)}
    assert not list(folder.glob("*.draft"))


def test_past_its_size_the_least_recently_used_files_go(cache, folder, built, tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain_cache, "MAX_BYTES", 2 * built.stat().st_size)
    for key in ("used", "idle"):
        cache.keep(key, built)
    for entry in folder.iterdir():
        os.utime(entry, (0, 0))
    cache.fetch("used", tmp_path / "copy")
    cache.keep("new", built)
    assert [cache.fetch(key, tmp_path / "copy") for key in ("used", "idle", "new")] == [True, False, True]


def test_a_folder_that_cannot_be_written_is_named(built, tmp_path):
    notices = []
    cache = ToolchainCache(built / "below a file", notices.append)
    cache.keep("key", built)
    assert not cache.fetch("key", tmp_path / "copy")
    assert "Set COMPILE_EXPLORER_CACHE_DIR" in notices[0]


def test_a_probe_is_repeated_after_a_failure_and_for_another_compiler_or_torch(cache, monkeypatch):
    def probes(works=True):
        ran = []
        with monkeypatch.context() as patch:
            patch.setattr(VecISA, "check_build", lambda self, code: ran.append(code) or works)
            with toolchain_files_from(cache):
                assert VecAVX2().check_build("code") is works
        return len(ran)

    assert [probes(False), probes(False), probes(), probes()] == [1, 1, 1, 0]
    monkeypatch.setattr(cpp_builder, "get_compiler_version_info", lambda command: "another")
    assert [probes(), probes()] == [1, 0]
    monkeypatch.setattr("torch.__version__", "another")
    assert [probes(), probes()] == [1, 0]


def test_jobs_that_overlap_leave_inductor_as_it_was(cache):
    before = cpp_builder.CppBuilder.build, VecISA.check_build
    first, second = toolchain_files_from(cache), toolchain_files_from(cache)
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        one.submit(first.__enter__).result()
        other.submit(second.__enter__).result()
        one.submit(first.__exit__, None, None, None).result()
        other.submit(second.__exit__, None, None, None).result()
    assert (cpp_builder.CppBuilder.build, VecISA.check_build) == before


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++ and a POSIX shell")
def test_a_second_worker_builds_no_toolchain_file_and_every_kernel_again(tmp_path, monkeypatch):
    log, compiler = tmp_path / "log", tmp_path / "g++"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> "{log}"\nexec "{shutil.which("g++")}" "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("COMPILE_EXPLORER_CACHE_DIR", str(tmp_path))

    def builds_of_a_new_worker():
        log.write_text("")
        with config.patch({"cpp.cxx": (str(compiler),)}), Session(stack_workload(), warm=False) as session:
            result = session.start(MeasureJob(ce.Plan.regional(backend="inductor"), 0, False)).wait()
        assert (result.matches_eager, result.notes) == (True, ())
        commands = [line.split() for line in log.read_text().splitlines()]
        made = [Path(words[words.index("-o") + 1]).name for words in commands if "-o" in words]
        kernels = sorted(name for name in made if name.endswith(".main.so"))
        return kernels, {Path(name).suffix for name in made if name not in kernels} & {".gch", ".so"}

    kernels, toolchain = builds_of_a_new_worker()
    assert kernels
    assert toolchain == {".gch", ".so"}
    assert builds_of_a_new_worker() == (kernels, set())
