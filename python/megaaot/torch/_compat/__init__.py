"""All that megaaot uses of PyTorch beyond its public interface.

Any release may rename or change a private name, so each is spelt here alone, under a plain one.
This file has the names, `patches` has what megaaot replaces in PyTorch, `dynamo` has the insides
of the compiler, which only a recording needs, `graphs` has what differs between releases in a
capture, and `release` has the version check. `ranks`, `fsdp`, `collectives` and `alone` have the
insides of torch.distributed.

Invariants:
- No other module of the adapter spells a private name of PyTorch, or patches it.
- Each entry has a case in tests/python/compat_cases.py, which fails when PyTorch changes it.
- Importing this works on any release, and imports no compiler.
- Where it can be, an entry is PyTorch's own object, so that a call costs nothing extra.
"""

import contextlib
import contextvars
import functools
import inspect
import os
import re
import sys
import types
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from megaaot.torch._compat.release import bind, find

HookTable = dict[int, Callable[..., Any]]


def _c(name: str) -> Any:
    return bind(f"torch._C:{name}")


# Switches and modes

_sdp_priority_order = _c("_get_sdp_priority_order")
_fp32_precision = _c("_get_fp32_precision_getter")


def _attention_order() -> object:
    """PyTorch starts with one default, and on some GPUs takes another at its first attention."""
    order = _sdp_priority_order()
    return "default" if order[:4] in ([1, 2, 0, 3], [3, 1, 2, 0]) else order


# How to read each setting that changes which kernels run, by its name in the key.
SWITCHES: dict[str, Callable[[], object]] = {
    "grad": torch.is_grad_enabled,
    "inference": torch.is_inference_mode_enabled,
    "default_dtype": torch.get_default_dtype,
    "default_tensor_device": _c("_get_default_device"),
    "autocast": functools.partial(torch.is_autocast_enabled, "cuda"),
    "autocast_dtype": functools.partial(torch.get_autocast_dtype, "cuda"),
    "host_autocast": functools.partial(torch.is_autocast_enabled, "cpu"),
    "host_autocast_dtype": functools.partial(torch.get_autocast_dtype, "cpu"),
    "autocast_cache": torch.is_autocast_cache_enabled,
    "matmul_fp32": functools.partial(_fp32_precision, "cuda", "matmul"),
    "conv_fp32": functools.partial(_fp32_precision, "cuda", "conv"),
    "rnn_fp32": functools.partial(_fp32_precision, "cuda", "rnn"),
    "fp16_reduction": _c("_get_cublas_allow_fp16_reduced_precision_reduction"),
    "bf16_reduction": _c("_get_cublas_allow_bf16_reduced_precision_reduction"),
    "fp16_accumulation": _c("_get_cublas_allow_fp16_accumulation"),
    "blas": _c("_get_blas_preferred_backend"),
    "linalg": _c("_get_linalg_preferred_backend"),
    "sm_carveout": _c("_get_sm_carveout_experimental"),
    "cudnn": _c("_get_cudnn_enabled"),
    "cudnn_benchmark": _c("_get_cudnn_benchmark"),
    "cudnn_deterministic": _c("_get_cudnn_deterministic"),
    "deterministic": _c("_get_deterministic_algorithms"),
    "deterministic_warn_only": _c("_get_deterministic_algorithms_warn_only"),
    "deterministic_fill": _c("_get_deterministic_fill_uninitialized_memory"),
    "flash_attention": _c("_get_flash_sdp_enabled"),
    "efficient_attention": _c("_get_mem_efficient_sdp_enabled"),
    "cudnn_attention": _c("_get_cudnn_sdp_enabled"),
    "math_attention": _c("_get_math_sdp_enabled"),
    "math_attention_reduction": _c("_get_math_sdp_allow_fp16_bf16_reduction"),
    "attention_order": _attention_order,
    "torch_function": _c("_get_torch_function_state"),
}

dispatch_mode_count: Callable[[], int] = _c("_len_torch_dispatch_stack")
_function_mode_count = _c("_len_torch_function_stack")
_function_mode_at, _dispatch_mode_at = _c("_get_function_stack_at"), _c("_get_dispatch_stack_at")
_no_function_modes, _no_dispatch_modes = _c("DisableTorchFunction"), _c("_DisableTorchDispatch")
_infra_mode, _FAKE = _c("_get_dispatch_mode"), _c("_TorchDispatchModeKey.FAKE")


