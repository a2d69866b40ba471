"""DDP and FSDP2 in two gloo processes. Run as a program, this file is one of them."""

import json
import logging.handlers
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed

import compile_explorer as ce
from tests.models import CountingBackend, build, tokens
from tests.runtime.blocks import rows, stack, states

CASES = [f"{wrapper} {when}" for wrapper in ("ddp", "fsdp2") for when in ("before", "after")]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.runtime.test_distributed", str(folder)]
    processes = [subprocess.Popen([*command, str(rank)], cwd=Path(__file__).parents[2]) for rank in (0, 1)]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_one_graph_and_eagers_gradients_with_the_plan_applied_before_or_after_wrapping(ranks, case):
    for rank in ranks:
        assert rank[case].pop("difference") < 1e-6
        assert rank[case] == {"graphs": 1, "calls": 6, "states": {"compiled": 1, "reused": 2}}


def test_the_whole_model_compiles_under_ddp(ranks):
    assert ranks[0]["ddp whole"]["difference"] < 1e-6
    assert ranks[0]["ddp whole"]["graphs"] > 1  # One for each bucket, so that communication overlaps.
    assert ranks[0]["ddp whole"]["states"] == {"compiled": 1}


def test_fullgraph_around_a_sharded_child_is_refused(ranks):
    assert "model.layers.0" in ranks[0]["refusal"]


def test_a_failure_is_logged_on_rank_0_and_known_on_every_rank(ranks):
    assert [rank["logged"] for rank in ranks] == [1, 0]
    assert [rank["failed"] for rank in ranks] == [{"fell_back": 3}] * 2


def wrapped(model, wrapper):
    if wrapper == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    from torch.distributed.fsdp import fully_shard

    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def gradients(model):
    for _ in range(2):
        batch = tokens(8 + distributed.get_rank())
        model(input_ids=batch, labels=batch, use_cache=True).loss.backward()
    return torch.cat([getattr(p.grad, "full_tensor", p.grad.clone)().flatten() for p in model.parameters()])


def llama():
    """Wide enough to fill several of DDP's buckets."""
    return build("llama", num_hidden_layers=3, intermediate_size=2048).train()


def train(wrapper, when):
    model, backend = llama(), CountingBackend("aot_eager")
    plan = ce.Plan().compile(
        "@root" if when == "whole" else "model.layers.*", backend=backend, fullgraph=when != "whole"
    )
    applied = ce.apply(model, plan) if when == "before" else None
    model = wrapped(model, wrapper)
    applied = applied or ce.apply(model, plan)
    difference = (gradients(model) - gradients(wrapped(llama(), wrapper))).abs().max().item()
    return {
        "difference": difference,
        "graphs": len(backend.graphs),
        "calls": backend.calls,
        "states": states(applied),
    }


def run_rank(folder, rank):
    torch.set_num_threads(1)
    if sys.platform != "win32":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = (folder / "store").as_uri()
    distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    report = {case: train(*case.split()) for case in [*CASES, "ddp whole"]}
    with pytest.raises(ce.ExplorerError) as refusal:
        ce.apply(wrapped(llama(), "fsdp2"), ce.Plan.full(backend="eager", fullgraph=True))
    log = logging.handlers.BufferingHandler(capacity=100)
    logging.getLogger("compile_explorer").addHandler(log)
    model = stack()
    applied = ce.apply(model, ce.Plan.regional(backend=lambda graph, inputs: 1 / 0))
    model(rows())
    report |= {"refusal": str(refusal.value), "logged": len(log.buffer), "failed": states(applied)}
    (folder / f"{rank}.json").write_text(json.dumps(report))
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), int(sys.argv[2]))
