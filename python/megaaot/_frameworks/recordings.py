"""Makes the steps of one training run, which share a state, and takes its updates."""

import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

import megaaot.torch
from megaaot import UsageError
from megaaot._frameworks.options import Options


class Recordings:
    """The framework's GradScaler stays on the host, since callbacks run between its `unscale_` and
    its `step`. The steps multiply their loss by `scaler`, another that is given the same scale."""

    def __init__(
        self,
        owner: object,
        model: torch.nn.Module,
        state: Mapping[str, Any],
        optimizer: torch.optim.Optimizer,
        scaler: Any,
        options: Options,
    ) -> None:
        """`owner` is the user's object whose methods are recorded."""
        self.owner, self._model = owner, model
        self.optimizer, self.device = optimizer, next(model.parameters()).device
        self._steps: list[megaaot.torch.Step[..., Any]] = []
        self._own_scaler, is_scaled = scaler, scaler is not None and scaler.is_enabled()
        self.scaler = torch.GradScaler(self.device.type) if is_scaled else None
        self._options = dict(options.of_steps)
        self._name = self._options.pop("name", type(model).__name__)
        whole = {**state, "optimizer": optimizer, "scaler": self.scaler}
        self._options["state"] = whole | dict(self._options.get("state", {}))
        self._update = self.make(self._step, "update")
        # What the framework's scaler is shown: it unscales the gradients, and may skip the step.
        self._scaled = types.SimpleNamespace(step=self._take_scaled_step)
        if self.scaler:
            self._one = torch.ones((), device=self.device)
            self.scaler.scale(self._one)

    @property
    def needs_preparing(self) -> bool:
        return self._update.needs_preparing

    def make(
        self, function: Callable[..., Any], part: str, check: Callable[..., None] | None = None
    ) -> megaaot.torch.Step[..., Any]:
        name = f"{self._name}.{part}"
        self._steps.append(megaaot.torch.step(function, name=name, check=check, **self._options))
        return self._steps[-1]

    def allow_changes(self) -> None:
        for step in self._steps:
            step.allow_changes()

    def release_scratch(self) -> None:
        self._update.release_scratch()

    def close(self) -> None:
        for step in self._steps:
            step.close()

    def trained(self) -> torch.nn.Module:
        """The model, with any other parameters that the optimizer has."""
        listed = (one for group in self.optimizer.param_groups for one in group["params"])
        others = [one for one in listed if isinstance(one, torch.nn.Parameter)]
        return torch.nn.ModuleList([self._model, torch.nn.ParameterList(others)])

    def has_gradients(self) -> bool:
        groups = self.optimizer.param_groups
        return any(one.grad is not None for group in groups for one in group["params"])

    def send_scale(self) -> None:
        """Before a backward pass."""
        if self.scaler:
            self.scaler.update(self._own_scaler.scale(self._one))

    def unscale(self) -> None:
        if self.scaler:
            self._scaled.param_groups = self.optimizer.param_groups
            self._own_scaler.unscale_(self._scaled)

    def _step(self, *losses: torch.Tensor | None) -> None:
        """With a loss, the optimizer is given a closure that returns it."""
        waiting = list(losses)

        def closure() -> Any:
            if not waiting:
                raise UsageError(
                    f"{type(self.optimizer).__name__} calls its closure twice in a step, and a "
                    "recorded pass is made once; use another optimizer"
                )
            return waiting.pop()

        if losses:
            self.optimizer.step(closure=closure)
        else:
            self.optimizer.step()

    def prepare_update(self, *losses: torch.Tensor) -> None:
        self._update.prepare(*(() if self.scaler else losses))

    def _take_step(self, *losses: torch.Tensor | None) -> None:
        (self._update if self.has_gradients() else self._step)(*losses)

    def _take_scaled_step(self) -> bool:
        self._take_step()
        return True

    def update(self, *losses: torch.Tensor | None) -> bool:
        """Takes the optimizer's step. Returns False if an overflow has made the scaler skip it."""
        if not self.scaler:
            self._take_step(*losses)
            return True
        self._scaled.param_groups = self.optimizer.param_groups
        is_taken = self._own_scaler.step(self._scaled)
        self._own_scaler.update()
        return bool(is_taken)