def active_modes() -> list[Any]:
    """The function modes, and then the dispatch modes."""
    functions = map(_function_mode_at, range(_function_mode_count()))
    return [*functions, *map(_dispatch_mode_at, range(dispatch_mode_count()))]


def is_faking() -> bool:
    """Whether operators only work out shapes, as DTensor has them do to place their results."""
    return _infra_mode(_FAKE) is not None


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    with _no_function_modes(), _no_dispatch_modes():
        yield


# Autograd

# The innermost pair of saved-tensor hooks, or None.
saved_tensor_hooks: Callable[[], Any] = functools.partial(
    _c("_autograd._top_saved_tensors_default_hooks"), True
)
backward_pass_id: Callable[[], int] = _c("_current_graph_task_id")  # -1 outside one
backward_retains_graph: Callable[[], bool] = _c("_autograd._get_current_graph_task_keep_graph")


def is_leaf_write(error: RuntimeError) -> bool:
    """Whether autograd refused a change in place to a leaf. The error has no class of its own."""
    return "leaf Variable that requires grad is being used in an in-place" in str(error)


# Tensors

VERSION_ATTRIBUTE = "_version"
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
# The attributes that C keeps, such as `grad` and `data`, each with its descriptor.
TENSOR_FIELDS: dict[str, Any] = dict(
    filter(lambda item: inspect.isdatadescriptor(item[1]), vars(_c("TensorBase")).items())
)

version_of: Callable[[Tensor], int] = attrgetter(VERSION_ATTRIBUTE)  # counts in-place changes
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")  # of a view
has_storage: Callable[[Tensor], bool] = _c("_has_storage")
is_zero_tensor: Callable[[Tensor], bool] = bind("torch:Tensor._is_zerotensor")  # with no memory
to_dlpack: Callable[[Tensor], Any] = _c("_to_dlpack")
lazy_clone: Callable[[Tensor], Tensor] = bind("torch:_lazy_clone")
is_copy_on_write: Callable[[Tensor], bool] = _c("_is_cow_tensor")
is_profiling: Callable[[], bool] = bind("torch.autograd:_profiler_enabled")  # on this thread
tree_leaves: Callable[[Any], list[Any]] = bind("torch.utils._pytree:tree_leaves")
storage_id: Callable[[torch.UntypedStorage], int] = attrgetter("_cdata")
storage_use_count: Callable[[int], int] = _c("_storage_Use_Count")  # given a `storage_id`
tensor_use_count: Callable[[torch.Tensor], int] = bind("torch:Tensor._use_count")
_strong_storage: Callable[[int], Any] = bind("torch:UntypedStorage._new_with_weak_ptr")
_TensorGuards = _c("_dynamo.guards.TensorGuards")


def weak_storage(storage: torch.UntypedStorage) -> Callable[[], torch.UntypedStorage | None]:
    """A weak reference that lasts as long as the memory. In PyTorch 2.9, one of Python's ends as
    soon as the storage has been in a cycle of garbage."""
    weak = StorageWeakRef(storage)
    return lambda: _strong_storage(weak.cdata)


def revived(reference: Callable[[], Any]) -> Any:
    """The tensor or the storage behind a weak reference, or None. PyTorch 2.9 must be told that
    Python holds it again, or it is emptied when its last owner in C++ goes."""
    found = reference()
    if found is not None:
        found._fix_weakref()
    return found


def layouts_check(tensors: list[Tensor]) -> Callable[[], bool]:
    """A test, in C, that they still have their classes, types, shapes, strides and
    `requires_grad`."""
    check = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return lambda: check(*tensors)


# Operators on lists of tensors

foreach_add = bind("torch:_foreach_add")
foreach_add_ = bind("torch:_foreach_add_")
foreach_addcmul_ = bind("torch:_foreach_addcmul_")
foreach_copy_ = bind("torch:_foreach_copy_")
foreach_div = bind("torch:_foreach_div")
foreach_div_ = bind("torch:_foreach_div_")
foreach_lerp_ = bind("torch:_foreach_lerp_")
foreach_maximum_ = bind("torch:_foreach_maximum_")
foreach_mul = bind("torch:_foreach_mul")
foreach_mul_ = bind("torch:_foreach_mul_")
foreach_neg = bind("torch:_foreach_neg")
foreach_sqrt = bind("torch:_foreach_sqrt")
foreach_sub = bind("torch:_foreach_sub")

# Modules

