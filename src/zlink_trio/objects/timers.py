"""A Spot's named timers, and the one task that notices when any is due."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import logging
from collections.abc import Iterator
from math import inf
from typing import TYPE_CHECKING, Any, Final

import attrs
import trio

from zlink_trio.contracts import ConfigurationError, FrameworkError
from zlink_trio.contracts.origin import current_origin
from zlink_trio.objects import callbacks
from zlink_trio.objects.blueprints import Call
from zlink_trio.objects.marks import Overrun, Tick, TimerMark
from zlink_trio.objects.records import label, wall_time
from zlink_trio.objects.turns import Turn, Turns

if TYPE_CHECKING:
    from zlink_trio.objects.spot_cell import SpotCell

log = logging.getLogger("zlink.objects")

_RETRY_SECONDS: Final = 0.5  # Before a one-shot runs again because its turn could not be saved.
_ROUNDING: Final = 1e-9


def stored_mark(fields: dict[str, Any]) -> TimerMark:
    return TimerMark(*(fields[field.name] for field in attrs.fields(TimerMark)))


class Timer:
    """``due`` is the nominal time of the slot after ``scheduled``."""

    __slots__ = (
        "callback",
        "delivered",
        "due",
        "entry",
        "mark",
        "method",
        "name",
        "ran_until",
        "scheduled",
        "spot",
        "wall_due",
    )

    def __init__(self, spot: SpotCell, name: str, method: str, mark: TimerMark) -> None:
        self.spot = spot
        self.name = name
        self.method = method
        self.mark = mark
        self.callback = spot.blueprint.timer_method(method)
        self.due = inf
        self.wall_due: float | None = None  # As stored: a first run that is not one period away.
        self.delivered = self.scheduled = 0
        self.entry: list[Any] | None = None

    def describe(self) -> dict[str, Any]:
        return {"method": self.method, "at": self.wall_due, **attrs.asdict(self.mark)}

    async def run(self, turns: Turns, now: float) -> bool:
        spot = self.spot
        timers = spot.clock()
        if timers.running.get(self.name) is not self:
            return True
        period = self.mark.period
        tick = self._advance(now)
        as_stored = self.describe() if self.wall_due is not None else None
        if period is None:
            timers.cancel(self.name)
        elif self.wall_due is not None:
            timers.first_run_done(self)
        turn = Turn(spot, turns, holding=True)
        turn.recurs = period is not None
        current_origin.set(turn)
        objects = spot.objects
        span = objects.meters.tick(spot, self.name) if objects.telemetry.tracing else None
        failure = None
        try:
            await callbacks.invoke(spot, self.callback, Call(spot.instance, given=tick))
            turn.settle()
        except FrameworkError as error:
            failure = error
            turn.undo()
            callbacks.report(spot, f"the timer {self.name!r}", error)
            self._after_failure(timers, as_stored)
            turn.conclude()
        if span is not None:
            span.end(failure)
        if period is not None and timers.running.get(self.name) is self:
            if self.mark.overrun is Overrun.DELAY_NEXT_TICK:
                self.due = objects.alarms.now() + period
            objects.ticker.add(self)
        if objects.after_turn is not None:
            objects.after_turn(spot)
        return turn.step_aside()

    def _after_failure(self, timers: Timers, as_stored: dict[str, Any] | None) -> None:
        """A rollback may have brought this run back. A successor that the run started stays."""
        running = timers.running.get(self.name)
        if running is self or (running is not None and running.describe() == as_stored):
            timers.cancel(self.name)
            if self.mark.period is not None and not self.mark.stop_on_error:
                timers.running[self.name] = self

    def _advance(self, now: float) -> Tick:
        mark = self.mark
        skipped = 0
        if mark.period is not None and mark.overrun is not Overrun.DELAY_NEXT_TICK:
            behind = int((now - self.due) / mark.period + _ROUNDING)
            kept = mark.max_catch_up - 1 if mark.overrun is Overrun.CATCH_UP_BOUNDED else 0
            skipped = max(0, behind - kept)
        nominal = self.due + skipped * (mark.period or 0)
        self.due = nominal + (mark.period or inf)
        self.delivered += 1
        self.scheduled += 1 + skipped
        return Tick(self.name, self.delivered, self.scheduled, skipped, max(0.0, now - nominal))


class Timers:
    __slots__ = ("_header", "_keeping", "_spot", "running")

    def __init__(self, spot: SpotCell) -> None:
        self._spot = spot
        self.running: dict[str, Timer] = {}
        self._header: dict[str, Any] | None = None
        self._keeping = False

    @property
    def has_one_shot(self) -> bool:
        return any(timer.mark.period is None for timer in self.running.values())

    def start_declared(self) -> None:
        for name, mark in self._spot.blueprint.timers.items():
            self.start(name, name, mark, mark.period or 0)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """In the block, starting a timer again with the same settings leaves its time alone."""
        self._keeping = True
        try:
            yield
        finally:
            self._keeping = False

    def start(self, name: str, method: str, mark: TimerMark, delay: float) -> Timer:
        old = self.running.get(name)
        if self._keeping and old is not None and (old.method, old.mark) == (method, mark):
            return old
        timer = Timer(self._spot, name, method, mark)
        self.cancel(name)
        self.running[name] = timer
        timer.due = self._spot.objects.alarms.now() + delay
        if mark.period is None or delay != mark.period:
            timer.wall_due = wall_time() + delay
        self._spot.objects.ticker.add(timer)
        return timer

    def cancel(self, name: str) -> bool:
        self._header = None
        timer = self.running.pop(name, None)
        if timer is not None:
            self._spot.objects.ticker.remove(timer)
        return timer is not None

    def first_run_done(self, timer: Timer) -> None:
        timer.wall_due = self._header = None

    def stop(self) -> None:
        for name in list(self.running):
            self.cancel(name)

    def header(self) -> dict[str, Any]:
        """How the timers differ from those that the class declares."""
        if self._header is None:
            declared = self._spot.blueprint.timers
            started = {
                name: timer.describe()
                for name, timer in sorted(self.running.items())
                if timer.mark is not declared.get(name)
            }
            stopped = [name for name in declared if name not in self.running]
            self._header = {k: v for k, v in (("timers", started), ("stopped", stopped)) if v}
        return dict(self._header)

    def adopt(self, header: dict[str, Any], rolling_back: bool) -> None:
        """Make the timers what ``header`` says. Only a rollback ends those it does not name."""
        declared = self._spot.blueprint.timers
        stored, stopped = header.get("timers", {}), header.get("stopped", ())
        for name in stopped:
            self.cancel(name)
        if rolling_back:
            for name, timer in list(self.running.items()):
                if name not in stored and timer.mark is not declared.get(name):
                    self.cancel(name)
            for name, mark in declared.items():
                if name not in self.running and name not in stopped and name not in stored:
                    self.start(name, name, mark, mark.period or 0)
        for name, fields in stored.items():
            if name not in self.running or self.running[name].describe() != fields:
                self._restart(name, fields, _RETRY_SECONDS if rolling_back else 0.0)

    def _restart(self, name: str, fields: dict[str, Any], soonest: float) -> None:
        mark = stored_mark(fields)
        at = fields["at"]
        delay = (mark.period or 0) if at is None else max(soonest, at - wall_time())
        try:
            self.start(name, fields["method"], mark, delay).wall_due = at
        except ConfigurationError as error:
            log.error("the timer %r of %s is dropped: %s", name, label(self._spot.key), error)

    def progress(self) -> dict[str, tuple[float, int, int]]:
        """Where each timer stands, for a move to carry on from exactly there."""
        now = self._spot.objects.alarms.now()
        return {n: (t.due - now, t.delivered, t.scheduled) for n, t in self.running.items()}

    def carry_on(self, progress: dict[str, Any], since: float) -> None:
        ticker = self._spot.objects.ticker
        for name, (left, delivered, scheduled) in progress.items():
            if (old := self.running.get(name)) is not None and left <= _longest_wait(old):
                timer = self.start(name, old.method, old.mark, 0)
                ticker.remove(timer)
                timer.wall_due = old.wall_due
                timer.due, timer.delivered, timer.scheduled = since + left, delivered, scheduled
                ticker.add(timer)


def _longest_wait(timer: Timer) -> float:
    """A timer that ``on_initialize`` gave a shorter period does not wait out the old one."""
    return inf if timer.wall_due is not None else (timer.mark.period or inf) + _ROUNDING


class Ticker:
    """Puts each timer in its Spot's queue when it is due."""

    def __init__(self) -> None:
        self._heap: list[list[Any]] = []
        self._removed = 0
        self._order = itertools.count()
        self._sleep = trio.CancelScope()

    def add(self, timer: Timer) -> None:
        entry = timer.entry = [timer.due, next(self._order), timer]
        heapq.heappush(self._heap, entry)
        if self._heap[0] is entry and timer.due < self._sleep.deadline:
            self._sleep.deadline = timer.due

    def remove(self, timer: Timer) -> None:
        if timer.entry is not None:
            timer.entry[2] = None
            timer.entry = None
            self._removed += 1
            if self._removed > 64 + len(self._heap) // 2:
                self._heap[:] = [entry for entry in self._heap if entry[2] is not None]
                heapq.heapify(self._heap)
                self._removed = 0

    async def run(self) -> None:
        heap = self._heap
        while True:
            with trio.CancelScope(deadline=heap[0][0] if heap else inf) as self._sleep:
                await trio.sleep_forever()
            now = trio.current_time()
            while heap and heap[0][0] <= now:
                timer = heapq.heappop(heap)[2]
                if timer is None:
                    self._removed -= 1
                else:
                    timer.entry = None
                    timer.spot.turns.push(timer)
