"""One call of one module, compiled and eager on the same inputs."""

import math
from contextlib import nullcontext
from itertools import chain

import torch
from torch import Tensor, nn

from compile_explorer.errors import ExplorerError
from compile_explorer.protocol.failures import ran_out_of_memory, summary
from compile_explorer.results.diagnoses.blame_report import Fault
from compile_explorer.torch_private.measuring.precision import InWiderType, Precision
from compile_explorer.worker.diagnosing.eager_calls import Recorded, alike_copy
from compile_explorer.worker.stepping.comparing import GRADIENT, Incomparable, Seen
from compile_explorer.worker.stepping.initial_state import restoring
from compile_explorer.worker.stepping.observing import named_arguments, named_outputs, without_nesting
from compile_explorer.worker.stepping.pairing import Pairing
from compile_explorer.worker.stepping.same_draws import compare_runs
from compile_explorer.worker.stepping.steps import Steps
from compile_explorer.workloads.inputs import describe_inputs, map_tensors
from compile_explorer.workloads.randomness import seed_step


class _PlanRaised(Exception):
    pass


def judge(
    pairing: Pairing, module: nn.Module, recorded: Recorded, rtol: float | None
) -> tuple[float, Fault | None]:
    """The relative error, and the fault if rounding does not explain it. It may raise `Incomparable`."""
    steps = pairing.steps

    def run(precision: Precision | None, failure: type[Exception] = Incomparable) -> Seen:
        try:
            with steps.around_step():
                return replay(module, recorded, steps, precision)
        except Exception as error:
            if precision or isinstance(error, ExplorerError) or ran_out_of_memory(error):
                raise
            why = "It cannot be called outside its model: " * (failure is Incomparable)
            raise failure(why + summary(error)) from error

    try:
        found, _ = compare_runs(pairing, run, 0, rtol, run_plan=lambda: run(None, _PlanRaised))
    except _PlanRaised as error:
        return math.inf, _fault(recorded, "the call", math.inf, f"it raises {error}, which eager does not")
    if not found.wrong:
        return found.error, None
    return found.error, _fault(recorded, found.wrong[0], found.first_error, found.detail)


def _fault(recorded: Recorded, tensor: str, error: float, detail: str) -> Fault:
    return Fault(
        where="backward" if tensor.startswith(GRADIENT) else "forward",
        tensor=tensor,
        error=error,
        call=recorded.number,
        inputs=describe_inputs(next(iter((*recorded.call.args, *recorded.call.kwargs.values())), None)),
        detail=detail,
    )


def replay(module: nn.Module, recorded: Recorded, steps: Steps, precision: Precision | None) -> Seen:
    """Its outputs, what it wrote to its arguments and to itself, and its gradients. The module is left as it was."""
    trained = [weight for weight in module.parameters() if weight.requires_grad and recorded.with_gradients]
    device, mode = steps.subject.device, precision.on if precision else nullcontext
    with restoring(module) as state:
        state.copy(module.buffers())
        state.copy(w for w in module.parameters() if not w.requires_grad and steps.state.is_written(w))
        state.mark()
        with state.widened(precision, also=trained), state.writes() as written:
            seed_step(0, device)
            with recorded.modes(device):
                sources = map_tensors(alike_copy, recorded.call)
                if isinstance(precision, InWiderType):
                    sources = map_tensors(precision.widened, sources)
                call = map_tensors(_writable, sources)
                with mode():
                    outputs = named_outputs(module.forward(*call.args, **call.kwargs))
            seen = {name: tensor.detach().clone() for name, tensor in outputs.items()}
            seen |= {name: tensor.detach() for name, tensor in named_arguments(call, "argument")}
            if ends := _ends(recorded, outputs):
                upstream = [_upstream(end, number) for number, end in enumerate(ends)]
                with mode():
                    torch.autograd.backward(ends, upstream)
                reached = chain(named_arguments(sources, "argument"), module.named_parameters())
                seen |= {GRADIENT + name: t.grad for name, t in reached if t.grad is not None}
        state.rewind()
    return without_nesting(seen | written)


def _ends(recorded: Recorded, outputs: Seen) -> list[Tensor]:
    """An output that the step's loss does not use gets no gradient here either, so neither do its weights."""
    return [
        tensor
        for name, tensor in outputs.items()
        if tensor.requires_grad and recorded.with_gradients and name in (recorded.used_outputs or outputs)
    ]


def _writable(tensor: Tensor) -> Tensor:
    """A block may write to its argument, which autograd forbids for a leaf."""
    if not tensor.requires_grad or not torch.is_grad_enabled():
        return tensor
    copy = tensor.clone()
    return copy if copy.layout is not torch.strided or copy.stride() == tensor.stride() else tensor


def _upstream(end: Tensor, seed: int) -> Tensor:
    """Random, since a gradient of ones vanishes in a norm, and the real one may be zero. Exact in every dtype."""
    generator = torch.Generator(end.device).manual_seed(seed)
    whole = torch.randint(-16, 17, end.shape, generator=generator, device=end.device, dtype=torch.int8)
    return whole.to(end.dtype).div_(64)