MODULE_INTERNALS = frozenset(vars(Module()))
MODULE_CONTAINERS = MODULE_INTERNALS - {"training", "_is_full_backward_hook"}
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MODULE_HOOK_FLAGS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs")
# By the Python module that holds them, the tables of hooks for every module or optimizer.
GLOBAL_HOOKS = {
    "torch.nn.modules.module": [f"_global{name}" for name in MODULE_HOOKS],
    "torch.optim.optimizer": ["_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"],
}
BUFFERS = "_buffers"
MODULE_CALL = "_call_impl"  # the method that runs the hooks and `forward`
COMPILED_CALL = "_compiled_call_impl"  # what `module.compile()` assigns
COMPILED_CHILD = "_orig_mod"  # the module inside torch.compile's wrapper
FX_SOURCE = "_code"  # of a module that torch.fx made

parameters_of: Callable[[Module], dict[str, Any]] = attrgetter("_parameters")
buffers_of: Callable[[Module], dict[str, Any]] = attrgetter(BUFFERS)
children_of: Callable[[Module], dict[str, Any]] = attrgetter("_modules")
state_dict_pre_hooks: Callable[[Module], HookTable] = attrgetter("_state_dict_pre_hooks")


def global_module_hooks() -> list[HookTable]:
    name = Module.__module__
    return [getattr(sys.modules[name], table) for table in GLOBAL_HOOKS[name]]


# Optimizers, scalers and autocast

STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
SCALER_ENABLED = "_enabled"
SCALER_TENSORS = ("_scale", "_growth_tracker")
SCALER_SETTINGS = ("_growth_factor", "_backoff_factor", "_growth_interval")
AUTOCAST_SETTINGS = ("device", "fast_dtype", "_enabled", "_cache_enabled")

state_dict_post_hooks: Callable[[Optimizer], HookTable] = attrgetter(
    "_optimizer_state_dict_post_hooks"
)
scale_of: Callable[[Any], Tensor] = attrgetter("_scale")
# By optimizer, what a scaler has noted since its last `update`.
scaler_progress: Callable[[Any], dict[int, Any]] = attrgetter("_per_optimizer_states")


def has_scheduler_wrapper(optimizer: Optimizer) -> bool:
    """Whether its `step` is a scheduler's wrapper, which only notes that it was called."""
    wrapper = vars(optimizer).get("step")
    is_wrapped = hasattr(wrapper, "_wrapped_by_lr_sched")
    return is_wrapped and getattr(wrapper, "__wrapped__", None) is type(optimizer).step


