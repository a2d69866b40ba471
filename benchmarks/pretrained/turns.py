"""One case: each contender gets a process, they compile one after another, and then they take turns."""

import multiprocessing
import random
import resource
import time
import traceback
from multiprocessing.connection import Connection
from statistics import median, quantiles
from typing import Any

import torch
from torch import Tensor
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.utils import fresh_cache

import compile_explorer as ce
from benchmarks.outputs import is_close
from benchmarks.pretrained.cases import Case
from benchmarks.pretrained.contenders import CONTENDERS, Entry, Step

Figures = dict[str, Any]
FEWEST_ROUNDS, _ROUNDS_S = 9, 40
_SETTLING_S, _TURN_S = 0.1, 0.2
"""The threads of the process before may still spin, and the caches hold its weights."""


def run(case: Case, batch: int, names: list[str], threads: int) -> dict[str, Figures]:
    """The caller has used one thread so far, since OpenMP's do not survive a fork."""
    inputs, found, lines = case.inputs(batch), dict[str, Figures](), dict[str, Connection]()
    expected, forking = case.step(case.model(), inputs), multiprocessing.get_context("fork")
    for name in dict.fromkeys(["eager", *names]):
        line, far_end = forking.Pipe()
        forking.Process(target=_serve, args=(far_end, name, case, inputs, expected, threads)).start()
        far_end.close()
        found[name] = line.recv()
        print(case.title, batch, name, found[name], flush=True)
        if "error" not in found[name]:
            lines[name] = line
    times_ms, order = {name: list[float]() for name in lines}, random.Random(0)
    began = time.perf_counter()
    while len(times_ms["eager"]) < FEWEST_ROUNDS or time.perf_counter() - began < _ROUNDS_S:
        for name in order.sample(list(lines), len(lines)):
            lines[name].send(True)
            times_ms[name].append(lines[name].recv())
    for name, line in lines.items():
        line.send(False)
        found[name]["page_faults"] = line.recv()
        ratios = [eager / own for eager, own in zip(times_ms["eager"], times_ms[name], strict=True)]
        found[name] |= {
            "step_ms": median(times_ms[name]),
            "speedup": median(times_ms["eager"]) / median(times_ms[name]),
            "quartiles": quantiles(ratios)[::2],
        }
    for child in multiprocessing.active_children():
        child.join()
    return found


def _serve(line: Connection, name: str, case: Case, inputs: Any, expected: Tensor, threads: int) -> None:
    torch.set_num_threads(threads)
    AsyncCompile.pool.cache_clear()  # Its threads stayed in the parent.
    entry = Entry(case, case.model(), inputs)
    with fresh_cache():
        try:
            start = time.perf_counter()
            step = CONTENDERS[name][1](entry)
            outputs = [step()]
            first_call_s = time.perf_counter() - start
            outputs.append(step())
        except Exception as error:  # noqa: BLE001 - it is shown as this contender's result
            traceback.print_exc()
            line.send({"error": f"{type(error).__name__}: {error}".splitlines()[0][:160]})
            return
        figures = {
            "first_call_s": first_call_s,
            "is_equal": all(is_close(o, expected, 1e-3) for o in outputs),
        }
        if applied := ce.applied_to(entry.model):
            statuses = applied.status().values()
            problems = (s.not_linked or ("" if s.ran_compiled else s.reason or s.state) for s in statuses)
            figures |= {"problem": next(filter(None, problems), ""), "copy_bytes": applied.weight_copy_bytes}
        line.send(figures | {"pick": entry.pick} if entry.pick else figures)
        while line.recv():
            line.send(_turn_ms(step))
        # By the luck of its heap, a process may give memory back in each step, which costs up to a quarter.
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        step()
        line.send(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)


def _turn_ms(step: Step) -> float:
    began, times_ms = time.perf_counter(), []
    while not times_ms or time.perf_counter() - began < _SETTLING_S + _TURN_S:
        start = time.perf_counter()
        step()
        # A long step is its own settling.
        if start - began >= _SETTLING_S or time.perf_counter() - start > _SETTLING_S + _TURN_S:
            times_ms.append((time.perf_counter() - start) * 1000)
    return median(times_ms)
