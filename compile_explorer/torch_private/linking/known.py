"""What a block's trace may do and read if another block is to get a copy of it.

Anything that is not listed here, such as what a later torch adds, makes each block get a trace of its own.
Classes are listed by name, since each version of torch has only some of them.
"""

from collections.abc import Sized
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from compile_explorer.torch_private.linking.values import Variable


def _names(text: str, suffix: str = "") -> frozenset[str]:
    return frozenset(name + suffix for name in text.split())


# They hold nothing that changes, or change only through Dynamo's record of side effects. So do their subclasses.
_VALUES = _names(
    """Constant ConstantLike Enum TorchVersion Typing Null Deleted Unknown StringFormat Object SymNode
    Slice BaseList ConstDict MappingProxy DictView BaseSet Set Cell NewGlobal Super PythonModule Exception Traceback
    UserDefinedClass UserDefinedObject AutogradFunction AutogradFunctionContext WeakRef
    BaseUserFunction WrapperUserFunction FunctoolsPartial PolyfilledFunction SkipFunction Lambda GetAttr CallMethod
    Type BaseBuiltin Builtin BuiltinMethod BoundBuiltinMethod Itertools TorchInGraphFunction TorchCtxManagerClass
    Descriptor WrapperDescriptor MethodWrapper MethodDescriptor ClassMethodDescriptor MemberDescriptor
    GetSetDescriptor StaticMethod ClassMethod Property TupleGetter IgnoredFunction LoggingLogger Comptime
    WithEnterFunction WithExitFunction GradMode AutocastMode NullContext SDPAKernel ProfilerContext
    VmapIncrementNestingCtxManager DisabledSavedTensorsHooks FunctorchHigherOrder AssociativeScanHigherOrder
    CheckpointHigherOrder CondHigherOrder FlexAttentionHigherOrder AutogradFunctionApply TritonKernel""",
    "Variable",
)
# They advance without that record, which does no harm if the block has made them.
_ITERATORS = _names("Iterator BaseListIterator LocalGeneratorObject", "Variable")

_GUARDS = _names(
    """TYPE_MATCH ID_MATCH CLASS_MATCH MODULE_MATCH FUNCTION_MATCH CLOSURE_MATCH BUILTIN_MATCH NN_MODULE
    CONSTANT_MATCH CONSTANT_SUBCLASS_MATCH EQUALS_MATCH BOOL_MATCH NONE_MATCH NOT_NONE_MATCH TENSOR_MATCH
    HASATTR NOT_PRESENT_IN_GENERIC_DICT SEQUENCE_LENGTH DUPLICATE_INPUT WEAKREF_ALIVE EMPTY_NN_MODULE_HOOKS_DICT
    DICT_CONTAINS DICT_NOT_CONTAINS DICT_KEYS_MATCH DICT_VERSION MAPPING_KEYS_CHECK SET_CONTAINS SET_NOT_CONTAINS
    same_objects same_attribute_names same_origin"""
)

# Of Dynamo's `OutputGraph` and `SideEffects`. The writes to objects are followed one by one, and the rest are the
# graph's inputs, names and caches.
_RECORDS = _names(
    """side_effects id_to_variable keepalive store_attr_mutations attr_mutation_kinds mutation_user_stacks
    mutated_sources deferred_attr_mutations ignore_mutation_on_these_variables _has_existing_dict_mutation
    input_source_to_var input_source_to_sizes_strides tracked_fakes tracked_fakes_id_to_source unspec_variable_map
    guard_on_key_order guarded_mro_absent_keys variable_tracker_cache mro_source_cache attr_source_cache
    signature_cache import_sources installed_globals global_scope cleanups cleanup_hooks frame_state timestamp
    traced_code source_to_user_stacks used_inlined_inbuilt_modules_names param_name_to_source
    dynamo_flat_name_to_original_fqn compliant_custom_ops non_compliant_ops has_user_defined_allowed_in_graph
    _last_checked_input_versions _input_mutation_streams"""
)

_HIGHER_ORDER_OPERATORS = _names(
    """tag_activation_checkpoint autograd_function_apply cond associative_scan flex_attention
    triton_kernel_wrapper_mutation"""
)

# What a copy compares of two tensors, or what only makes a node.
_TENSOR_PROPERTIES = _names(
    """shape ndim dtype device layout requires_grad is_cuda is_cpu is_meta is_mps is_xpu is_nested is_sparse
    is_quantized itemsize T mT H mH real imag data __class__"""
)
_METHODS_ON_STORAGE = _names("storage_offset untyped_storage storage data_ptr is_set_to is_inference")


@cache
def _derives(kind: type, names: frozenset[str]) -> bool:
    return any(base.__name__ in names for base in kind.__mro__)


def is_value(variable: Variable) -> bool:
    """Subclasses of `TensorVariable` stand for arrays, numbers and tensor subclasses."""
    kind: Any = type(variable)
    return kind.__name__ == "TensorVariable" or _derives(kind, _VALUES)


def is_iterator(variable: Variable) -> bool:
    kind: Any = type(variable)
    return _derives(kind, _ITERATORS)


def is_guard(guard: Any) -> bool:
    return guard.inner_create_fn().__name__ in _GUARDS


def is_node(node: fx.Node) -> bool:
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return node.target.name() in _HIGHER_ORDER_OPERATORS
    return node.op in ("call_function", "call_method", "get_attr")


def is_tensor_attribute(name: str) -> bool:
    is_method = callable(getattr(Tensor, name, None)) and not name.startswith("_")
    return name in _TENSOR_PROPERTIES or (is_method and name not in _METHODS_ON_STORAGE)


def other_records(output: Any) -> dict[str, Any]:
    """The state of Dynamo's trace that a block must leave as it is, since a copy would not repeat the change."""
    records = {**vars(output), **vars(output.side_effects), "debug_locals": output.root_tx.debug_locals}
    return {name: _summary(value) for name, value in records.items() if name not in _RECORDS}


def _summary(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    return len(value) if issubclass(type(value), Sized) else id(value)