def unscales_itself(optimizer: Optimizer) -> bool:
    """Whether a scaler leaves the scale to the optimizer, as it does for a fused one."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def scaler_tensors(scaler: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """Its scale and its count towards growth, made now if it has none yet."""
    if scaler._scale is None:
        with torch.inference_mode(False):
            scaler._lazy_init_scale_growth_tracker(device)
    return scaler._scale, scaler._growth_tracker


# Operators

# The namespaces of PyTorch's own.
OWN_OPERATORS = ("aten", "prim", "prims", "profiler", "inductor", "c10d", "_c10d_functional")
OWN_OPERATORS += ("fsdp", "_dtensor", "_c10d_functional_autograd")  # type: ignore[assignment]
COPY_OPERATORS = ("aten::_to_copy", "aten::copy_")
# Where a `torch.library.custom_op` keeps its Python functions.
CUSTOM_OP_PARTS = ("_init_fn", "_backward_fn", "_setup_context_fn", "_backend_fns")

custom_ops: dict[str, Any] = bind("torch._library.custom_ops:OPDEFS")  # by name
python_kernels: set[str] = bind("torch.library:_impls")  # each as "aten/add.Tensor/CUDA"
_Overload, _Packet = bind("torch._ops:OpOverload"), bind("torch._ops:OpOverloadPacket")
_CustomOp = bind("torch._library.custom_ops:CustomOpDef")


def schema_of(value: Any) -> Any:
    """None unless it is one overload of an operator."""
    return value._schema if issubclass(type(value), _Overload) else None


def traits_of(operator: Any) -> list[Any]:
    """What an overload keeps that never changes: its schema, its list of tags, and those tags."""
    schema = schema_of(operator)
    return [] if schema is None else [schema, operator.tags, *operator.tags]


def operator_name(value: Any) -> str | None:
    """Such as "aten::add", if it is an operator."""
    if (schema := schema_of(value)) is not None:
        return str(schema.name)
    if issubclass(type(value), _Packet):
        return str(value._qualified_op_name)
    return str(value._qualname) if type(value) is _CustomOp else None


# Only in a build for CUDA. A device is given by its index, and a pool by its id.


def _cuda(name: str) -> Any:
    return bind(f"torch._C:{name}", is_needed=torch.version.cuda is not None)


current_stream_handle: Callable[[int], int] = _cuda("_cuda_getCurrentRawStream")
is_capturing: Callable[[], bool] = _cuda("_cuda_isCurrentStreamCapturing")  # never patched
begin_allocating: Callable[[int, Any], None] = _cuda("_cuda_beginAllocateToPool")
end_allocating: Callable[[int, Any], None] = _cuda("_cuda_endAllocateToPool")
release_pool: Callable[[int, Any], None] = _cuda("_cuda_releasePool")
clear_cublas_workspaces: Callable[[], None] = _cuda("_cuda_clearCublasWorkspaces")
# After these, a use of the tensor, or of the storage with that id, raises the message.
forbid_tensor: Callable[[Tensor, str], None] = _cuda("_set_storage_access_error_msg")
forbid_storage: Callable[[int, str], None] = _cuda("_set_storage_data_ptr_access_error_msg")


def is_refused_wait(error: RuntimeError) -> bool:
    """Whether torch.cuda.set_sync_debug_mode raised it. The error has no class of its own."""
    return "synchronizing CUDA operation" in str(error)


# Ranks


def broadcast_coalesced(tensors: list[Tensor], bucket_bytes: int) -> None:
    """From rank 0 to all, many tensors at a time."""
    broadcast = find("torch.distributed:_broadcast_coalesced")
    broadcast(torch.distributed.group.WORLD, tensors, bucket_bytes, 0)


# Compilers

FUNCTORCH_FOLDER = "_functorch/"
_FSDP_FILES = "distributed/fsdp/_fully_shard/_fsdp_"
# How the paths begin, within PyTorch, of its compilers, dispatchers, profilers and sharders.
MACHINERY_FILES = (
    *("_dynamo/", "_inductor/", FUNCTORCH_FOLDER, "_subclasses/", "_library/", "_logging/", "fx/"),
    *("_higher_order_ops/", "_prims", "_refs/", "_decomp/", "_dispatch/", "_export/", "jit/"),
    *("_ops.py", "_guards.py", "_compile.py", "_utils_internal.py", "_meta_registrations.py"),
    *("library.py", "compiler/", "profiler/", "autograd/profiler", "accelerator/"),
    *("utils/_python_dispatch.py", "utils/_sympy/", "utils/_config_module.py", "utils/_triton.py"),
    *(f"cuda/{name}.py" for name in ("__init__", "_utils", "graphs", "memory", "nvtx", "random")),
    *("cuda/streams.py", "utils/_stats.py", "utils/hooks.py"),
    *(f"distributed/{name}" for name in ("distributed_c10d", "c10d_logger", "device_mesh")),
    *(f"distributed/{name}" for name in ("tensor/", "_functional_collectives", "_mesh_layout")),
    "distributed/_composable_state",
    # Not _fsdp_init: from 2.11 it makes the class of each sharded module, which isn't machinery.
    *(f"{_FSDP_FILES}{name}" for name in ("api", "collectives", "common", "param", "state")),
)
INDUCTOR_MODULES = "torch._inductor."  # how the names of its generated modules begin
# By name, with its module, each function that Dynamo calls to find or to choose compiled code.
DYNAMO_HELPERS = {"__eq__": "torch", "_get_active_ddp_module": "torch.nn.parallel.distributed"}
DYNAMO_ATTRIBUTES = "_dynamo"  # how the names begin of what it hangs on tensors

_DYNAMO_GLOBAL = re.compile(r"^__(?!.*__$)|_\d+_c\d+$")
_INDUCTOR_CONFIG = "torch._inductor.config"
# Settings that say where or how fast a compiler works, or what it reports, and not what it makes.
_IDLE_SETTING = re.compile(
    r"(^|[._])(caches?|dir|log|logging|logpath|threads|worker|verbose|repro|cxx)($|[._])"
    r"|^trace\.|^_save_|^DEBUG_DIR|^debug$|cudagraph"
)


def leave_alone(callbacks: list[types.CodeType]) -> None:
    """Keeps Dynamo from compiling these, and what they call, when compiled code calls them."""
    frames = find("torch._C:_dynamo.eval_frame")
    skip = frames._FrameAction.SKIP
    for callback in callbacks:
        frames.set_code_exec_strategy(callback, frames._FrameExecStrategy(skip, skip))


def compiler_settings() -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Imports the compilers. Gives each module of settings with its name, and with the entries of
    the settings that shape its code. An entry has a `default`."""
    for name in ("torch._dynamo.config", _INDUCTOR_CONFIG, "torch._functorch.config"):
        entries = find(f"{name}:_config").items()
        yield name, find(name), {n: one for n, one in entries if not _IDLE_SETTING.search(n)}


