"""The key of a step as things stand: its code, the values that it reaches, and PyTorch's modes."""

import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot._handles import Scalar
from megaaot.torch import _code
from megaaot.torch._reach import Reach
from megaaot.torch._state import Inventory
from megaaot.torch._trees import field_name
from megaaot.torch._watch import Watch

# Raise this when a step's recording can change though nothing else in its key does.
ADAPTER_VERSION = 3

_C: Any = torch._C
_MODES: dict[str, Callable[[], object]] = {
    "grad": torch.is_grad_enabled,
    "inference": torch.is_inference_mode_enabled,
    "default_dtype": torch.get_default_dtype,
    "autocast": functools.partial(torch.is_autocast_enabled, "cuda"),
    "autocast_dtype": functools.partial(torch.get_autocast_dtype, "cuda"),
    "matmul_fp32": functools.partial(_C._get_fp32_precision_getter, "cuda", "matmul"),
    "conv_fp32": functools.partial(_C._get_fp32_precision_getter, "cuda", "conv"),
    "rnn_fp32": functools.partial(_C._get_fp32_precision_getter, "cuda", "rnn"),
    "fp16_reduction": _C._get_cublas_allow_fp16_reduced_precision_reduction,
    "bf16_reduction": _C._get_cublas_allow_bf16_reduced_precision_reduction,
    "fp16_accumulation": _C._get_cublas_allow_fp16_accumulation,
    "blas": _C._get_blas_preferred_backend,
    "cudnn": _C._get_cudnn_enabled,
    "cudnn_benchmark": _C._get_cudnn_benchmark,
    "cudnn_deterministic": _C._get_cudnn_deterministic,
    "deterministic": _C._get_deterministic_algorithms,
    "flash_attention": _C._get_flash_sdp_enabled,
    "efficient_attention": _C._get_mem_efficient_sdp_enabled,
    "cudnn_attention": _C._get_cudnn_sdp_enabled,
    "math_attention": _C._get_math_sdp_enabled,
    "math_attention_reduction": _C._get_math_sdp_allow_fp16_bf16_reduction,
}
_GLOBAL_HOOKS = {
    **dict.fromkeys(
        ["forward_pre", "forward", "backward_pre", "backward"], "torch.nn.modules.module"
    ),
    **dict.fromkeys(["optimizer_pre", "optimizer_post"], "torch.optim.optimizer"),
}


def _read_modes() -> list[object]:
    return [read() for read in _MODES.values()]


@dataclass
class Survey:
    """`identity` is equal for two surveys that give the same key."""

    source: bytes
    fields: dict[str, Scalar]
    identity: str
    extras: dict[str, torch.Tensor]
    watch: Watch

    def differences(self, other: "Survey") -> list[str]:
        names = dict.fromkeys([*self.fields, *other.fields])
        return [n for n in names if repr(self.fields.get(n)) != repr(other.fields.get(n))]


def survey(
    function: Callable[..., Any],
    state: Mapping[str, object],
    config: dict[str, Any],
    inventory: Inventory,
) -> Survey:
    reach = Reach(inventory)
    # The state goes first, so that its parts have its names wherever else they are reached.
    for name, value in sorted(state.items()):
        reach.add(field_name(name), value)
    reach.add("config", config)
    reach.add("function", function, whole=False)
    for kind, home in _GLOBAL_HOOKS.items():
        hooks = getattr(sys.modules[home], f"_global_{kind}_hooks")
        reach.watch.dicts.append(hooks)
        if hooks:
            reach.add(f"torch.{kind}_hooks", tuple(hooks.values()))
    return conclude(reach)


def conclude(reach: Reach) -> Survey:
    reach.watch.probes.append(_read_modes)
    try:
        reach.finish()
    except RecursionError:
        raise UsageError(
            "the step reaches objects that are nested too deeply; pass it less"
        ) from None
    code = reach.code | {
        "library:torch": f"{torch.__version__} {torch.version.git_version} {torch.version.cuda}",
        "library:nvidia": _code.neighbour_versions(torch.__file__),
        "library:python": f"{sys.version_info.major}.{sys.version_info.minor}",
    }
    modes = {f"mode.{name}": str(mode) for name, mode in zip(_MODES, _read_modes(), strict=True)}
    fields = reach.fields | modes | code
    source = repr((ADAPTER_VERSION, sorted(code.items()))).encode()
    identity = _code.digest(repr(sorted(fields.items())).encode(errors="backslashreplace"))
    return Survey(source, fields, identity, reach.extras, reach.watch)
