"""`megaaot.torch.step`: keeps the state in its arena, and launches a bundle for each call."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Generic, Literal, ParamSpec, TypeVar, overload

import torch

from megaaot._errors import UsageError
from megaaot._native.handles import Bundle, Request
from megaaot.torch import _groups, _settings
from megaaot.torch._calls.call import Call, parameter_names
from megaaot.torch._collector import without_collections
from megaaot.torch._compat import release
from megaaot.torch._digest import digest
from megaaot.torch._distributed.data_parallel import DataParallel
from megaaot.torch._distributed.peers import DeclinedError, Peers
from megaaot.torch._engine import effects
from megaaot.torch._engine.assumptions import Answers, UnmetError, UnservedError
from megaaot.torch._engine.finder import Finder, Found, Search
from megaaot.torch._key import places
from megaaot.torch._key.reading import Reading, Roots, take, vouched_names
from megaaot.torch._state import gradients
from megaaot.torch._state.arena import StateArena, house
from megaaot.torch._state.inventory import Inventory, take_inventory
from megaaot.torch._state.sharded import Managed, is_shared_with_ranks
from megaaot.torch._state.sharing import Share, objects_of
from megaaot.torch._step import autocast
from megaaot.torch._step.launcher import StepLauncher

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
OnMiss = Literal["record", "error", "eager"]

# The scratch is kept during a plain call only if the GPU has this many times its size free. That is
# generous, since the call may have a larger shape than any that was recorded.
_ROOM_FOR_PLAIN = 8


def _closed(*_: Any, **__: Any) -> Any:
    raise UsageError("the step has been closed; make a new one")


def _accepts(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


class Step(Generic[P, R]):
    """Call it as you would call the function. Make one with `megaaot.torch.step`."""

    def __init__(
        self,
        function: Callable[P, R],
        name: str,
        state: Mapping[str, object] | None,
        config: dict[str, Any],
        on_miss: str,
        slot: int | None,
        data_parallel: bool,
        vouch: Iterable[str] = (),
        check: Callable[P, object] | None = None,
    ) -> None:
        self._function, self._name, self._slot = function, name, slot
        self._share = Share(name, state, function)
        self._config, self._vouched = config, vouched_names(vouch)
        self._check, self._has_checked = check, False
        self._finder: Finder[StepLauncher] = Finder(name, on_miss, {})
        self._pretences: list[Callable[[], list[places.Write]]] = []  # of its prepared calls
        self._is_disabled = _settings.is_disabled()
        if not self._is_disabled:
            release.check()
        self._names = parameter_names(function)
        self._state: StateArena | None = None
        self._inventory = Inventory()
        self._trainable: dict[str, torch.Tensor] = {}
        self._parallel = (
            DataParallel(objects_of(self._share.settle()), self._is_disabled)
            if data_parallel
            else None
        )
        self._peers = Peers(self._name)
        self._was_declined = False  # whether the other ranks know that this call runs plainly
        self._owes_answer = False  # whether they wait for this rank, as a step is prepared
        self._is_fresh = False  # whether `prepare` has just refreshed the state for a search
        self._key: str | None = None

    @property
    def key(self) -> str | None:
        """The key of the bundle that the last call ran, or None if it ran the function."""
        return self._key

    @property
    def needs_preparing(self) -> bool:
        """Whether a trainer should `prepare` every kind of call that it will make: under `megaaot
        record`, so that all are stored, and if it may not record, so that a miss comes at once."""
        is_strict = _settings.is_recording_ahead() or self._finder.on_miss == "error"
        return is_strict and not self._is_disabled

    def tensors(self) -> dict[str, torch.Tensor]:
        """The state's tensors, by the names that the C loader and `megaaot run` know them by."""
        self._refresh()
        self._inventory.optimizers.send_rates()
        return {one.name: one.tensor.detach() for one in self._inventory.tensors}

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._is_disabled:
            return self._run_plainly(args, kwargs)
        call = Call(self._names, args, kwargs)
        self._finder.changes.calls += 1
        if launched := self._try_each(call, None, self._launch, self._is_rare):
            return launched[1]
        self._key = None
        self._make_room()
        # The check might run the model and its collectives, and other ranks may have had theirs.
        if not self._has_checked and not self._peers.is_joint:
            self._run_check(call)
        if self._parallel or _groups.job_size() < 2:
            return self._run_plainly(args, kwargs)
        return self._run_plainly_with_peers(args, kwargs)

    def _try_each(
        self,
        call: Call,
        held: gradients.Names | None,
        attempt: Callable[[StepLauncher, Reading, Call], T],
        is_rare: Callable[[Call], bool] = lambda _: False,
    ) -> tuple[StepLauncher, T] | None:
        """Attempts one bundle after another, until one's assumptions hold. Returns None if the call
        is to run plainly."""
        answers = self._finder.answers = Answers()
        self._was_declined = False
        if self._inventory.managed.fsdp:
            self._inventory.managed.before_call()
        while not (answers.is_hopeless or is_rare(call)):
            with self._peers:
                found = self._select_for(call, held)
            if found.launcher is None:
                break
            try:
                return found.launcher, attempt(found.launcher, found.reading, call)
            except UnmetError as unmet:
                answers.learn(found.launcher.note.assumptions, unmet)
            except UnservedError:
                break
            except DeclinedError:
                self._was_declined = True
                break
        return None

    def _run_check(self, call: Call) -> None:
        if self._check is not None:
            args, kwargs = call.split(call.arguments)
            self._check(*args, **kwargs)
        self._has_checked = True

    def _check_assumptions(self, launcher: StepLauncher, reading: Reading, call: Call) -> None:
        # A rank that misses and may run plainly wouldn't know that the others wait for it here.
        if not (launcher.note.is_joint and self._finder.on_miss == "eager"):
            self._owes_answer = launcher.note.is_joint
            launcher.check(call, reading, self._inventory.optimizers)

    def _launch(self, launcher: StepLauncher, reading: Reading, call: Call) -> R:
        if launcher.note.use.needs and not gradients.held(self._trainable):
            raise UsageError(
                f"the step '{self._name}' reads gradients, and no parameter has one; run a "
                "backward pass before it"
            )
        self._key = launcher.bundle.key
        output = call.finder(launcher(call, reading, self._inventory.optimizers))
        result: R = launcher.conclude(reading.objects, output)
        # The edits come last, since the next call's recording needs the arguments as they came.
        self._finder.after_launch(launcher, self._select_for, call, None)
        if launcher.edit:
            launcher.edit(call.arguments, output)
        return result

    def _is_rare(self, call: Call) -> bool:
        """Ranks load together, so one of them can't decide by itself to run plainly."""
        if self._parallel:
            return False
        search = functools.partial(self._search, call, None, is_quick=True)
        return self._finder.passes_over(self._known(call, None), call, search)

    def _make_room(self) -> None:
        """Gives the scratch back before a plain call, if the GPU may not have room for both."""
        state, launchers = self._state, self._finder.loaded.values()
        if state is not None and launchers and not state.is_scratch_released:
            scratch = max(one.note.scratch_bytes for one in launchers)
            if torch.cuda.mem_get_info(state.device)[0] < _ROOM_FOR_PLAIN * scratch:
                state.release_scratch()

    def prepare(self, *args: Any, **kwargs: Any) -> None:
        """Loads or records the bundle for a call like this one, and trains nothing.

        The example inputs are given as to a call, or as one tuple, which is taken for the arguments
        if the function can take that many. Prepare a state's steps in the order in which they are
        called, since one may use the gradients that another leaves. All ranks prepare a step that
        has collectives together, as they call it.
        """
        if self._is_disabled:
            return
        is_packed = len(args) == 1 and isinstance(args[0], tuple | list)
        if is_packed and _accepts(self._function, args[0], kwargs):
            args = tuple(args[0])
        call = Call(self._names, args, kwargs)
        is_current = self._finder.is_current()
        state = (is_current and self._state) or self._refresh()
        held = gradients.held(self._trainable) or state.expected_gradients
        self._owes_answer, self._is_fresh = False, not is_current
        try:
            first = self._try_each(call, held or None, self._check_assumptions)
        finally:
            self._is_fresh = False
        if first is None and self._owes_answer and not self._was_declined:
            self._peers.decline()
        self._key = first[0].bundle.key if first else None
        # What the steps that were prepared would leave is what this one finds the next time.
        may_record, writes = self._finder.on_miss == "record", []
        try:
            for reference in state.expected_effects if may_record else ():
                writes += (reference() or list)()
            for _ in range(2):
                self._finder.follows_effects = bool(writes)
                found = self._select_for(call, held or None)
                if found.launcher is not None:
                    held = found.launcher.note.use.after(held)
                if found.launcher is not None and found.launcher.note.changes_key and may_record:
                    self._pretences.append(_pretence(found.launcher, found.reading))
                    state.expected_effects.append(weakref.ref(self._pretences[-1]))
                    writes += self._pretences[-1]()
        finally:
            places.undo(writes)
        state.expected_gradients = held

    def allow_changes(self) -> None:
        """Says that values in the key may change here, as at an epoch's start. Each new value still
        costs a recording, but earlier ones no longer count towards refusing it."""
        self._finder.changes.forgive()

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Within it, a data-parallel step accumulates gradients and doesn't average them."""
        return self._parallel.syncing(False) if self._parallel else contextlib.nullcontext()

    def release_scratch(self) -> None:
        """Gives back the memory for activations, until any step of this state is next called."""
        if self._state is not None:
            self._state.release_scratch()

    def close(self) -> None:
        """Unloads the step and releases the scratch. The state lasts as long as its objects."""
        state = self._state
        self._move_to(None)
        if state is not None:
            state.release_scratch()
        self._share.leave()
        self._function, self._config, self._parallel, self._check = _closed, {}, None, None
        self._inventory, self._trainable = Inventory(), {}

    def _run_plainly(self, args: Any, kwargs: Any) -> R:
        with autocast.own_casts():
            if self._parallel is None:
                return self._function(*args, **kwargs)
            result: R = self._parallel.run_plainly(self._function, args, kwargs)
        return result

    def _run_plainly_with_peers(self, args: Any, kwargs: Any) -> R:
        with self._peers.declining_at_first_collective(self._was_declined) as declined:
            result = self._run_plainly(args, kwargs)
        if declined:
            self._inventory.managed.after_plain_call()
        return result

    def _move_to(self, state: StateArena | None) -> None:
        self._finder.clear()
        self._pretences.clear()
        self._state = state

    @without_collections()
    def _refresh(self, home: StateArena | None = None) -> StateArena:
        """Brings the state into its arena, if any of it is elsewhere."""
        if self._function is _closed:
            _closed()
        objects = self._share.union()
        inventory = take_inventory(objects, Managed(objects.values()))
        if not inventory.has_same_tensors(self._inventory):
            # What these hold of replaced tensors would look as if the trainer still used it.
            self._finder.drop_readings()
        self._inventory = inventory
        self._peers.device = inventory.device()
        self._peers.is_joint |= is_shared_with_ranks(objects_of(self._share.state).values())
        state = house(inventory, self._slot, self._share.state_name, home)
        if state is not self._state:
            self._move_to(state)
        self._trainable = inventory.trainable()
        for launcher in self._finder.loaded.values():
            launcher.attach(inventory)
        return state

    def _known(self, call: Call, held: gradients.Names | None) -> Hashable:
        is_syncing = self._parallel and self._parallel.is_syncing
        return call.signature, held, is_syncing, autocast.is_inside()

    def _read_again(self, old: Reading) -> Reading | None:
        """For the middle of a launch. None if the state has had to move to another arena."""
        state = self._state
        if self._refresh(state) is not state:
            return None
        roots = Roots(
            self._share.state, self._function, self._config, self._vouched, self._inventory
        )
        return take(old.list_text, roots)

    def _select_for(self, call: Call, held: gradients.Names | None) -> Found[StepLauncher]:
        """Selects the bundle for the gradients `held`, or for those that the parameters have."""
        found = self._select(call, None, None)
        if found.launcher is None or (needs := found.launcher.note.use.needs) is None:
            return found
        held = gradients.held(self._trainable) if held is None else held
        # To find none is a mistake, unless the call may take a path that reads none.
        is_mistake = not held and not found.launcher.note.assumptions
        return found if held == needs or is_mistake else self._select(call, held, found.reading)

    def _select(
        self, call: Call, held: gradients.Names | None, holding: Reading | None
    ) -> Found[StepLauncher]:
        """`held` asks for a bundle other than the usual one: for these gradients exactly."""
        parallel, known = self._parallel, self._known(call, held)
        found = self._finder.known(known, call.given, holding)
        if found is not None:
            return found
        found = self._finder.find(known, self._search(call, held))
        # Get the twin for the other side of no_sync too, so that a recording made with no
        # accumulation serves any count of micro-batches.
        ranks = found.launcher and found.launcher.note.ranks
        if parallel and ranks and ranks.accumulates:
            with parallel.syncing(not parallel.is_syncing):
                self._select(call, held, found.reading)
        return found

    def _search(
        self, call: Call, held: gradients.Names | None, is_quick: bool = False
    ) -> Search[StepLauncher]:
        """A quick one takes the state to be as it last was, and serves only to ask the caches."""
        is_fresh, self._is_fresh = self._is_fresh, False
        state = ((is_quick or is_fresh) and self._state) or self._refresh()
        parallel = self._parallel
        inventory, communicator = self._inventory, parallel.communicator if parallel else None
        roots = Roots(self._share.state, self._function, self._config, self._vouched, inventory)
        roots.given = call.given
        call.check(state.device, {})
        fields = call.fields() | inventory.sizes()
        if held is not None:
            fields["gradients:held"] = f"{len(held)} {digest(repr(sorted(held)))}"
        if autocast.is_inside():
            fields["autocast:inside"] = True
        if parallel:
            fields["data_parallel:sync"] = parallel.is_syncing

        def configure(request: Request) -> None:
            if not parallel and _groups.job_size() > 1:
                request.ask_for_roll_call()
            # Each rank may need a recording of its own, so none waits for another's.
            if self._peers.is_joint:
                request.set_option("take_turns", "0")
            state.recall_gradients()
            torch.cuda.empty_cache()

        def record(request: Request) -> None:
            # Imported here, since a hit never needs it.
            from megaaot.torch._step import recording

            answers = self._finder.answers
            check = self._check and functools.partial(self._run_check, call)
            step = recording.StepCall(
                self._function, call, held, parallel, self._peers, state, roots, answers, check
            )
            recording.record(request, step)

        def load(bundle: Bundle, reading: Reading) -> StepLauncher:
            call.check(state.device, reading.extras())
            launcher = StepLauncher(
                bundle,
                reading,
                call,
                state,
                parallel,
                self._peers,
                weakref.WeakMethod(self._read_again),
            )
            launcher.attach(inventory)
            if parallel and launcher.note.ranks:
                parallel.admit(self._name, launcher.note.ranks, reading.identity)
            return launcher

        arena, device = state.arena, state.device
        return Search(
            roots, call, fields, arena, device, configure, record, load, communicator=communicator
        )


