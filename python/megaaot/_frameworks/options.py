"""The options that both integrations take."""

from collections.abc import Iterable
from typing import Any

from megaaot import UsageError

_OF_STEPS = ("name", "state", "config", "on_miss", "slot", "vouch")
# How a key names the user's LightningModule and Trainer, which the user knows as `self`.
_WAYS_TO_SELF = [f"function.of._function.of.{last}." for last in ("_module", "_own_step.of")]


def in_users_words(message: str) -> str:
    for way in _WAYS_TO_SELF:
        message = message.replace(way, "self.")
    return message


def _in_keys_words(name: Any) -> list[Any]:
    is_own = isinstance(name, str) and name.startswith("self.")
    return [way + name.removeprefix("self.") for way in _WAYS_TO_SELF] if is_own else [name]


class Options:
    def __init__(
        self, lengths: Iterable[int] | None, evaluation: bool, of_steps: dict[str, Any]
    ) -> None:
        for name in sorted(of_steps.keys() - {*_OF_STEPS}):
            known = ", ".join(["lengths", "evaluation", *_OF_STEPS])
            raise UsageError(f"there is no option {name!r}; there are {known}")
        listed = list(lengths) if isinstance(lengths, Iterable) else [0]
        if lengths is not None and not all(type(one) is int and one > 0 for one in listed):
            raise UsageError(f"`lengths` takes a list such as [128, 512], or [], not {lengths!r}")
        self.lengths = None if lengths is None else sorted(set(listed))
        if isinstance(vouched := of_steps.get("vouch"), list | tuple | set):
            of_steps["vouch"] = [one for name in vouched for one in _in_keys_words(name)]
        self.evaluation, self.of_steps = evaluation, of_steps
