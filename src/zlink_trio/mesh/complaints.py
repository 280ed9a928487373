"""Logs faults that are likely to repeat, without flooding the log."""

from __future__ import annotations

import logging
from collections.abc import Callable
from math import inf

log = logging.getLogger("zlink.mesh")

_PERIOD = 60.0
_TEXTS_PER_PERIOD = 100


class Complaints:
    """Each text is logged once a minute at most."""

    def __init__(self, owner: str, now: Callable[[], float]) -> None:
        self._owner = owner
        self._now = now
        self._said: set[str] = set()
        self._forget_at = -inf

    def say(self, text: str, level: int = logging.WARNING) -> None:
        if self._now() > self._forget_at:
            self._said, self._forget_at = set(), self._now() + _PERIOD
        if text not in self._said and len(self._said) < _TEXTS_PER_PERIOD:
            self._said.add(text)
            log.log(level, "%s: %s", self._owner, text)
