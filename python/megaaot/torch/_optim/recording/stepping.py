"""Runs the optimizers during one call of a step that is being recorded.

A stock one gets the updates of `updates`, a held one runs its own code on Settings, and a paused
one only marks its place.
"""

import collections
import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from megaaot._errors import UsageError
from megaaot.torch import _compat
from megaaot.torch._calls import dtensors
from megaaot.torch._collector import all_objects
from megaaot.torch._compat import optim, patches
from megaaot.torch._optim import plan
from megaaot.torch._optim.optimizers import Optimizers
from megaaot.torch._optim.rates import Rate
from megaaot.torch._optim.recording import operators, pauses, updates
from megaaot.torch._optim.recording.followed import Followed
from megaaot.torch._optim.recording.settings import CannotCaptureError, Tape


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"


@dataclass
class Call:
    """What the optimizers have done in one call of the step."""

    tape: Tape
    switches: dict[str, object]
    attributes: dict[str, dict[str, Any]]  # of the paused ones, at its start
    pauses: list[plan.Pause] = field(default_factory=list)
    # Each gradient at each pause: that pause, its parameter's name, a weak reference, its version.
    lent: list[tuple[plan.Pause, str, Any, int]] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # of the generator, at each pause and the end
    graded: dict[str, set[int]] = field(default_factory=lambda: collections.defaultdict(set))
    stepped: set[int] = field(default_factory=set)  # the ids of parameters
    skippable: object = None  # the optimizer that a GradScaler is about to step
    inside: set[str] = field(default_factory=set)  # the optimizers whose steps are running


