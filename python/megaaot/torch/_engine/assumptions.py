"""What a recording assumes: the answers that its call got from the GPU, or drew on the host.

A step that reads a mask or tosses a coin has a recording for each path that it has taken. No call
knows its answers beforehand. So it tries a recording, which stops at the first answer that differs,
with nothing changed. That answer then rules out some recordings, and the call tries another.
"""

import json
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from megaaot._errors import UsageError
from megaaot.torch._calls.trees import field_name


class Assumption(NamedTuple):
    asker: str  # the function that reads or draws
    answer: Any  # a number, or a list of them
    output: str | None = None  # where the graph leaves the real answer, unless the host has it


class UnmetError(Exception):
    """A launch has stopped at this assumption, with nothing changed."""

    def __init__(self, index: int, answer: Any) -> None:
        super().__init__(index, answer)
        self.index, self.answer = index, answer


class UnservedError(UsageError):
    """A launch can't serve this call's values, and has changed nothing. The call runs plainly."""


def joined(list_text: str, assumptions: Sequence[Assumption]) -> str:
    """The list that is stored with a bundle: its read list, and then a line of its assumptions."""
    return f"{list_text}\n{json.dumps(assumptions)}" if assumptions else list_text


def split(stored: str) -> tuple[str, list[Assumption]]:
    list_text, _, rest = stored.partition("\n")
    return list_text, [Assumption(*one) for one in json.loads(rest or "[]")]


def _question(earlier: Sequence[Assumption], asker: str) -> tuple[str, ...]:
    """Identifies a question by the answers that lead to it, and by who asks it."""
    return *(repr(one.answer) for one in earlier), asker


def _by_question(assumptions: Sequence[Assumption]) -> dict[tuple[str, ...], Any]:
    return {_question(assumptions[:n], one.asker): one.answer for n, one in enumerate(assumptions)}


class Answers:
    """What one call has learnt of its answers so far."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, ...], Any] = {}  # by its launches
        self._known = self._found  # and by a recording of it, until a launch says otherwise
        self._last: Hashable = None
        self.is_hopeless = False  # whether its launches contradict each other

    def learn(self, assumptions: Sequence[Assumption], unmet: UnmetError) -> None:
        failed = assumptions[unmet.index]
        found = _by_question([*assumptions[: unmet.index], failed._replace(answer=unmet.answer)])
        *_, (question, answer) = found.items()
        # The host's answers are checked first, so the GPU's before one of those are still unknown.
        found = found if failed.output else {question: answer}
        changes = any(repr(self._found.get(k, one)) != repr(one) for k, one in found.items())
        self._found |= found
        self._known, self._last = self._found, (question, repr(answer))
        self.is_hopeless = changes or self.allows(assumptions)

    def found(self, earlier: Sequence[Assumption], asker: str, default: Any) -> Any:
        """The answer that a launch has found, for a recording to take."""
        return self._found.get(_question(earlier, asker), default)

    def adopt(self, assumptions: Sequence[Assumption]) -> None:
        """Takes the answers that the call has just been recorded with, to find that bundle."""
        self._known = _by_question(assumptions) | self._found
        if not self.allows(assumptions):
            raise UsageError(
                f"{assumptions[-1].asker} gets one answer while it is recorded and another at a "
                "launch; make that choice outside the step, and pass it as an argument"
            )

    def allows(self, assumptions: Sequence[Assumption]) -> bool:
        return not self._known or self.fields(assumptions) == Answers().fields(assumptions)

    def fields(self, assumptions: Sequence[Assumption]) -> dict[str, str]:
        """For the key: each answer that is known, and otherwise the one that is assumed."""
        return {
            f"answer:{len(question)}:{field_name(question[-1])}": repr(
                self._known.get(question, one)
            )
            for question, one in _by_question(assumptions).items()
        }

    def last(self) -> Hashable:
        """Tells the paths of one shape apart: the last answer that stopped a launch, if any has."""
        return self._last
