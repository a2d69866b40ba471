"""Which of Dynamo's settings can hold for one region. Nothing here imports Dynamo unless a name is in doubt."""

from importlib import import_module

SWITCHES = (
    *("capture_scalar_outputs", "capture_dynamic_output_shape_ops", "capture_sparse_compute"),
    *("capture_profiler_record_function", "allow_rnn", "trace_numpy", "trace_autograd_ops"),
    *("enable_trace_contextlib", "enable_trace_unittest", "enable_trace_load_build_class"),
    *("nested_graph_breaks", "only_allow_pt2_compliant_ops"),
    *("rewrite_assert_with_torch_assert", "enable_dynamo_decompositions"),
    *("specialize_int", "specialize_float", "allow_unspec_int_on_nn_module", "allow_ignore_mark_dynamic"),
    *("assume_static_by_default", "automatic_dynamic_shapes", "automatic_dynamic_exclusion_guard"),
    *("force_parameter_static_shapes", "force_nn_module_property_static_shapes"),
    *("enable_cpp_symbolic_shape_guards", "verbose"),
)
VALUES: dict[str, tuple[bool | str, ...]] = {
    **dict.fromkeys(SWITCHES, (True, False)),
    "automatic_dynamic_shapes_mark_as": ("dynamic", "unbacked"),
}
"""What each takes. Dynamo reads these only while it traces, and none lets a stale graph run."""
SET_BY_DYNAMIC = ("assume_static_by_default", "automatic_dynamic_shapes")
LINKABLE = (
    *("capture_scalar_outputs", "capture_dynamic_output_shape_ops", "capture_sparse_compute"),
    *("allow_rnn", "trace_numpy", "only_allow_pt2_compliant_ops", "enable_dynamo_decompositions"),
    *("specialize_int", "allow_ignore_mark_dynamic", "verbose", *SET_BY_DYNAMIC),
)
"""Those under which one block's trace is known to stand for that of the next."""

_CAUSES = {
    "a region reports its own failures. Use on_error=": ("suppress_errors",),
    "a region counts its own recompiles. Use recompile_limit= and on_error=, or frozen()": (
        *("recompile_limit", "accumulated_recompile_limit", "cache_size_limit"),
        *("accumulated_cache_size_limit", "fail_on_recompile_limit_hit", "fail_on_cache_limit_hit"),
        "error_on_recompile",
    ),
    "the region would claim to be compiled. Use plan.eager(selector)": ("disable",),
    "without those checks a graph may run where it no longer gives eager's result": (
        *("skip_nnmodule_hook_guards", "skip_tensor_guards_with_matching_dict_tags", "skip_fsdp_guards"),
        *("skip_no_tensor_aliasing_guards_on_parameters", "skip_guards_on_constant_func_defaults"),
        *("guard_nn_modules", "guard_nn_modules_using_dict_tags", "use_recursive_dict_tags_for_guards"),
        *("assume_dunder_attributes_remain_unchanged", "do_not_emit_runtime_asserts"),
    ),
    "it can change what the model computes or does": (
        *("replay_side_effects", "enable_faithful_generator_behavior", "use_numpy_random_stream"),
        *("numpy_default_float", "numpy_default_complex", "numpy_default_int"),
        *("prefer_deferred_runtime_asserts_over_guards", "install_free_tensors", "prepare_freezing"),
    ),
    "the plan sets it for each graph": (
        *("allow_empty_graphs", "caching_precompile", "record_runtime_overhead"),
        *("invalidate_compile_context_weakrefs", "skip_fwd_side_effects_in_bwd_under_checkpoint"),
    ),
    "torch reads it outside a region's trace, so it cannot hold for one region. Set it in torch._dynamo.config": (
        *("compiled_autograd", "compiled_autograd_kwargs_override", "optimize_ddp", "wrap_top_frame"),
        *("enable_compiler_collectives", "dont_skip_tracing", "error_on_nested_fx_trace"),
    ),
    "it holds functions or classes, which a plan cannot carry. Set it in torch._dynamo.config": (
        *("reorderable_logging_functions", "ignore_logging_functions", "ignore_logger_methods"),
        "nontraceable_tensor_subclasses",
    ),
}


def why_refused(name: str) -> str | None:
    """For a name outside `VALUES`. None where Dynamo has no such setting."""
    if cause := next((cause for cause, names in _CAUSES.items() if name in names), None):
        return cause
    if exists(name):
        return "it is not known to hold for one region alone. Set it in torch._dynamo.config"
    return None


def exists(name: str) -> bool:
    return name in import_module("torch._dynamo.config")._config
