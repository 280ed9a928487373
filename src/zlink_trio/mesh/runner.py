"""Runs handlers concurrently, starting them in arrival order, on tasks that are used again.

Spawning a task costs more than a small request does. So a task runs one job after another for as
long as none blocks, and while jobs are queued another task is always about to wake, in case one
does. The more jobs in a row have blocked, the more tasks are woken.
"""

from __future__ import annotations

import contextvars
from collections import deque
from collections.abc import Callable
from typing import Protocol

import trio

from zlink_trio.mesh.wakeup import Wakeup

_MAX_IDLE_TASKS = 256
_JOBS_PER_PASS = 256
_SECONDS_PER_PASS = 0.001


class Job(Protocol):
    @property
    def size(self) -> int: ...

    async def run(self) -> None:
        """Do the work. It raises only to be cancelled."""

    def abandon(self) -> None:
        """The runner has closed, and will never start this job."""


class Runner:
    def __init__(self, now: Callable[[], float]) -> None:
        self.queue: deque[Job] = deque()
        self.closed = True
        self._now = now
        self._idle: list[Wakeup] = []
        self._waking = 0
        self._started = 0
        self._blocked_in_a_row = 0

    def submit(self, job: Job) -> None:
        self.queue.append(job)
        if not self._waking:
            self._wake()

    async def run(self, task_status: trio.TaskStatus[None], on_close: Callable[[], None]) -> None:
        self._context = contextvars.copy_context()
        async with trio.open_nursery() as self._nursery:
            try:
                self.closed = False
                task_status.started()
                await trio.sleep_forever()
            finally:
                self.closed = True
                on_close()
                while self.queue:
                    self.queue.popleft().abandon()

    def _wake(self) -> None:
        self._waking += 1
        if self._idle:
            self._idle.pop().set()
        else:
            self._context.run(self._spawn)

    def _spawn(self) -> None:
        self._nursery.start_soon(self._work, name="channel handlers")

    async def _work(self) -> None:
        queue, now, wakeup = self.queue, self._now, Wakeup()
        context = trio.lowlevel.current_task().context
        while not self.closed:
            self._waking -= 1
            pause_at, last = now() + _SECONDS_PER_PASS, self._started + _JOBS_PER_PASS
            while queue:
                job = queue.popleft()
                self._blocked_in_a_row += 1
                while self._waking < self._blocked_in_a_row and self._waking < len(queue):
                    self._wake()
                ticket = self._started = self._started + 1
                await job.run()
                if self._started == ticket:
                    self._blocked_in_a_row = 0
                if context != self._context:  # The next job must not see what this one set.
                    return
                if ticket >= last or now() > pause_at or self.closed:
                    break
            if len(self._idle) >= _MAX_IDLE_TASKS:
                return
            self._idle.append(wakeup)
            await wakeup.wait()
