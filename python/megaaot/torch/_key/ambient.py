"""What surrounds a step: PyTorch's switches and modes, the compilers' settings, and operators."""

import collections
import functools
import importlib
import operator
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from megaaot.torch._calls.trees import field_name
from megaaot.torch._key import binaries, code
from megaaot.torch._key.training import TrainingWalker

# Raise this when a step's recording can change though nothing else in its key does.
ADAPTER_VERSION = 5

_C: Any = torch._C
# PyTorch starts with the first, and on some GPUs changes to the second at its first attention.
_DEFAULT_ORDERS = ([1, 2, 0, 3], [3, 1, 2, 0])


def _attention_order() -> object:
    order = _C._get_sdp_priority_order()
    return "default" if order[:4] in _DEFAULT_ORDERS else order


_SWITCHES: dict[str, Callable[[], object]] = {
    "grad": torch.is_grad_enabled,
    "inference": torch.is_inference_mode_enabled,
    "default_dtype": torch.get_default_dtype,
    "default_tensor_device": _C._get_default_device,
    "autocast": functools.partial(torch.is_autocast_enabled, "cuda"),
    "autocast_dtype": functools.partial(torch.get_autocast_dtype, "cuda"),
    "host_autocast": functools.partial(torch.is_autocast_enabled, "cpu"),
    "host_autocast_dtype": functools.partial(torch.get_autocast_dtype, "cpu"),
    "autocast_cache": torch.is_autocast_cache_enabled,
    "matmul_fp32": functools.partial(_C._get_fp32_precision_getter, "cuda", "matmul"),
    "conv_fp32": functools.partial(_C._get_fp32_precision_getter, "cuda", "conv"),
    "rnn_fp32": functools.partial(_C._get_fp32_precision_getter, "cuda", "rnn"),
    "fp16_reduction": _C._get_cublas_allow_fp16_reduced_precision_reduction,
    "bf16_reduction": _C._get_cublas_allow_bf16_reduced_precision_reduction,
    "fp16_accumulation": _C._get_cublas_allow_fp16_accumulation,
    "blas": _C._get_blas_preferred_backend,
    "linalg": _C._get_linalg_preferred_backend,
    "sm_carveout": _C._get_sm_carveout_experimental,
    "cudnn": _C._get_cudnn_enabled,
    "cudnn_benchmark": _C._get_cudnn_benchmark,
    "cudnn_deterministic": _C._get_cudnn_deterministic,
    "deterministic": _C._get_deterministic_algorithms,
    "deterministic_warn_only": _C._get_deterministic_algorithms_warn_only,
    "deterministic_fill": _C._get_deterministic_fill_uninitialized_memory,
    "flash_attention": _C._get_flash_sdp_enabled,
    "efficient_attention": _C._get_mem_efficient_sdp_enabled,
    "cudnn_attention": _C._get_cudnn_sdp_enabled,
    "math_attention": _C._get_math_sdp_enabled,
    "math_attention_reduction": _C._get_math_sdp_allow_fp16_bf16_reduction,
    "attention_order": _attention_order,
    "torch_function": _C._get_torch_function_state,
}
# PyTorch, cuBLAS and cuDNN read these in C, and they change which kernels run.
_VARIABLES = (
    *("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "CUBLAS_EMULATION_STRATEGY"),
    *("CUBLAS_EMULATE_SINGLE_PRECISION", "CUBLAS_EMULATE_DOUBLE_PRECISION"),
    *("TORCH_CUDNN_V8_API_DISABLED", "TORCH_CUDNN_SDPA_DEPRIORITIZED", "DISABLE_ADDMM_CUDA_LT"),
    *("TRITON_F32_DEFAULT", "TRITON_DEFAULT_FP_FUSION"),
)
_GLOBAL_HOOKS = {
    "torch.nn.modules.module": ("forward_pre", "forward", "backward_pre", "backward"),
    "torch.optim.optimizer": ("optimizer_pre", "optimizer_post"),
}
_COMPILERS = ("torch._dynamo.config", "torch._inductor.config", "torch._functorch.config")
# Settings that say where or how fast a compiler works, or what it reports, and not what it makes.
_IDLE_SETTING = re.compile(
    r"(^|[._])(caches?|dir|log|logging|logpath|threads|worker|verbose|repro|cxx)($|[._])"
    r"|^trace\.|^_save_|^DEBUG_DIR|^debug$|cudagraph"
)
_OVERRIDE = operator.attrgetter("user_override")

# By operator and dispatch key, the Python functions given to torch.library since megaaot's import.
kernels: dict[str, dict[str, Any]] = collections.defaultdict(dict)


def follow_registrations() -> None:
    """Notes each kernel as it is registered, since the dispatcher never gives one back."""
    register: Any = torch.library.Library.impl

    @functools.wraps(register)
    def impl(self: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        register(self, op_name, fn, dispatch_key, **options)
        name = op_name if isinstance(op_name, str) else op_name.name()
        key = f"{name.rpartition('::')[2].partition('.')[2]}/{dispatch_key or self.dispatch_key}"
        kernels[f"{self.ns}::{name.rpartition('::')[2].partition('.')[0]}"][key] = fn

    torch.library.Library.impl = impl  # type: ignore[method-assign]


def switches() -> list[object]:
    return [read() for read in _SWITCHES.values()]


def changed_switch(before: list[object]) -> str | None:
    triples = zip(_SWITCHES, before, switches(), strict=True)
    return next((name for name, old, new in triples if old != new), None)


def _modes() -> list[Any]:
    functions = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
    return [*functions, *map(_C._get_dispatch_stack_at, range(_C._len_torch_dispatch_stack()))]


def _saved_tensor_hooks() -> Any:
    return _C._autograd._top_saved_tensors_default_hooks(True)


def take_modes(walker: TrainingWalker, is_block: bool) -> None:
    """A block keeps saved-tensor hooks out of its passes, and runs them outside inference mode."""
    # It is filled in at its first use, and the calls before and after would have two keys.
    if checkpoint := sys.modules.get("torch.utils.checkpoint"):
        checkpoint.DefaultDeviceType.get_device_type()
    walker.watch.probes += [switches, _modes]
    for name, value in zip(_SWITCHES, switches(), strict=True):
        if not (is_block and name == "inference"):
            walker.set(f"mode.{name}", str(value))
    walker.add("mode.stack", tuple(_modes()))
    for name in _VARIABLES:
        take_variable(walker, name)
    if not is_block:
        walker.watch.probes.append(_saved_tensor_hooks)
        walker.add("mode.saved_tensor_hooks", _saved_tensor_hooks())
    for home, kinds in _GLOBAL_HOOKS.items():
        walker.hooks(home, sys.modules[home], [f"_global_{kind}_hooks" for kind in kinds])


def take_variable(walker: TrainingWalker, name: str) -> None:
    """Only a digest, since a key is stored as text and a variable may be a secret."""
    value = walker.watch.entry(vars(os.environ)["_data"], os.fsencode(name))
    if isinstance(value, bytes):
        walker.set(f"env:{field_name(name)}", code.digest(value))


def take_file(walker: TrainingWalker, path: str) -> None:
    def stamp() -> object:
        try:
            status = os.stat(path)
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    walker.watch.probes.append(stamp)
    text = code.digest(Path(path).read_bytes()) if os.path.isfile(path) else "no file"
    walker.set(f"file:{field_name(path)}", text)


def take_operators(walker: TrainingWalker) -> None:
    """PyTorch's own operators count by its version, unless someone has replaced a kernel."""
    registered = torch.library._impls
    walker.watch.probes.append(registered.__len__)
    mine = (one for one in registered if one.startswith("aten/"))
    # PyTorch registers some of its own this way, and those for vmap only when that is first used.
    others = ("/Meta", "/MPS", "/XPU", "/FuncTorchBatched")
    replaced = sorted(one for one in mine if not one.endswith(others))
    walker.set("operators.replaced", " ".join(replaced))
    names = walker.reads.operators | {
        f"aten::{one.split('/')[1].split('.')[0]}" for one in replaced
    }
    for name in sorted(names):
        path, stem = f"operator:{name}", name.replace("::", "/")
        own = [one for one in registered if one.startswith((f"{stem}/", f"{stem}."))]
        walker.set(path, " ".join(sorted(one for one in own if not one.endswith("/Meta"))))
        walker.watch.whole(kernels[name])
        for key, kernel in sorted(kernels[name].items()):
            walker.add(f"{path}.{key}", kernel)
        definition = torch._library.custom_ops.OPDEFS.get(name)
        for part in ("_init_fn", "_backward_fn", "_setup_context_fn", "_backend_fns"):
            if definition is not None:
                walker.add(f"{path}.{part[1:]}", walker.watch.entry(vars(definition), part))
        if definition is not None:
            walker.claim(f"{path}.definition", definition)
    if walker.reads.binaries:
        loaded = binaries.loaded()
        for name in sorted(walker.reads.binaries & loaded.keys()):
            walker.set(f"binary:{field_name(name)}", binaries.build_id(loaded[name]))


def take_compilers(walker: TrainingWalker) -> None:
    """A field for each setting would double the key, so the plain ones share one for each value."""
    for home in _COMPILERS:
        settings = importlib.import_module(home)
        entries = {n: e for n, e in settings._config.items() if not _IDLE_SETTING.search(n)}
        defaults = []
        for name, entry in entries.items():
            value = getattr(settings, name, None)
            if type(value) in (bool, int, float, str, type(None)) and value is entry.default:
                defaults.append(value)
            else:
                walker.takes_everything = True
                walker.add(f"{home}.{name}", value)
                walker.takes_everything = False
        # A default may come from a variable that was read as PyTorch was imported.
        walker.set(f"{home}.defaults", code.digest(repr(defaults)))
        watched = list(entries.values())
        walker.watch.probes.append(functools.partial(_overrides, watched))
    frames = importlib.import_module("torch._dynamo.eval_frame")
    walker.set("torch.compiler.stance", walker.watch.entry(vars(frames), "_stance").stance)


def _overrides(entries: list[Any]) -> list[object]:
    return list(map(_OVERRIDE, entries))


@functools.cache
def versions() -> dict[str, str]:
    """Of what isn't watched. cuBLAS, cuDNN and Triton count if they lie beside PyTorch."""
    folder = Path(torch.__file__).parent.parent
    beside = (name for name in os.listdir(folder) if name.endswith(".dist-info"))
    wanted = (n for n in beside if n.startswith(("nvidia_cublas", "nvidia_cudnn", "triton")))
    return {
        "library:megaaot": str(ADAPTER_VERSION),
        "library:torch": f"{torch.__version__} {torch.version.git_version} {torch.version.cuda}",
        "library:nvidia": " ".join(sorted(name.removesuffix(".dist-info") for name in wanted)),
        "library:python": f"{sys.version_info.major}.{sys.version_info.minor}",
    }
