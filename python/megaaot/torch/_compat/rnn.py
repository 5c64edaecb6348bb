"""Reaches the dropout state of cuDNN's RNNs, for which PyTorch has no interface.

PyTorch keeps one buffer of random states for each GPU. An RNN that trains with dropout passes it to
the operator `_cudnn_rnn`, which advances it in place. If the default generator has been given a
seed, a state or an offset since the last such RNN, the buffer is *stale*. The next one then draws
one number from that generator, and seeds a new buffer with it.
"""

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch import _compat
from megaaot.torch._compat.patches import replacing
from megaaot.torch._compat.release import bind

_no_autocast = bind("torch._C:_DisableAutocast")
_new_library = bind("torch._C:_dispatch_library")
# By operator, the places among its arguments of the rate, the training flag and the buffer.
_DROPOUT_ARGUMENTS = {"_cudnn_rnn": (11, 12, 15), "_cudnn_rnn_backward": (15, 16, 19)}


class _Interception(_compat.TorchDispatchMode):
    """Takes the buffer that an RNN is given, and skips its kernels."""

    buffer: torch.Tensor | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise PyTorch would import its compiler, which a hit must not."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten._cudnn_rnn.default:
            return func(*args, **(kwargs or {}))
        self.buffer = args[-1]
        # PyTorch checks that such an RNN's cell state is empty.
        return (args[0].new_empty(0),) * 5


@functools.cache
def _operands(device: torch.device) -> tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]:
    """The input, the hidden state and the weights of the smallest RNN."""
    shapes = [(1, 1, 1), (1, 1, 1), (1, 1), (1, 1)]
    x, hidden, *weights = (torch.empty(one, dtype=torch.float32, device=device) for one in shapes)
    return x, hidden, weights


def dropout_state(device: torch.device) -> torch.Tensor:
    """The buffer, as an RNN that began now would get it. So a stale one is replaced first."""
    interception = _Interception()
    with torch.inference_mode(False), _no_autocast():
        operands = _operands(device)
        with interception:
            torch.rnn_tanh(*operands, False, 1, 0.5, True, False, False)
    if interception.buffer is None:
        raise UsageError(
            "the step runs one of cuDNN's RNNs with dropout, and cuDNN is turned off around the "
            "step; set torch.backends.cudnn.enabled to True"
        )
    return interception.buffer


@contextlib.contextmanager
def _ignoring(message: str) -> Iterator[None]:
    """Unlike `warnings.catch_warnings`, this keeps the filters that imports add meanwhile."""
    filters: Any = warnings.filters
    entry = ("ignore", re.compile(message), UserWarning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(entry)


@contextlib.contextmanager
def replacing_dropout_state(
    replace: Callable[[torch.Tensor], torch.Tensor], on_seeding: Callable[[], None]
) -> Iterator[None]:
    """Has each RNN that trains with dropout use `replace(buffer)`, in both passes, and calls
    `on_seeding` whenever PyTorch seeds a new buffer.

    Meanwhile `flatten_parameters` does nothing. It would move the weights out of the state's arena,
    and cuDNN gives the same results from the flat copy that PyTorch then makes at each call.
    PyTorch's warning of that copy is left out, since it advises `flatten_parameters`.
    """
    # PyTorch keeps a kernel after it is taken away, so these are let go of on exit.
    handlers: dict[str, Callable[..., Any]] = {"replace": replace, "on_seeding": on_seeding}

    def run(places: tuple[int, ...], kernel: Any, keys: Any, *args: Any) -> Any:
        rate, trains, buffer = places
        if args[trains] and args[rate] > 0:
            args = (*args[:buffer], handlers["replace"](args[buffer]), *args[buffer + 1 :])
        return kernel.call_boxed(keys, *args)

    def seed(kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        handlers["on_seeding"]()
        return kernel.call_boxed(keys, *args, **kwargs)

    def leave_weights(kernel: Any, keys: Any, weights: list[torch.Tensor], *_: Any) -> Any:
        return weights[0].new_empty(0)

    kernels: dict[str, Callable[..., Any]] = {
        **{name: functools.partial(run, places) for name, places in _DROPOUT_ARGUMENTS.items()},
        "_cudnn_init_dropout_state": seed,
        "_cudnn_rnn_flatten_weight": leave_weights,
    }
    # Not through torch.library, whose registrations are in the key.
    library = _new_library("IMPL", "aten", "")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name, kernel in kernels.items() if torch.backends.cudnn.is_available() else ():
                bound = functools.partial(kernel, torch.library.get_kernel(f"aten::{name}", "CUDA"))
                library.impl(name, "CUDA", torch.compiler.disable(bound), True)
        with _ignoring("RNN module weights are not part of single contiguous chunk"):
            yield
    finally:
        library.reset()
        handlers.clear()


def noting_restores(on_restore: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Calls `on_restore` whenever torch.cuda.set_rng_state makes the buffer stale, as checkpoints
    and `fork_rng` do. PyTorch itself takes no note of that during a capture."""
    restore = torch.cuda.set_rng_state

    def noting(*args: Any, **kwargs: Any) -> None:
        on_restore()
        restore(*args, **kwargs)

    return replacing(vars(torch.cuda), "set_rng_state", torch.compiler.disable(noting))
