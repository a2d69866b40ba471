"""Whether a frame that no graph fits may be compiled: the recompile limit, and what the user has told torch."""

from compile_explorer.runtime.calls import RegionCall
from compile_explorer.runtime.compiling.versions import Versions
from compile_explorer.runtime.freezing import FROZEN
from compile_explorer.runtime.ledger import ReachedLimit
from compile_explorer.runtime.status import Recompile
from compile_explorer.torch_private import modes
from compile_explorer.torch_private.dynamo import frames


def may_compile(frame: frames.Frame, call: RegionCall, versions: Versions) -> bool:
    """If not, the reason is left on `call`. Raises `RecompileError` if the user has forbidden recompiles."""
    region, known, stance = call.region, versions.of(frame.code), modes.stance()
    if not known and not frame.has_tensors:
        return True  # Dynamo skips it without tracing.
    if region.context.freezes:
        raise _error(FROZEN, frame, call, versions)
    if stance in ("fail_on_recompile", "skip_guard_eval_unsafe"):
        raise _error(f"torch.compiler.set_stance has set {stance!r}", frame, call, versions)
    if known and frames.is_set("error_on_recompile"):
        raise _error("torch._dynamo.config.error_on_recompile is set", frame, call, versions)
    if call.forward:
        # A checkpoint's recomputation ignores the limit: without its forward's graph, gradients would be wrong.
        is_repeated = any(version.graph is call.graph_to_repeat for version in known if version.graph)
        return is_repeated or not call.forward.is_cut_short
    if stance == "eager_on_recompile" or (stance.endswith("eager_then_compile") and not region.ledger.calls):
        call.why_eager = f"torch.compiler.set_stance({stance!r}) is in force."
    elif region.spent >= region.settings.recompile_limit:
        if frames.is_set("fail_on_recompile_limit_hit"):
            setting = "torch._dynamo.config.fail_on_recompile_limit_hit is set"
            raise _error(f"it is at its recompile_limit and {setting}", frame, call, versions)
        # Finding the failed guard can take longer than the eager call, so it is found anew only to raise.
        limit = region.ledger.limit if region.settings.on_error == "fallback" else None
        call.refusal = limit or _limit(frame, call, versions)
    return not call.is_cut_short


def _limit(frame: frames.Frame, call: RegionCall, versions: Versions) -> ReachedLimit:
    limit, guard = call.region.settings.recompile_limit, versions.why_none_fits(frame, call)
    reason = f"It reached its recompile_limit of {limit}, and would compile again because {_because(guard)}."
    return ReachedLimit(reason, guard)


def _error(ban: str, frame: frames.Frame, call: RegionCall, versions: Versions) -> frames.RecompileError:
    cause = _because(versions.why_none_fits(frame, call))
    return frames.RecompileError(f"{call.region.name} would recompile because {cause}, but {ban}.")


def _because(guard: Recompile | None) -> str:
    return f"{guard.cause} (guard: {guard.guard})" if guard else "the call reaches code that has no graph yet"
