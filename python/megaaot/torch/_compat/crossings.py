"""Takes the place of the two kernels through which values cross between the host and the GPU.

Every `.item()`, `if` on a tensor, `.tolist()` and upload ends in one of them, whether Python or C
asks. A dispatch mode would see them too, but PyTorch chooses other kernels while one is on, so a
graph must never be captured under one.
"""

import collections
import contextlib
import functools
import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from megaaot.torch import _compat
from megaaot.torch._compat.patches import replacing
from megaaot.torch._compat.release import find

Kernel = Callable[..., Any]

_thread = threading.local()
# By operator, with the thread that asked. PyTorch keeps a kernel, so it must not hold its handler.
_handlers: dict[str, tuple[int, Kernel]] = {}
# Another thread may still be entering one of these as it is taken away, so each is kept a while.
_retired: collections.deque[Any] = collections.deque(maxlen=64)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Lets megaaot's own reads and copies through meanwhile."""
    with replacing(vars(_thread), "is_unseen", True):
        yield


def divert(handler: Kernel, stock: Kernel, *args: Any) -> Any:
    """Calls the handler with the stock kernel, which is also what serves the handler's own work."""
    if vars(_thread).get("is_unseen"):
        return stock(*args)
    with unseen():
        return handler(stock, *args)


def _kernel(name: str, stock: Any, keys: Any, *args: Any, **options: Any) -> Any:
    owner, handler = _handlers.get(name, (None, _pass_on))
    # A data loader's thread is not the step's. Autograd's are not Python's own.
    thread = threading.current_thread()
    if thread.ident != owner and "Dummy" not in type(thread).__name__:
        handler = _pass_on
    tensors = [one if isinstance(one, torch.Tensor) else _as_tensor(one) for one in args[:2]]
    call = functools.partial(stock.call_boxed, keys)
    return divert(handler, call, *tensors, *args[2:], *options.values())


def _pass_on(stock: Kernel, *args: Any) -> Any:
    return stock(*args)


def _as_tensor(number: Any) -> torch.Tensor:
    """The dispatcher hands Python a number where C has a tensor that was made from one."""
    wide = {float: torch.float64, complex: torch.complex128}
    return torch.tensor(number, dtype=wide.get(type(number)), device="cpu")


@contextlib.contextmanager
def intercepting(read: Kernel, copy: Kernel, dispatch_key: str = "CUDA") -> Iterator[None]:
    """Meanwhile a read of one number from the GPU calls `read(stock, tensor)`, and a copy to or
    from it calls `copy(stock, target, source, [non_blocking])`, also from a backward pass."""
    _compat.leave_alone([_kernel.__code__])
    overrides = torch.library.Library("aten", "IMPL")
    register = inspect.unwrap(torch.library.Library.impl)
    try:
        for name, handler in (("_local_scalar_dense", read), ("copy_", copy)):
            _handlers[name] = threading.get_ident(), handler
            stock = torch.library.get_kernel(f"aten::{name}", dispatch_key)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                kernel = functools.partial(_kernel, name, stock)
                register(overrides, name, kernel, dispatch_key, with_keyset=True)
            _retired.append(torch.library.get_kernel(f"aten::{name}", dispatch_key))
        yield
    finally:
        _handlers.clear()
        overrides._destroy()


@contextlib.contextmanager
def hiding_capture() -> Iterator[None]:
    """Has torch.cuda.is_current_stream_capturing answer False, under whatever name it is held.

    Code that asks may then call torch.cuda.synchronize, which would spoil a capture. That is left
    out if the call has kept to one stream, since it then orders nothing.
    """
    own = vars(torch._C)
    streams: list[Any] = []
    switch = own.get("_cuda_setStream", bool)
    if not _compat.is_capturing():
        yield
        return

    def synchronize() -> None:
        if streams:
            raise RuntimeError("it waits for several streams; order them with wait_stream")

    def set_stream(**stream: Any) -> None:
        streams.append(stream)
        switch(**stream)

    with (
        replacing(vars(sys.modules["torch.cuda.graphs"]), "_cuda_isCurrentStreamCapturing", bool),
        replacing(own, "_cuda_synchronize", synchronize),
        replacing(own, "_cuda_setStream", set_stream),
    ):
        yield


def is_compiling() -> bool:
    """Whether one of PyTorch's compilers is at work on this thread."""
    return find("torch._guards:CompileContext").try_get() is not None


def generator_id(generator: torch.Generator) -> int:
    """The same for every Python object that stands for one generator."""
    return int(generator._cdata)  # type: ignore[attr-defined]
