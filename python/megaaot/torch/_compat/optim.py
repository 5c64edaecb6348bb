"""The insides of PyTorch that it takes to run any optimizer: its hooks, the names of operators on
lists, and the way into a compiled function."""

import collections
import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from megaaot.torch import _compat
from megaaot.torch._compat import patches
from megaaot.torch._compat.release import bind, find

Function = Callable[..., Any]

FOREACH = "_foreach_"  # how the names begin of the operators on lists of tensors
CONVERSION = "_to_copy"  # the operator behind `to` and `float`
OPERATOR_CALL = ("torch._ops", "__call__")  # the module and function that `torch.ops.NAME` runs
_OPTIMIZERS = "torch.optim.optimizer"

foreach_addcmul = bind("torch:_foreach_addcmul")
# Takes the innermost function mode off meanwhile.
without_innermost_mode: Callable[[], contextlib.AbstractContextManager[Any]] = bind(
    "torch.overrides:_pop_mode_temporarily"
)


def has_step_hooks(optimizer: object) -> bool:
    return any(vars(optimizer).get(table) for table in _compat.STEP_HOOKS)


def calls_step_hooks(optimizer: object) -> bool:
    """Whether it has any, or there are any for all optimizers."""
    scope = vars(sys.modules[_OPTIMIZERS])
    return has_step_hooks(optimizer) or any(map(scope.get, _compat.GLOBAL_HOOKS[_OPTIMIZERS]))


@contextlib.contextmanager
def wrapping_step(kind: Any, wrapper: Function) -> Iterator[None]:
    """Has a class's `step` call `wrapper(body, optimizer, ...)` between its hooks, and no longer
    its body. That reaches a method that is already bound. It does nothing to one with no hooks."""
    with contextlib.ExitStack() as undo:
        if getattr(kind.step, "__globals__", None) is vars(sys.modules[_OPTIMIZERS]):
            cell = kind.step.__closure__[kind.step.__code__.co_freevars.index("func")]
            body = cell.cell_contents
            undo.callback(setattr, cell, "cell_contents", body)
            cell.cell_contents = torch.compiler.disable(lambda *a, **k: wrapper(body, *a, **k))
        yield


def without_global_hooks() -> contextlib.ExitStack:
    """Meanwhile, a step calls none of the hooks that are registered for all optimizers."""
    name, undo = _OPTIMIZERS, contextlib.ExitStack()
    for table in _compat.GLOBAL_HOOKS[name]:
        empty: dict[int, Any] = collections.OrderedDict()
        undo.enter_context(patches.replacing(vars(sys.modules[name]), table, empty))
    return undo


def announcing_scaled_steps(
    scaler: Any, announce: Callable[[Any], None]
) -> contextlib.AbstractContextManager[None]:
    """Calls `announce` with each optimizer whose step the scaler would skip after an overflow."""
    step = scaler._maybe_opt_step

    def announced(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        announce(optimizer)
        return step(optimizer, *args, **kwargs)

    return patches.replacing(vars(scaler), "_maybe_opt_step", announced)


def compiled_functions(objects: list[Any]) -> list[types.FunctionType]:
    """Those of the objects that torch.compile has made of functions and modules."""
    maker = find("torch._dynamo.eval_frame:_TorchDynamoContext.__call__.__code__")
    (body,) = (one for one in maker.co_consts if getattr(one, "co_name", "") == "compile_wrapper")
    return [one for one in objects if type(one) is types.FunctionType and one.__code__ is body]


@contextlib.contextmanager
def intercepting(
    compiled: list[types.FunctionType], intercept: Function, leave_alone: Function
) -> Iterator[None]:
    """Has a call of one of these call `intercept(function, *args, **kwargs)`, where `function` does
    what that one did. `leave_alone` is given the code that Dynamo must not compile."""

    def detour(function: types.FunctionType, at: int) -> Function:
        cells = list(function.__closure__ or ())
        cells[at] = types.CellType(cells[at].cell_contents)
        direct = types.FunctionType(function.__code__, function.__globals__, closure=tuple(cells))
        vars(direct).update(vars(function))

        def intercepted(*args: Any, **kwargs: Any) -> Any:
            return intercept(direct, *args, **kwargs)

        leave_alone([intercepted.__code__])
        return intercepted

    with contextlib.ExitStack() as undo:
        for function in compiled:
            at = function.__code__.co_freevars.index("fn")
            cell = (function.__closure__ or ())[at]
            undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
            cell.cell_contents = detour(function, at)
        yield


def allowing_more_compiles(factor: int) -> contextlib.AbstractContextManager[Any]:
    """Meanwhile, Dynamo compiles a function that many times as often before it gives up."""
    config = find("torch._dynamo.config")
    names = ("recompile_limit", "accumulated_recompile_limit")
    return config.patch({name: getattr(config, name) * factor for name in names})  # type: ignore[no-any-return]


def operator_of(function: Any) -> tuple[str, str]:
    """The namespace and the name of what a dispatch mode is given, such as ("aten", "add_")."""
    namespace, _, name = (_compat.operator_name(function) or "").partition("::")
    return namespace, name


def empty_hook_tables() -> dict[str, Any]:
    """Attributes that leave a copy of an optimizer with no hooks on its step."""
    return {table: collections.OrderedDict() for table in _compat.STEP_HOOKS}
