"""Running eager and the plan from one seed, and comparing them only if they drew the same random numbers."""

from collections.abc import Callable

from compile_explorer.torch_private.measuring.precision import Precision
from compile_explorer.worker.stepping.comparing import Comparer, Finding, Incomparable, RunEager, Seen
from compile_explorer.worker.stepping.pairing import Pairing
from compile_explorer.workloads.environment import main_dtype
from compile_explorer.workloads.randomness import can_seed, generator_states, seed_step

_UNSEEDED = (
    "The step draws random numbers, and an explorer in your own process does not seed your generators. "
    "Use the worker, or ce.measure."
)


class OtherDraws(Incomparable):
    def __init__(self) -> None:
        super().__init__(
            "The backend draws other random numbers than eager. To compare the rest, set dropout to zero."
        )


def compare_runs(
    pairing: Pairing,
    run: RunEager,
    seed: int,
    rtol: float | None,
    has_own_draws: Callable[[], bool] | None = None,
    run_plan: Callable[[], Seen] | None = None,
) -> tuple[Finding, bool]:
    """`run` sets `seed` itself. Also gives whether it draws random numbers."""
    steps, device = pairing.steps, pairing.steps.subject.device

    def run_eager(precision: Precision | None) -> Seen:
        with pairing.eager():
            return run(precision)

    seed_step(seed, device)
    undrawn, expected = generator_states(device), run_eager(None)
    drawn, compilations = generator_states(device), pairing.compilations()
    has_drawn, run_plan = drawn != undrawn, run_plan or (lambda: run(None))
    actual = run_plan()
    if has_drawn and pairing.compilations() != compilations:  # A backend may draw while it compiles.
        del actual
        actual = run_plan()
    ours = generator_states(device)

    comparer = Comparer(expected, actual, (steps.autocast, main_dtype(steps.model)), rtol)
    if has_drawn and comparer.has_suspects:
        if not can_seed():
            raise Incomparable(_UNSEEDED)
        # A plan that draws nothing has lost its dropout. One that ends where eager does may do so by chance.
        is_thunder = any(status.backend == "thunder" for status in pairing.statuses())
        if ours != undrawn and (ours != drawn or is_thunder or (has_own_draws and has_own_draws())):
            raise OtherDraws
    return comparer.finding(run_eager), has_drawn
