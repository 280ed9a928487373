"""Timeouts kept as plain numbers, with one task to notice those that pass.

A cancel scope for each request costs more than a small request does. An ``Alarm`` that is moved
later costs one assignment: it stays in its old slot, and is filed again when that slot comes up.
"""

from __future__ import annotations

import heapq
import itertools
import logging
from math import inf

import trio

log = logging.getLogger("zlink.net")

_SLOTS_PER_SECOND = 100.0  # Slots are floats too, because mixed arithmetic is several times slower.
_RINGS_PER_PASS = 512


def clock_is_virtual() -> bool:
    """Whether trio runs on a ``MockClock``, without importing ``trio.testing``."""
    return hasattr(trio.lowlevel.current_clock(), "autojump_threshold")


class Alarm:
    """Calls ``ring`` once, within 10 ms after ``deadline``. Subclasses say what that does."""

    __slots__ = ("_alarms", "_slot", "deadline")

    def __init__(self, alarms: Alarms) -> None:
        self._alarms = alarms
        self._slot: float = inf
        self.deadline: float = inf

    def set(self, deadline: float) -> None:
        """Move the deadline. Assigning to ``deadline`` does the same if it moves no earlier."""
        self.deadline = deadline
        if deadline * _SLOTS_PER_SECOND + 1.0 < self._slot:
            self._alarms._file(self)

    def clear(self) -> None:
        """Switch the alarm off and let go of it."""
        self.deadline = inf
        if self._slot != inf:
            self._alarms._slots[self._slot].pop(self, None)
            self._slot = inf

    def ring(self) -> None:
        """React to the deadline, without blocking. It may set the alarm again."""


class Alarms:
    """The sweeper. ``now`` is the trio clock without the lookup of the running loop."""

    def __init__(self) -> None:
        self.now = trio.lowlevel.current_clock().current_time
        self._slots: dict[float, dict[Alarm, None]] = {}
        self._order: list[float] = []
        self._sleep = trio.CancelScope()

    def _file(self, alarm: Alarm) -> None:
        if alarm._slot != inf:
            self._slots[alarm._slot].pop(alarm, None)
        slot = alarm._slot = max(alarm.deadline, 0.0) * _SLOTS_PER_SECOND // 1.0 + 1.0
        try:
            self._slots[slot][alarm] = None
        except KeyError:
            self._slots[slot] = {alarm: None}
            heapq.heappush(self._order, slot)
            if self._order[0] == slot:
                self._sleep.deadline = slot / _SLOTS_PER_SECOND

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        task_status.started()
        while True:
            due = self._order[0] / _SLOTS_PER_SECOND if self._order else inf
            with trio.CancelScope(deadline=due) as self._sleep:
                await trio.sleep_forever()
            self._ring_due()

    def _ring_due(self) -> None:
        now = self.now()
        budget = _RINGS_PER_PASS
        while self._order and self._order[0] / _SLOTS_PER_SECOND <= now:
            slot = self._order[0]
            due = self._slots[slot]
            if not due:
                del self._slots[heapq.heappop(self._order)]
                continue
            if not budget:
                return
            for alarm in list(itertools.islice(due, budget)):
                budget -= 1
                if alarm in due:  # An earlier ring may have cleared it.
                    del due[alarm]
                    _ring_or_refile(alarm, slot)


def _ring_or_refile(alarm: Alarm, slot: float) -> None:
    alarm._slot = inf
    if alarm.deadline * _SLOTS_PER_SECOND >= slot:
        alarm.set(alarm.deadline)
        return
    alarm.deadline = inf
    try:
        alarm.ring()
    except Exception:
        log.exception("a timeout's action failed")