def overrides_of(entries: list[Any]) -> Callable[[], list[object]]:
    """A quick way to read what is assigned to these settings, at the time that it is called."""
    override = attrgetter("user_override")
    # Later releases keep each in a context variable.
    if isinstance(override(entries[0]), contextvars.ContextVar):
        return lambda: list(map(contextvars.ContextVar.get, map(override, entries)))
    return lambda: list(map(override, entries))


def holds_settings(scope: dict[str, Any]) -> bool:
    """Whether these are the globals of such a module of settings."""
    return "_config" in scope


def stance_place() -> tuple[dict[str, Any], str]:
    """Imports Dynamo. Gives the dict and the key that torch.compiler.set_stance assigns to."""
    find("torch._dynamo.eval_frame:_stance")
    return vars(find("torch._dynamo.eval_frame")), "_stance"


def is_dynamo_global(name: object) -> bool:
    """Whether it is a name that Dynamo gives to what it keeps among a module's globals."""
    return isinstance(name, str) and bool(_DYNAMO_GLOBAL.search(name))


def compiled_child(module: Module) -> Module | None:
    """The module inside, if this is a compiler's wrapper. It may be any module, even a scripted one
    or one that is still being made."""
    children = vars(module).get("_modules")
    return children.get(COMPILED_CHILD) if isinstance(children, dict) else None


def compiled_backend(compiled: Module | types.FunctionType) -> Any:
    """The backend that torch.compile made this module or function with. None or False if none."""
    context = vars(compiled).get("dynamo_ctx")
    if isinstance(compiled, types.FunctionType) and "_torchdynamo_orig_callable" in vars(compiled):
        cells = dict(zip(compiled.__code__.co_freevars, compiled.__closure__ or (), strict=True))
        context = cells["self"].cell_contents if "self" in cells else None
    backend: Any = getattr(context, "callback", None)
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return backend


def has_inductor_graphs(backend: Any) -> bool:
    """Whether it launches CUDA graphs of its own, as with mode="reduce-overhead"."""
    return bool(getattr(backend, "config", {}).get("triton.cudagraphs"))


def without_inductor_graphs() -> contextlib.AbstractContextManager[Any]:
    """Turns Inductor's own graphs off meanwhile, since they can't be launched inside a capture."""
    may_be_on = _INDUCTOR_CONFIG in sys.modules or os.environ.get("TORCHINDUCTOR_CUDAGRAPHS") == "1"
    if may_be_on and find(f"{_INDUCTOR_CONFIG}:triton.cudagraphs"):
        return find(_INDUCTOR_CONFIG).patch({"triton.cudagraphs": False})  # type: ignore[no-any-return]
    return contextlib.nullcontext()


def is_freezing() -> bool:
    """Whether Inductor folds the weights into its constants."""
    return bool(find(f"{_INDUCTOR_CONFIG}:freezing"))


def is_inductors_own_setting(variable: str, value: str) -> bool:
    """Whether Inductor would give the variable this value itself, at its first cold compile."""
    if variable == "TRITON_PTXAS_PATH":
        return value == os.path.join(os.path.dirname(torch.__file__), "bin", "ptxas")
    if variable != "TRITON_LIBDEVICE_PATH":
        return False
    settings = sys.modules.get(_INDUCTOR_CONFIG)
    wants = getattr(getattr(settings, "eager_numerics", None), "use_pytorch_libdevice", None)
    # A release with no such setting never sets it.
    if wants is None or not (wants or find(f"{_INDUCTOR_CONFIG}:emulate_precision_casts")):
        return False
    toolkit = find("torch.utils.cpp_extension:CUDA_HOME")
    return bool(toolkit) and value == os.path.normpath(f"{toolkit}/nvvm/libdevice/libdevice.10.bc")


def compile_counts() -> dict[str, int]:
    """How many graphs Dynamo and Inductor have compiled. Empty until they are imported."""
    if "torch._dynamo.utils" not in sys.modules:
        return {}
    counters = find("torch._dynamo.utils:counters")
    misses = sum(counters["inductor"][f"fxgraph_cache_{why}"] for why in ("miss", "bypass"))
    return {"dynamo": counters["stats"]["unique_graphs"], "inductor": misses}
