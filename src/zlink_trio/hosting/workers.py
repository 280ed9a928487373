"""The bounded pool of threads for blocking work.

Each thread is borrowed from ``trio.to_thread`` for as long as it has work, so ``trio.from_thread``
works inside a job. Under load a thread goes from job to job, and results return in batches.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import inspect
import math
import os
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar, TypeVarTuple

import attrs
import outcome
import trio

from zlink_trio.contracts import CapacityExceeded, DeadlineExceeded, ShuttingDown
from zlink_trio.hosting.problems import Problems
from zlink_trio.hosting.signatures import name_of

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
_Strays: TypeAlias = "dict[_Job, _Stray]"


@attrs.define
class WorkerOptions:
    """Threads start on demand. Those beyond ``min_threads`` end after ``idle_timeout`` seconds."""

    min_threads: int = 0
    max_threads: int = max(8, 2 * (os.cpu_count() or 1))
    idle_timeout: float = 60.0
    max_queue_length: int = 1024

    def _check(self, problems: Problems) -> None:
        where = "options.worker()."
        sound = [
            problems.check_number(f"{where}min_threads", self.min_threads, least=0, whole=True),
            problems.check_number(f"{where}max_threads", self.max_threads, whole=True),
        ]
        if all(sound) and self.min_threads > self.max_threads:
            problems.add(f"{where}min_threads cannot be above max_threads")
        problems.check_number(f"{where}idle_timeout", self.idle_timeout)
        problems.check_number(
            f"{where}max_queue_length", self.max_queue_length, least=0, whole=True
        )


class _Stray:
    """A running job whose caller has left. ``callers`` has that task and those above it."""

    def __init__(self, caller: trio.lowlevel.Task | None) -> None:
        self.left_at = time.perf_counter()
        self.ended = trio.Event()
        self.callers: set[trio.lowlevel.Task] = set()
        while caller is not None:
            self.callers.add(caller)
            caller = caller.parent_nursery.parent_task if caller.parent_nursery else None


class _Job:
    __slots__ = ("arguments", "context", "function", "started", "strays", "task")

    def __init__(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], strays: _Strays
    ) -> None:
        self.started = False
        self.strays = strays
        self.function = function
        self.arguments = arguments
        self.context = contextvars.copy_context()
        self.task: trio.lowlevel.Task | None = trio.lowlevel.current_task()

    def abandon(self, raise_cancel: object) -> trio.lowlevel.Abort:
        caller, self.task = self.task, None
        if self.started:  # Read after the line above, as the thread reads them the other way.
            self.strays[self] = _Stray(caller)
        return trio.lowlevel.Abort.SUCCEEDED

    def call(self) -> Any:
        self.started = True
        if self.task is None:
            return None
        result = self.context.run(self.function, *self.arguments)
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError(f"{name_of(self.function)} is async; await it instead")
        return result


class Pool:
    """The hosted service behind ``Workers``. ``jobs`` counts those queued or running."""

    def __init__(self, options: WorkerOptions) -> None:
        self.jobs = 0
        self._options = options
        self._threads = 0
        self._queue: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._done: collections.deque[tuple[_Job, outcome.Outcome[Any]]] = collections.deque()
        self._strays: _Strays = {}
        self._delivery_due = False
        self._nursery: trio.Nursery | None = None
        self._token = trio.lowlevel.current_trio_token()

    async def submit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        await trio.lowlevel.checkpoint_if_cancelled()
        options = self._options
        if self._nursery is None:
            raise ShuttingDown("the worker pool is not running")
        if self.jobs >= options.max_threads + options.max_queue_length:
            raise CapacityExceeded("the worker queue is full")
        self.jobs += 1
        if self._threads < self.jobs and self._threads < options.max_threads:
            self._threads += 1
            self._nursery.start_soon(self._keep_thread)
        job = _Job(function, arguments, self._strays)
        self._queue.put(job)
        return await trio.lowlevel.wait_task_rescheduled(job.abandon)

    def left_running(self, since: float) -> list[trio.Event]:
        """The ends of the jobs that this task, or one under it, has stopped waiting for.

        A task serves one call after another, so only those left ``since`` then count.
        """
        task, strays = trio.lowlevel.current_task(), self._strays.values()
        return [one.ended for one in strays if task in one.callers and one.left_at >= since]

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        try:
            async with trio.open_nursery() as self._nursery:
                task_status.started()
                await trio.sleep_forever()
        finally:
            self._nursery = None
            with contextlib.suppress(queue.Empty):
                while job := self._queue.get_nowait():
                    self._done.append((job, outcome.Error(ShuttingDown("the host has stopped"))))
            self._deliver()
            for _ in range(self._threads):
                self._queue.put(None)

    async def _keep_thread(self) -> None:
        unlimited = trio.CapacityLimiter(math.inf)
        while True:
            await trio.to_thread.run_sync(
                self._work, limiter=unlimited, abandon_on_cancel=True, thread_name="zlink worker"
            )
            # Decided on the loop, so that a job queued just as its thread gave up is not stranded.
            if self._threads > max(self.jobs, self._options.min_threads):
                self._threads -= 1
                return

    def _work(self) -> None:
        patience = min(self._options.idle_timeout, threading.TIMEOUT_MAX)
        with contextlib.suppress(queue.Empty, trio.RunFinishedError):
            while job := self._queue.get(timeout=patience):
                self._done.append((job, outcome.capture(job.call)))
                del job  # An idle thread must not keep its last arguments alive.
                if not self._delivery_due:
                    self._delivery_due = True
                    self._token.run_sync_soon(self._deliver)

    def _deliver(self) -> None:
        self._delivery_due = False
        while self._done:
            job, result = self._done.popleft()
            self.jobs -= 1
            if job.task is not None:
                trio.lowlevel.reschedule(job.task, result)
            elif stray := self._strays.pop(job, None):
                stray.ended.set()


class Workers:
    """Runs blocking functions off the loop."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def run(
        self,
        function: Callable[[*Arguments], T],
        *arguments: *Arguments,
        timeout: float | None = None,
    ) -> T:
        """Call ``function`` in a thread, and give its result or exception.

        A full queue raises ``CapacityExceeded``. After a timeout (``DeadlineExceeded``) or a
        cancellation, a job that is still queued never starts. A thread cannot be interrupted: a
        started job keeps its place in the pool until it returns, and its result is dropped.
        """
        result: T
        if timeout is None:
            result = await self._pool.submit(function, *arguments)
            return result
        with trio.move_on_after(timeout):
            result = await self._pool.submit(function, *arguments)
            return result
        raise DeadlineExceeded(f"the worker took over {timeout:g} s", may_have_run=True)

    def offloaded(self, function: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
        """``function`` as an async function that runs in the pool."""
        return functools.partial(self._pool.submit, function)
