"""Decides which shapes are worth a recording.

A recording takes seconds, and saves milliseconds at each call. So only the first few *variants* are
recorded on sight. A later one runs plainly until it has come back often enough, and each needs more
calls than the last, so that recordings grow only as the square root of the calls.
"""

import collections
import warnings
from collections.abc import Hashable

from megaaot.torch import _settings

FREE_VARIANTS = 6
CALLS_PER_VARIANT = 25  # the Nth past the free ones is recorded at its N * 25th call


class Budget:
    """A variant is the shapes of a call's tensors, with the answers that choose its path."""

    def __init__(self, name: str, is_limited: bool) -> None:
        self._name = name
        self._is_limited = is_limited and not _settings.is_recording_ahead()
        self._served: set[Hashable] = set()
        self._plain_calls: collections.Counter[Hashable] = collections.Counter()

    def is_rare(self, variant: Hashable) -> bool:
        """Whether a call of it is to run plainly, unless a cache has its bundle."""
        beyond = len(self._served) + 1 - FREE_VARIANTS
        if not self._is_limited or variant in self._served:
            return False
        return self._plain_calls[variant] + 1 < beyond * CALLS_PER_VARIANT

    def has_missed(self, variant: Hashable) -> bool:
        return variant in self._plain_calls

    def serve(self, variant: Hashable) -> None:
        self._served.add(variant)

    def pass_over(self, variant: Hashable) -> None:
        if not self._plain_calls:
            warnings.warn(
                f"megaaot: '{self._name}' has met more than {FREE_VARIANTS} shapes or paths, so a "
                "rare one now runs plainly until it keeps coming back; pad batches to a few "
                "lengths, or record them all with `megaaot record`",
                stacklevel=5,
            )
        self._plain_calls[variant] += 1
