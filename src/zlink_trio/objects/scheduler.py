"""The tasks that run turns.

Most turns never suspend, so one task can serve many queues in a row. Another always stands by: if
the first suspends inside a turn, each queue still waiting gets a task of its own. A runner
ends once its context holds more than the current turn, so that no turn sees a context variable
that an earlier one left set.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from contextvars import Context
from typing import TYPE_CHECKING, Final

import trio

from zlink_trio.contracts.origin import current_origin
from zlink_trio.objects.cells import Cell
from zlink_trio.objects.turns import Grant, Turns

if TYPE_CHECKING:
    from zlink_trio.objects.runtime import Objects

# One queue gives way after a slice, and all of them give the loop back after a pass.
_SLICE_SECONDS: Final = 0.0005
_DURABLE_SLICE_SECONDS: Final = 0.001  # Each slice costs a write.
_SLICE_JOBS: Final = 256
_PASS_SECONDS: Final = 0.01
_RESTING_PASSES: Final = 2
_MAX_IDLE_RUNNERS: Final = 32


class Scheduler:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._ready: deque[Turns] = deque()
        self._resting: list[Turns] = []
        self._shares: dict[Turns, float] = {}
        self._served = 0.0  # Seconds spent in turns.
        self._frozen: list[Turns] = []
        self._idle: list[trio.lowlevel.Task] = []
        self._coming = 0  # Runners that will look at the ready queues in the next loop pass.
        self._inside_turn = False  # Seen by another runner, it means that the last one suspended.
        self._shields: dict[trio.CancelScope, None] = {}
        self._stopped = False

    def wake(self, turns: Turns) -> None:
        self._ready.append(turns)
        if not self._coming:
            self._call_runner()

    def thaw(self) -> None:
        frozen, self._frozen = self._frozen, []
        for turns in frozen:
            self.wake(turns)

    @contextlib.contextmanager
    def shielded(self) -> Iterator[None]:
        """A block that only the end of the host can cancel."""
        with trio.CancelScope(shield=not self._stopped) as scope:
            self._shields[scope] = None
            try:
                yield
            finally:
                del self._shields[scope]

    def stop(self) -> None:
        self._stopped = True
        for scope in self._shields:
            scope.shield = False

    def _call_runner(self) -> None:
        self._coming += 1
        if self._idle:
            trio.lowlevel.reschedule(self._idle.pop())
        else:
            self._objects.spawn(self._run)

    async def _run(self) -> None:
        objects = self._objects
        now, ready = objects.alarms.now, self._ready
        task = trio.lowlevel.current_task()
        context = task.context
        current_origin.set(None)

        def stop_idling(raise_cancel: object) -> trio.lowlevel.Abort:
            self._idle.remove(task)
            return trio.lowlevel.Abort.SUCCEEDED

        while True:
            self._coming -= 1
            while self._inside_turn and self._coming < len(ready) - 1:
                self._call_runner()
            time = now()
            pass_end = time + _PASS_SECONDS
            for _ in range(len(ready)):
                if not ready or time > pass_end or len(context) > 1:
                    break
                turns = ready.popleft()
                if (ready or self._resting) and not self._coming:
                    self._call_runner()
                self._inside_turn = True
                began, time = time, await self._serve(turns, time, context)
                self._served += time - began
                self._inside_turn = False
            if ready and not self._coming:
                self._call_runner()
            if self._resting:
                await self._rest()
            if len(self._idle) >= _MAX_IDLE_RUNNERS or len(context) > 1:
                return
            self._idle.append(task)
            await trio.lowlevel.wait_task_rescheduled(stop_idling)

    async def _rest(self) -> None:
        """Queues that used up their slice sit out the passes that a quiet one's answer takes.

        They then get as long as the loop's other work took. If that was a large room's broadcast
        going out, the next ones share one write to each client.
        """
        resting, self._resting = self._resting, []
        now = self._objects.alarms.now
        began, served = now(), self._served
        for _ in range(_RESTING_PASSES):
            await trio.lowlevel.checkpoint()
        share = min(now() - began - (self._served - served), _PASS_SECONDS) / len(resting)
        for turns in resting:
            self._shares[turns] = share
            self.wake(turns)

    async def _serve(self, turns: Turns, time: float, context: Context) -> float:
        """Run the jobs of one queue for a slice of time. Gives the time afterwards."""
        now, fence = self._objects.alarms.now, self._objects.fence
        usual = _SLICE_SECONDS if turns.ledger is None else _DURABLE_SLICE_SECONDS
        slice_end = time + max(usual, self._shares.pop(turns, 0.0))
        for _ in range(_SLICE_JOBS):
            if time >= fence.open_until:
                fence.frozen = True
                self._frozen.append(turns)
                for job in list(turns.queue or ()):
                    if isinstance(job, Cell):
                        job.refuse_waiting()
                return time
            job = turns.next_job()
            if job is None:
                turns.busy = False
                return time
            if type(job) is Grant:
                if job.hand_over():
                    return time
                continue
            kept = await job.run(turns, time)
            time = job.ran_until = now()
            if not kept:
                return time
            if time > slice_end or len(context) > 1:
                break
        self._resting.append(turns)
        return time
