"""A bound on the time that the engine may take."""

import math
import time

import numpy as np

from lastbit._engine.shards import on_any_process

_BETWEEN_VOTES = 64


class OutOfTime(Exception):
    pass


class Deadline:
    """One that `is_shared` passes at the same site in every process, as collectives need."""

    def __init__(self, seconds: float | None = None, is_shared: bool = False) -> None:
        self._end = math.inf if seconds is None else time.monotonic() + seconds
        self.is_set = seconds is not None
        self._votes, self._checks = is_shared and self.is_set, 0

    @property
    def has_passed(self) -> bool:
        """In this process."""
        return time.monotonic() >= self._end

    def check(self, needed: float = 0.0) -> None:
        """Raise `OutOfTime`, unless so many seconds are left."""
        is_late = time.monotonic() + needed >= self._end
        if self._votes:
            self._checks += 1
            is_late = self._checks % _BETWEEN_VOTES == 1 and on_any_process(np.bool_(is_late))
        if is_late:
            raise OutOfTime
