"""A task's wait for one answer, with a deadline but no cancel scope."""

from __future__ import annotations

from math import inf
from typing import Protocol

from trio import current_effective_deadline
from trio.lowlevel import Abort, Task, checkpoint, current_task, reschedule, wait_task_rescheduled

from zlink_trio.contracts import DeadlineExceeded, FrameworkError
from zlink_trio.net.alarms import Alarm, Alarms


class ReplyTo(Protocol):
    """Where an answer goes. One method is called, once, and must not block."""

    def reply(self, head: bytes, body: bytes) -> None: ...

    def fail(self, error: FrameworkError) -> None: ...


def call_deadline(now: float, timeout: float) -> float:
    """When a call must end: after ``timeout``, or with the enclosing cancel scope if sooner."""
    enclosing = current_effective_deadline()
    own = now + timeout
    return own if own < enclosing else enclosing


def no_reply_in_time() -> DeadlineExceeded:
    return DeadlineExceeded("no reply came in time", may_have_run=True)


class Waiter(Alarm):
    """A ``ReplyTo`` for a calling task. The first answer stands; later ones are ignored."""

    __slots__ = ("_answer", "_task")

    def __init__(self, alarms: Alarms, deadline: float) -> None:
        Alarm.__init__(self, alarms)
        self._answer: tuple[bytes, bytes] | FrameworkError | None = None
        self._task: Task | None = None
        if deadline != inf:
            self.set(deadline)

    def reply(self, head: bytes, body: bytes) -> None:
        self._settle((head, body))

    def fail(self, error: FrameworkError) -> None:
        self._settle(error)

    def ring(self) -> None:
        self._settle(no_reply_in_time())

    async def wait(self) -> tuple[bytes, bytes]:
        """The reply's head and body. Raises the error, or ``DeadlineExceeded``. Call it once."""
        if self._answer is None:
            self._task = current_task()
            await wait_task_rescheduled(self._abort)
        else:
            await checkpoint()
        if type(self._answer) is tuple:
            return self._answer
        assert isinstance(self._answer, FrameworkError)
        try:
            raise self._answer
        finally:  # The traceback holds this waiter; a cycle would keep the callers' messages too.
            self._answer = b"", b""

    def _settle(self, answer: tuple[bytes, bytes] | FrameworkError) -> None:
        if self._answer is None:
            self._answer = answer
            if self.deadline != inf:
                self.clear()
            if self._task is not None:
                reschedule(self._task)

    def _abort(self, raise_cancel: object) -> Abort:
        self._task = None
        self.clear()
        return Abort.SUCCEEDED
