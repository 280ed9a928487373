"""The cheapest way for synchronous code to wake one task."""

from __future__ import annotations

from trio.lowlevel import Abort, Task, checkpoint, current_task, reschedule, wait_task_rescheduled


class Wakeup:
    """An event for a single waiting task that clears itself as the task wakes."""

    __slots__ = ("_is_set", "_task")

    def __init__(self) -> None:
        self._is_set = False
        self._task: Task | None = None

    def set(self) -> None:
        self._is_set = True
        if self._task is not None:
            reschedule(self._task)
            self._task = None

    async def wait(self) -> None:
        if self._is_set:
            await checkpoint()
        else:
            self._task = current_task()
            await wait_task_rescheduled(self._abort)
        self._is_set = False

    def _abort(self, raise_cancel: object) -> Abort:
        self._task = None
        return Abort.SUCCEEDED