def _pretence(launcher: StepLauncher, reading: Reading) -> Callable[[], list[places.Write]]:
    """Makes a bundle's effects with no launch. Its tensors get values that a graph can be verified
    on: floats near 1, and zeros for what may be indices."""

    def sample(name: str) -> torch.Tensor:
        view = launcher.outputs[name]
        made = torch.zeros_like(view)
        if made.is_floating_point() and made.itemsize > 1:
            made.copy_(torch.linspace(0.5, 1.5, view.numel(), device=view.device).view(view.shape))
        return made

    return functools.partial(effects.apply, launcher.note.effects, reading.objects, sample)


def _name_of(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", "")
    return name if name.isascii() and name.isidentifier() else "step"


@overload
def step(
    function: Callable[P, R],
    *,
    name: str | None = None,
    state: Mapping[str, object] | None = None,
    config: dict[str, Any] | None = None,
    on_miss: OnMiss = "record",
    slot: int | None = None,
    data_parallel: bool = False,
    vouch: Iterable[str] = (),
    check: Callable[..., object] | None = None,
) -> Step[P, R]: ...
@overload
def step(
    *,
    name: str | None = None,
    state: Mapping[str, object] | None = None,
    config: dict[str, Any] | None = None,
    on_miss: OnMiss = "record",
    slot: int | None = None,
    data_parallel: bool = False,
    vouch: Iterable[str] = (),
    check: Callable[..., object] | None = None,
) -> Callable[[Callable[P, R]], Step[P, R]]: ...
def step(
    function: Any = ...,
    *,
    name: str | None = None,
    state: Mapping[str, object] | None = None,
    config: dict[str, Any] | None = None,
    on_miss: OnMiss = "record",
    slot: int | None = None,
    data_parallel: bool = False,
    vouch: Iterable[str] = (),
    check: Callable[..., object] | None = None,
) -> Any:
    """Wraps a training step, so that it runs as a stored CUDA graph. It is also a decorator.

    On a hit `function` is never called. On a miss it is warmed up, recorded, verified and stored,
    and training goes on as if none of that had touched the state. Outputs are copies.

    name: of the program, in the cache and the lock file. By default, the function's.
    state: by name, the modules, optimizers, GradScalers and tensors that outlive a call. At the
        first call their tensors move into an arena. Steps with any of them in common share it.
        By default, those that the function names.
    config: more values for the key, such as those behind something that you vouch for.
    on_miss: "record", raise MissError, or run the function ("eager"). MEGAAOT_ON_MISS overrides it.
    slot: the arena's address, from 0 to 7. By default, one that follows from `name` and the state.
    data_parallel: takes the place of DDP. Every rank must make the step, and call it, together.
    vouch: names, as a refusal or a miss gives them, of what can't affect the GPU's work. They are
        left out of the key, and are not refused.
    check: is given a call's arguments before its recording is stored, and may raise to refuse it.
        It is also called before a plain call, if it hasn't been yet and the step has no
        collectives of its own. A hit doesn't call it.
    """

    def wrap(function: Callable[P, R]) -> Step[P, R]:
        if not callable(function):
            raise UsageError(f"a step is made from a function, not from {type(function).__name__}")
        named = _name_of(function) if name is None else name
        values = {} if config is None else config
        return Step(function, named, state, values, on_miss, slot, data_parallel, vouch, check)

    return wrap if function is ... else wrap(function)