class Stepper:
    """`paused` has each reason, `rates` are those that the graph reads, and `called` is told of
    each held optimizer that steps. `cut` and `pause` mark their places in a capture."""

    def __init__(
        self,
        optimizers: Optimizers,
        paused: dict[str, str],
        rates: list[Rate],
        called: set[str],
        parameters: Mapping[str, torch.Tensor],
        cut: updates.Listener,
        pause: Callable[[str], None],
        device: torch.device,
    ) -> None:
        self._optimizers, self._paused = optimizers, paused
        self._rates, self._called, self._parameters = rates, called, parameters
        self._mark_cut, self._pause, self._device = cut, pause, device
        self._generator = torch.cuda.default_generators[device.index]
        self._stock = sorted(optimizers.stock - paused.keys())
        self.held = {name: one for name, one in optimizers.held.items() if name not in paused}
        self.followed = {
            name: Followed(name, optimizer, self.held.get(name))
            for name, optimizer in optimizers.by_name.items()
            if name not in self._stock and optimizers.has_groups(name)
        }
        for name in self.followed.keys() & paused.keys():
            groups = optimizers.by_name[name].param_groups
            for group in groups:
                optimizers.paused_groups.setdefault(id(group), set()).add(id(groups))
        self.compiled = optim.compiled_functions(all_objects()) if self.held else []
        self.table: torch.Tensor | None = None  # from which the calls after the warm-up read
        self.is_warming_up = True

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        optimizers, tape = self._optimizers, Tape(self._device, self.table, operators.dispatch)
        stock = [optimizers.by_name[name] for name in self._stock]
        with contextlib.ExitStack() as undo:
            self._undo = undo
            undo.callback(tape.close)
            undo.enter_context(
                updates.capturable(stock, self._rates, optimizers.scalers, self._cut)
            )
            for scaler in optimizers.scalers.values():
                undo.enter_context(optim.announcing_scaled_steps(scaler, self._before_scaled_step))
            for followed in self.followed.values():
                undo.enter_context(followed.standing_in(tape, lambda _, value: value))
                optimizers.followed |= set(map(id, followed.dicts()))
            for name in (*self.held, *self._paused):
                self._intercept(name, undo)
            attributes = {name: dict(vars(optimizers.by_name[name])) for name in self._paused}
            self.last = Call(tape, pauses.switches(), attributes)
            yield
            self._note_offset()
            self._note_regraded()
        for name in self.followed.keys() & self._paused.keys():
            for entry in self.followed[name].changes:
                raise updates.assignment_refusal(entry.name(name))

    def _note_offset(self) -> None:
        # A capture has no offset to ask for.
        if self.is_warming_up:
            self.last.offsets.append(self._generator.get_offset())

    def _gradients(self) -> dict[str, torch.Tensor]:
        """Not through the attribute, which would count as a read of each."""
        read = _compat.TENSOR_FIELDS["grad"].__get__
        return {key: one for key, p in self._parameters.items() if (one := read(p)) is not None}

    def _note_regraded(self) -> None:
        """A paused step may clear gradients, which only a launch finds out."""
        gradients = self._gradients() if self.last.lent else {}
        for pause, key, old, version in self.last.lent:
            now = gradients.get(key)
            if now is not None and (now is not old() or _compat.version_of(now) != version):
                pause.regraded.setdefault(key, now is old())

    def _note_accumulated(self, parameter: torch.Tensor) -> None:
        gradient = _compat.TENSOR_FIELDS["grad"].__get__(parameter)
        for pause, key, old, _ in self.last.lent:
            if self._parameters[key] is parameter:
                pause.regraded.setdefault(key, gradient is old())

    def _cut(self, parameters: updates.Tensors, gradients: updates.Tensors) -> None:
        self._note_regraded()
        given = set(map(id, parameters))
        for pause, key, _, _ in self.last.lent:
            if key not in pause.regraded and id(self._parameters[key]) in given:
                pause.applied_again.append(key)
        self._mark_cut(parameters, gradients)

    def _before_scaled_step(self, optimizer: Any) -> None:
        self.last.skippable = optimizer
        if self._optimizers.name_of(optimizer) is None:
            kind = type(optimizer).__name__
            raise UsageError(f"the step gives a GradScaler a {kind}; add that to `state`")

    def _intercept(self, name: str, undo: contextlib.ExitStack) -> None:
        optimizer = self._optimizers.by_name[name]
        own, run = vars(optimizer), self._paused_step if name in self._paused else self._held_step
        whole = functools.partial(type(optimizer).step, optimizer)
        step = torch.compiler.disable(lambda *args, **kwargs: run(name, whole, args, kwargs))
        # A GradScaler looks at it.
        step.__signature__ = inspect.signature(whole)

        def beneath_hooks(body: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            """For a method that was bound beforehand, as by torch.compile(optimizer.step)."""
            if args[0] is not optimizer or name in self.last.inside:
                return body(*args, **kwargs)
            if name in self._paused and optim.calls_step_hooks(optimizer):
                problem = "it has hooks, and the step calls a method that was bound beforehand"
                raise pauses.refusal(name, self._paused[name], problem, f"call {name}.step()")
            return run(name, functools.partial(body, optimizer), args[1:], kwargs)

        undo.enter_context(patches.replacing(own, "step", step))
        undo.enter_context(optim.wrapping_step(type(optimizer), beneath_hooks))
        if name in self._paused and "state" in own:
            hidden = pauses.HiddenState(name, self._paused[name])
            undo.enter_context(patches.replacing(own, "state", hidden))

    def _place_gradients(self) -> None:
        """A launch makes each DTensor's gradient again with its parameter's placements."""
        for key, gradient in self._gradients().items():
            placed = dtensors.placed_as(gradient, self._parameters[key])
            if placed is not gradient:
                _compat.TENSOR_FIELDS["grad"].__set__(self._parameters[key], placed)

    def _begin_step(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls the closure, which an optimizer does first, and cuts at the gradients."""
        loss, closure = None, pauses.closure_among(args, kwargs)
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        parameters = self._optimizers.parameters(name)
        self._place_gradients()
        graded = {number: p.grad for number, p in enumerate(parameters) if p.grad is not None}
        self._cut([parameters[number] for number in graded], list(graded.values()))
        self.last.graded[name].update(graded)
        self.last.stepped.update(map(id, parameters))
        return loss

    def _paused_step(self, name: str, _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call, optimizer, why = self.last, self._optimizers.by_name[name], self._paused[name]
        if pauses.closure_among(args, kwargs):
            pauses.check_closure(name, why, optimizer)
        loss = self._begin_step(name, args, kwargs)
        is_skippable, call.skippable = call.skippable is optimizer, None
        pauses.check_place(name, why, optimizer, call.switches, call.attributes[name])
        given = args, kwargs
        call.pauses.append(
            pauses.describe(name, why, optimizer, given, loss, self._parameters, is_skippable)
        )
        call.pauses[-1].follows = [one for one in call.graded if one in self.held]
        call.lent += [
            (call.pauses[-1], key, weakref.ref(one), _compat.version_of(one))
            for key, one in self._gradients().items()
        ]
        # A gradient that is made after it may be dropped before the next update.
        for parameter in self._parameters.values():
            hook = parameter.register_post_accumulate_grad_hook(self._note_accumulated)
            self._undo.callback(hook.remove)
        self._note_offset()
        # The rest of the call must find that the weights have changed, as autograd does by this.
        trained = [one for one in self._optimizers.parameters(name) if one.requires_grad]
        torch.autograd.graph.increment_version(trained)
        # A graph needs a node, and a step may do nothing else on the GPU.
        torch.zeros((), device=self._device)
        self._pause(f"{name}.step()")
        return loss

    def _held_step(self, name: str, step: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call, closure = self.last, pauses.closure_among(args, kwargs)
        self._called.add(name)
        if closure and optim.calls_step_hooks(self._optimizers.by_name[name]):
            raise CannotCaptureError("it has both hooks and a closure", name)
        loss, answers = self._begin_step(name, args, kwargs), []

        def answer() -> Any:
            answers.append(mode.has_computed)
            return loss

        args = [answer if closure and one is closure else one for one in args]
        kwargs = {key: answer if closure and one is closure else one for key, one in kwargs.items()}
        call.inside.add(name)
        try:
            with self.followed[name].stepping(call.tape, self.compiled) as mode:
                result = step(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except CannotCaptureError as error:
            raise CannotCaptureError(str(error), name) from error
        except Exception as error:
            raise CannotCaptureError(f"its step raises {_first_line(error)}", name) from error
        finally:
            call.inside.remove(name)
        if closure and answers != [False]:
            raise UsageError(
                f"{name} doesn't call its closure just once, at the start; {pauses.OUTSIDE}"
            )
        return result

    @contextlib.contextmanager
    def noting_stepped(self) -> Iterator[set[int]]:
        """Around a call: gathers the ids of the parameters of the optimizers that step."""
        stepped: set[int] = set()

        def on_step(optimizer: Any, *_: Any) -> None:
            stepped.update(id(p) for group in optimizer.param_groups for p in group["params"])

        with contextlib.ExitStack() as hooks:
            for optimizer in map(self._optimizers.by_name.__getitem__, self._stock):
                hooks.callback(optimizer.register_step_post_hook(on_step).remove)
            yield stepped
        stepped |= self.last.stepped
