"""What test_ray.py runs. The two GPUs are Ray's bookkeeping, so it works on a machine without any."""

import json
import sys
from pathlib import Path

import ray

import compile_explorer as ce
from tests.planted import backend, crashing, waiting_workload


def observe(home):
    plans = {"regional": ce.Plan.regional(backend="eager"), "full": ce.Plan.full(backend="eager")}
    compared = ce.compare(
        ce.Workload(str(home / "llama")), plans, executor="ray", sampling_s=0, warm_compile=False
    )
    quick = backend("quick")
    candidates = [{"backend": each} for each in (crashing, backend("slow", step_s=0.005), quick)]
    tuned = ce.tune(waiting_workload(), 10**7, 600, candidates=candidates, executor="ray")
    return {
        "addresses": [node["NodeManagerAddress"] for node in ray.nodes()],
        "compared": {
            name: {
                "place": result.notes[-1],
                "states": [status.state for status in result.regions.values()],
                "matches": result.matches_eager,
                "pairs": len(result.samples),
            }
            for name, result in compared.items()
        },
        "winner": tuned.name,
        "winner_has_the_callers_backend": [rule.settings.backend for rule in tuned.plan.rules] == [quick],
        "failures": tuned.failures,
        "free_gpus": ray.available_resources().get("GPU"),
    }


if __name__ == "__main__":
    home, sockets = sys.argv[1:]
    with ray.init(
        "local", num_cpus=1, num_gpus=2, include_dashboard=False, object_store_memory=2**27, _temp_dir=sockets
    ):
        Path(home, "seen.json").write_text(json.dumps(observe(Path(home))))
