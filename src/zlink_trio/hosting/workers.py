"""The bounded pool of threads for blocking work."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, TypeVarTuple

import attrs
import trio

from zlink_trio.contracts import CapacityExceeded, DeadlineExceeded

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


@attrs.define
class WorkerOptions:
    max_threads: int = max(8, 2 * (os.cpu_count() or 1))
    max_queue_length: int = 1024


class Workers:
    """Runs blocking functions off the loop."""

    def __init__(self, options: WorkerOptions) -> None:
        self._threads = trio.CapacityLimiter(options.max_threads)
        self._limit = options.max_threads + options.max_queue_length
        self._jobs = 0

    async def run(
        self,
        function: Callable[[*Arguments], T],
        *arguments: *Arguments,
        timeout: float | None = None,
    ) -> T:
        """Call ``function`` in a thread, and give its result or exception.

        A full queue raises ``CapacityExceeded``. A thread cannot be interrupted: after a timeout
        (``DeadlineExceeded``) or a cancellation it keeps its place in the pool until it returns,
        and its result is dropped.
        """
        if self._jobs >= self._limit:
            raise CapacityExceeded("the worker queue is full")
        self._jobs += 1
        try:
            with trio.move_on_after(math.inf if timeout is None else timeout):
                return await trio.to_thread.run_sync(
                    function, *arguments, limiter=self._threads, abandon_on_cancel=True
                )
            raise DeadlineExceeded(f"the worker took over {timeout:g} s", may_have_run=True)
        finally:
            self._jobs -= 1

    def offloaded(self, function: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
        """``function`` as an async function that runs in the pool."""
        return functools.partial(self.run, function)
