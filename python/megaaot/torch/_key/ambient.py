"""Adds to a reading what belongs to the whole process: PyTorch's switches and modes, operators,
the compilers' settings, variables, files and versions."""

import collections
import functools
import os
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from megaaot.torch import _compat
from megaaot.torch._calls.trees import field_name
from megaaot.torch._digest import digest
from megaaot.torch._key import binaries
from megaaot.torch._key.training import TrainingWalker

# Raise this when a recording, or its note, can change though nothing else in its key does.
ADAPTER_VERSION = 10

# PyTorch, cuBLAS, cuDNN and Triton read these untraced, and they change which kernels run.
_VARIABLES = (
    *("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "CUBLAS_EMULATION_STRATEGY"),
    *("CUBLAS_EMULATE_SINGLE_PRECISION", "CUBLAS_EMULATE_DOUBLE_PRECISION"),
    *("TORCH_CUDNN_V8_API_DISABLED", "TORCH_CUDNN_SDPA_DEPRIORITIZED", "DISABLE_ADDMM_CUDA_LT"),
    *("TRITON_F32_DEFAULT", "TRITON_DEFAULT_FP_FUSION", "TRITON_FORCE_DISABLE_FP_FUSION"),
    *("TRITON_LIBDEVICE_PATH", "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"),
    *("TRITON_MOCK_PTX_VERSION", "PTXAS_OPTIONS", "DISABLE_PTXAS_OPT"),
)
ENVIRONMENT: dict[bytes, bytes] = vars(os.environ)["_data"]  # what os.environ is a view of

# By operator and dispatch key, the Python functions given to torch.library since megaaot's import.
kernels: dict[str, dict[str, Any]] = collections.defaultdict(dict)


def switches() -> list[object]:
    return [read() for read in _compat.SWITCHES.values()]


def changed_switch(before: list[object]) -> str | None:
    triples = zip(_compat.SWITCHES, before, switches(), strict=True)
    return next((name for name, old, new in triples if old != new), None)


def take_modes(walker: TrainingWalker, is_block: bool) -> None:
    """A block's key leaves out saved-tensor hooks and inference mode: its passes run without."""
    # Fill in checkpoint's default device now, or calls before and after its first use would differ.
    if checkpoint := sys.modules.get("torch.utils.checkpoint"):
        checkpoint.DefaultDeviceType.get_device_type()
    walker.guard.probes += [switches, _compat.active_modes]
    for name, value in zip(_compat.SWITCHES, switches(), strict=True):
        if not (is_block and name == "inference"):
            walker.set(f"mode.{name}", str(value))
    walker.add("mode.stack", tuple(_compat.active_modes()))
    for name in _VARIABLES:
        take_variable(walker, name)
    if not is_block:
        walker.guard.probes.append(_compat.saved_tensor_hooks)
        walker.add("mode.saved_tensor_hooks", _compat.saved_tensor_hooks())
    for module, tables in _compat.GLOBAL_HOOKS.items():
        walker.hooks(module, sys.modules[module], tables)


def take_variable(walker: TrainingWalker, name: str) -> None:
    """Adds only a digest, since a key is stored as text and a variable may be a secret. One that
    Inductor sets for itself counts as unset, since a job that hits compiles nothing."""
    value = walker.guard.entry(ENVIRONMENT, os.fsencode(name))
    if isinstance(value, bytes) and not _compat.is_inductors_own_setting(name, os.fsdecode(value)):
        walker.set(f"env:{field_name(name)}", digest(value))


def take_file(walker: TrainingWalker, path: str) -> None:
    def stamp() -> object:
        try:
            status = os.stat(path)
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    walker.guard.probes.append(stamp)
    text = digest(Path(path).read_bytes()) if os.path.isfile(path) else "no file"
    walker.set(f"file:{field_name(path)}", text)


def take_operators(walker: TrainingWalker) -> None:
    """PyTorch's own operators count by its version, unless someone has replaced a kernel."""
    registered = _compat.python_kernels
    walker.guard.probes.append(registered.__len__)
    # Nearly all are for the meta device, which runs nothing.
    real = sorted(one for one in registered if not one.endswith("/Meta"))
    # PyTorch registers some of its own this way, and those for vmap only when that is first used.
    others = ("/MPS", "/XPU", "/FuncTorchBatched")
    replaced = [one for one in real if one.startswith("aten/") and not one.endswith(others)]
    walker.set("operators.replaced", " ".join(replaced))
    names = walker.reads.operators | {
        f"aten::{one.split('/')[1].split('.')[0]}" for one in replaced
    }
    for name in sorted(names):
        path, stem = f"operator:{name}", name.replace("::", "/")
        walker.set(path, " ".join(one for one in real if one.startswith((f"{stem}/", f"{stem}."))))
        walker.guard.whole(kernels[name])
        for key, kernel in sorted(kernels[name].items()):
            walker.add(f"{path}.{key}", kernel)
        if (definition := _compat.custom_ops.get(name)) is not None:
            for part in _compat.CUSTOM_OP_PARTS:
                walker.add(f"{path}.{part[1:]}", walker.guard.entry(vars(definition), part))
            walker.claim(f"{path}.definition", definition)
    if walker.reads.binaries:
        loaded = binaries.loaded()
        for name in sorted(walker.reads.binaries & loaded.keys()):
            walker.binary(loaded[name])


def _values_of(settings: Any, names: Iterable[str]) -> list[Any]:
    """Reads the settings quietly. PyTorch warns of a deprecated one even when it is only read."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return [getattr(settings, name, None) for name in names]


def take_compilers(walker: TrainingWalker) -> None:
    """Adds the compilers' settings. Those at their defaults share a digest, to keep keys small."""
    for module, settings, entries in _compat.compiler_settings():
        defaults = []
        for (name, entry), value in zip(
            entries.items(), _values_of(settings, entries), strict=True
        ):
            if type(value) in (bool, int, float, str, type(None)) and value is entry.default:
                defaults.append(value)
            else:
                walker.add_whole(f"{module}.{name}", value)
        # A default may come from a variable that was read as PyTorch was imported.
        walker.set(f"{module}.defaults", digest(repr(defaults)))
        walker.guard.probes.append(_compat.overrides_of(list(entries.values())))
    walker.set("torch.compiler.stance", walker.guard.entry(*_compat.stance_place()).stance)


@functools.cache
def versions() -> dict[str, str]:
    """The versions of what isn't traced. cuBLAS, cuDNN and Triton count if beside PyTorch."""
    folder = Path(torch.__file__).parent.parent
    beside = (name for name in os.listdir(folder) if name.endswith(".dist-info"))
    wanted = (n for n in beside if n.startswith(("nvidia_cublas", "nvidia_cudnn", "triton")))
    return {
        "library:megaaot": str(ADAPTER_VERSION),
        "library:torch": f"{torch.__version__} {torch.version.git_version} {torch.version.cuda}",
        "library:nvidia": " ".join(sorted(name.removesuffix(".dist-info") for name in wanted)),
        "library:python": f"{sys.version_info.major}.{sys.version_info.minor}",
    }
