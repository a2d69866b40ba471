"""`executor="ray"`: one session for each GPU of a Ray cluster, or for each machine if the workload is on the CPU."""

import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from compile_explorer.errors import Cancelled, ExplorerError, TrialError
from compile_explorer.protocol.context import Job, Outcome
from compile_explorer.protocol.failures import explained
from compile_explorer.protocol.limits import require_seconds
from compile_explorer.protocol.torch_settings import TorchSettings
from compile_explorer.protocol.transfer import JobPickler
from compile_explorer.results.events import Progress
from compile_explorer.sessions.pool import Listener
from compile_explorer.sessions.ray_actor import DeviceActor
from compile_explorer.sessions.run import Run
from compile_explorer.sessions.session import write_with_patches
from compile_explorer.sessions.worker_process import search_path
from compile_explorer.workloads.subject import device_of
from compile_explorer.workloads.workload import Workload

T = TypeVar("T")
_POLL_S = 0.2
_PATIENCE_S = 5.0


def import_ray() -> Any:
    if find_spec("ray") is None:
        raise TrialError("Ray is not installed. Install it with: pip install ray")
    import ray

    return ray


@contextmanager
def ray_sessions(workload: Workload, time_limit_s: float) -> Iterator[list["RaySession"]]:
    ray = import_ray()
    if not ray.is_initialized():
        raise TrialError(
            'executor="ray" uses the cluster that this process is connected to. Call ray.init() first for '
            "this machine's devices, or ray.init(address=...) for a cluster's."
        )
    require_seconds("time_limit_s", time_limit_s)
    placements = _placements(ray, workload)
    with tempfile.TemporaryDirectory(prefix="compile-explorer-") as folder:
        file = Path(folder, "workload.pt")
        write_with_patches(workload, file)
        arguments = ray.put(file.read_bytes()), search_path(), time_limit_s
    with ExitStack() as stack:
        sessions = [RaySession(ray, placement, arguments) for placement in placements]
        for session in sessions:
            stack.callback(session.close)
        yield sessions


class RaySession:
    """Its actor starts with its first job, and again if it is lost."""

    def __init__(self, ray: Any, placement: dict[str, Any], arguments: tuple[Any, ...]) -> None:
        self._ray, self._arguments = ray, arguments
        self._actor_class = ray.remote(DeviceActor).options(num_cpus=0, **placement)
        self._actor: Any = None

    def start(self, job: Job[T], on_event: Listener | None = None) -> Run[T]:
        pickler = JobPickler(in_worker=False)
        message = pickler.dumps((job, TorchSettings.current()), *job.plans)
        run: Run[T] = Run(job, on_event, lambda plan: None)
        run.claim()
        threading.Thread(target=lambda: run.finish(self._outcome(run, pickler, message)), daemon=True).start()
        return run

    def close(self) -> None:
        actor, self._actor = self._actor, None
        if actor is not None:
            self._ray.wait([actor.close.remote()], timeout=_PATIENCE_S)
            self._ray.kill(actor)

    def _outcome(self, run: Run[Any], pickler: JobPickler, message: bytes) -> Outcome:
        try:
            if self._actor is None:
                run.emit(Progress("Waiting for a device from Ray"))
                self._actor = self._actor_class.remote(*self._arguments)
            actor = self._actor
            self._reply(actor.start.remote(message), run)
            while True:
                for event in pickler.loads(
                    self._reply(actor.poll.remote(run.mailbox.cancelled.is_set()), run)
                ):
                    if isinstance(event, Outcome):
                        return event
                    run.emit(event)
                time.sleep(_POLL_S)
        except Exception as error:  # noqa: BLE001  wait() raises it.
            actor, self._actor = self._actor, None
            if actor is not None and self._ray.is_initialized():
                self._ray.kill(actor)
            return Outcome(error=error if isinstance(error, ExplorerError) else explained(error))

    def _reply(self, reference: Any, run: Run[Any]) -> Any:
        """An actor may wait for its device for ever, and that must not hold a Cancel up."""
        while not self._ray.wait([reference], timeout=1.0)[0]:
            if run.mailbox.cancelled.is_set():
                raise Cancelled("The trial was cancelled.")
        return self._ray.get(reference)


def _placements(ray: Any, workload: Workload) -> list[dict[str, Any]]:
    total = int(ray.cluster_resources().get("GPU", 0))
    device = device_of(workload)
    # A model given by name goes on the cluster's GPUs even if this machine has none.
    is_free_to_move = isinstance(workload.model, str) and workload.device is None
    if not (total if is_free_to_move else device.type != "cpu"):
        strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        if not nodes:
            raise TrialError(
                "This Ray cluster has no machine with a CPU to give. Start one with num_cpus=1 or more."
            )
        return [{"scheduling_strategy": strategy(node["NodeID"], soft=False)} for node in nodes]
    # Ray takes a moment to learn that the GPUs of an earlier call are free again.
    deadline = time.monotonic() + _PATIENCE_S
    while (free := int(ray.available_resources().get("GPU", 0))) < total and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    if not free:
        raise TrialError(
            f'None of this Ray cluster\'s {total} GPUs is free. Free one, or use executor="local".'
        )
    return [{"num_gpus": 1}] * free
