"""The steps that are recorded of a LightningModule, and how each is called."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from megaaot._frameworks import foresight
from megaaot._frameworks.batches import EVALUATE, BatchStep
from megaaot._frameworks.lightning.index import Index
from megaaot._frameworks.lightning.later import Later, metrics_of
from megaaot._frameworks.options import Options
from megaaot._frameworks.patching import replacing
from megaaot._frameworks.recordings import Recordings

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
# Lightning calls these between `training_step` and the backward pass, so they are recorded too.
INNER_HOOKS = ("on_before_zero_grad", "on_before_backward")
CLIPPERS = {"norm": "clip_grad_by_norm", "value": "clip_grad_by_value"}  # the plugin's methods


def is_lightnings(holder: object, method: str) -> bool:
    """Whether nobody has overridden it."""
    return str(getattr(getattr(holder, method), "__module__", "")).startswith(PACKAGES)


def _parts_of(module: torch.nn.Module) -> dict[str, Any]:
    """Its state, without what the host replaces or adds to between steps: a metric's sums, and the
    tensors in the LightningModule's own attributes."""
    parts: dict[str, Any] = dict(module.named_parameters(recurse=False))
    parts |= module.named_buffers(recurse=False)
    for name, child in module.named_children():
        parts[name] = _parts_of(child) if metrics_of(child) else child
    return parts


def _on_host(numbers: Iterable[int]) -> list[torch.Tensor]:
    return [torch.tensor(number, device="cpu") for number in numbers]


class _Wrapped:
    """Stands for Lightning's wrapper of the optimizer, which isn't in the state."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.optimizer, name)


class Steps:
    """Call `train` within `training`, and `validate` within `validating`. Each returns the step's
    result and its notes, for `later`."""

    def __init__(self, trainer: Any, options: Options) -> None:
        module, plugin = trainer.lightning_module, trainer.precision_plugin
        self.trainer, self._module, self._plugin, self._options = trainer, module, plugin, options
        state, scaler = {"model": _parts_of(module)}, getattr(plugin, "scaler", None)
        self.recordings = Recordings(module, module, state, trainer.optimizers[0], scaler, options)
        self._hooked = {
            hook: [one for one in trainer.callbacks if not is_lightnings(one, hook)]
            for hook in INNER_HOOKS
        }
        self.listeners = list(dict.fromkeys(itertools.chain(*self._hooked.values())))
        self.later = Later(module, [module, *self.listeners])
        self.train = BatchStep(self.recordings, "train", self._forward_and_backward)
        self.validate = BatchStep(self.recordings, EVALUATE, self._forward)
        self.clippers = {n: self.recordings.make(self._clipper(n), n) for n in CLIPPERS.values()}
        self._sources: dict[int, tuple[Any, foresight.Source]] = {}  # by their loaders' ids
        wrapped = _Wrapped(self.recordings.optimizer)
        self._get_optimizer = lambda use_pl_optimizer=True: (
            wrapped if use_pl_optimizer else wrapped.optimizer
        )
        self._get_rates: Callable[[], list[Any]] = lambda: [
            group["lr"] for group in wrapped.optimizer.param_groups
        ]
        takes_batch = "dataloader_iter" not in inspect.signature(module.validation_step).parameters
        self.records_validation = options.evaluation and takes_batch
        self.unforeseen: set[int] = set()  # the numbers of validation's loaders that run plainly

    def _run_hook(self, hook: str, argument: Any) -> None:
        self.later.hook = hook
        for callback in self._hooked[hook]:
            getattr(callback, hook)(self.trainer, self._module, argument)
        getattr(self._module, hook)(argument)

    def _forward_and_backward(
        self,
        batch: Any,
        indices: list[torch.Tensor],
        takes_index: bool,
        accumulates: int,
        is_first: bool,
    ) -> Any:
        """Does what Lightning's closure does, for one micro-batch."""
        module, recordings = self._module, self.recordings
        epoch, index = Index(indices[0]), Index(indices[1], is_batchs=True)
        with self.later.noting("training_step") as notes:
            with self._plugin.train_step_context():
                output = module.training_step(*((batch, index) if takes_index else (batch,)))
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if is_first:
                self._run_hook("on_before_zero_grad", recordings.optimizer)
                module.optimizer_zero_grad(epoch, index, recordings.optimizer)
            if isinstance(loss, torch.Tensor):
                loss = loss / accumulates
                loss = recordings.scaler.scale(loss) if recordings.scaler else loss
                self._run_hook("on_before_backward", loss)
                self.later.hook = "backward"
                module.backward(loss)
        return self.later.returned(output), notes

    def _forward(self, batch: Any, indices: list[torch.Tensor], *loader_index: int) -> Any:
        with self.later.noting("validation_step") as notes, self._plugin.val_step_context():
            index = (Index(one, is_batchs=True) for one in indices)
            output = self._module.validation_step(batch, *index, *loader_index)
        return self.later.returned(output), notes

    def _clipper(self, name: str) -> Callable[[float], None]:
        clip, optimizer = getattr(self._plugin, name), self.recordings.optimizer
        return lambda limit: clip(optimizer, limit)

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.enter_context(self.later.standing_in())
            undo.enter_context(replacing(self._module, optimizers=self._get_optimizer))
            # A scheduler's copy of the rates would be in the key. The optimizer's own are not.
            for scheduler in (one.scheduler for one in self.trainer.lr_scheduler_configs):
                if vars(scheduler).get("_last_lr") == self._get_rates():
                    undo.enter_context(replacing(scheduler, get_last_lr=self._get_rates))
            yield

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        """Whether Lightning uses inference mode depends on the ranks, so that is turned off."""
        with self.training(), torch.inference_mode(False), torch.no_grad():
            yield

    def training_arguments(self, index: int, takes_index: bool) -> dict[str, Any]:
        count = self.trainer.accumulate_grad_batches
        return {
            "indices": _on_host([self.trainer.current_epoch, index]),
            "takes_index": takes_index,
            "accumulates": count,
            "is_first": index % count == 0,
        }

    def validation_arguments(self, numbers: Iterable[int], loader_count: int) -> tuple[Any, ...]:
        """Lightning gives a batch's index if the step takes one, and a loader's if it has several.
        The first is followed on the host, and the second is in the key."""
        numbers = list(numbers)
        cut = len(numbers) - (loader_count > 1)
        return _on_host(numbers[:cut]), *numbers[cut:]

    def validation_loaders(self) -> list[Any]:
        combined = self.trainer.fit_loop.epoch_loop.val_loop._combined_loader
        is_in_turn = combined is not None and combined._mode == "sequential"
        return list(combined.flattened) if is_in_turn else [None]

    def is_recorded(self, loader: Any, number: int) -> bool:
        """Validation runs plainly on a stream, whose batches can't be foreseen."""
        is_wanted = self.records_validation and number not in self.unforeseen
        return is_wanted and bool(self.source(loader).usual)

    def new_source(self, get_loader: Callable[[], Any]) -> foresight.Source:
        return foresight.Source(get_loader, self._module, self._options.lengths)

    def source(self, loader: Any) -> foresight.Source:
        if id(loader) not in self._sources:
            # Those that Lightning has replaced since, as it may at each epoch, are let go.
            in_use = set(map(id, [self.trainer.train_dataloader, *self.validation_loaders()]))
            self._sources = {key: one for key, one in self._sources.items() if key in in_use}
            self._sources[id(loader)] = loader, self.new_source(foresight.getter(loader))
        return self._sources[id(loader)][1]
