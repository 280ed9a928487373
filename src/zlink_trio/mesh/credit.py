"""Back-pressure: how much one peer may have unfinished at another, lane by lane.

The sender keeps a ``Credit`` and the receiver a ``Debt`` for each lane. A message may leave while
the lane is below both of its limits, so one message of any size always fits an empty lane.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from zlink_trio.contracts import DeadlineExceeded, FrameworkError
from zlink_trio.mesh import wire
from zlink_trio.mesh.waiter import Waiter
from zlink_trio.net.alarms import Alarms

if TYPE_CHECKING:
    from zlink_trio.mesh.link import Link

MAX_WAITING: Final = 16384
OBJECT_LANE: Final = "objects"


def _no_room() -> DeadlineExceeded:
    return DeadlineExceeded("the receiver had no room for the message in time")


class _Queued(Waiter):
    __slots__ = ("_queue", "write")

    def __init__(self, credit: Credit, deadline: float, write: Callable[[], object]) -> None:
        super().__init__(credit._alarms, deadline)
        self.write = write
        self._queue = credit._waiting
        self._queue[self] = None

    def clear(self) -> None:
        """Leave the queue in the step that ends the wait, so that nothing goes out after it."""
        super().clear()
        self._queue.pop(self, None)

    def _settle(self, answer: tuple[bytes, bytes] | FrameworkError) -> None:
        self.clear()  # A plain waiter skips this once its alarm has rung, or if it has none.
        super()._settle(answer)

    def ring(self) -> None:
        self.fail(_no_room())


class Credit:
    """What the sender may still send. Nobody waits while it is ``open``."""

    __slots__ = ("_alarms", "_waiting", "bytes", "messages", "open")

    def __init__(self, alarms: Alarms, messages: int, size: int) -> None:
        self._alarms = alarms
        self._waiting: OrderedDict[_Queued, None] = OrderedDict()
        self.messages = messages
        self.bytes = size
        self.open = True

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def spend(self, size: int) -> None:
        self.messages -= 1
        self.bytes -= size
        if self.messages <= 0 or self.bytes <= 0:
            self.open = False

    def refund(self, messages: int, size: int) -> None:
        self.messages += messages
        self.bytes += size
        self.open = self.messages > 0 and self.bytes > 0
        while self.open and self._waiting:
            queued = next(iter(self._waiting))
            queued.reply(b"", b"")
            queued.write()

    async def wait(self, deadline: float, write: Callable[[], object]) -> None:
        """Wait in line. ``write`` is called when the turn comes, and never after a failure."""
        if len(self._waiting) >= MAX_WAITING:
            raise _no_room()
        await _Queued(self, deadline, write).wait()

    def fail_waiting(self, error: FrameworkError) -> None:
        for queued in list(self._waiting):
            queued.fail(error.copy())


class Debt:
    """What the receiver owes. It pays once a loop pass, while half of the lane is in use."""

    __slots__ = (
        "_bytes",
        "_done_bytes",
        "_done_messages",
        "_due",
        "_lane",
        "_link",
        "_max_bytes",
        "_max_messages",
        "_messages",
        "_pressed",
    )

    def __init__(self, link: Link, lane: str, messages: int, size: int) -> None:
        self._link = link
        self._lane = lane
        self._max_messages = messages
        self._max_bytes = size
        self._messages = self._bytes = self._done_messages = self._done_bytes = 0
        self._pressed = self._due = False

    def incur(self, size: int) -> None:
        full = self._pressed and (
            self._messages >= self._max_messages or self._bytes >= self._max_bytes
        )
        if full and self._lane != OBJECT_LANE:
            raise wire.WireError("the peer sent more than its credit allows")
        self._messages += 1
        self._bytes += size
        if self._messages * 2 >= self._max_messages or self._bytes * 2 >= self._max_bytes:
            self._pressed = True
            if self._done_messages and not self._due:
                self._pay_soon()

    def finish(self, size: int) -> None:
        self._done_messages += 1
        self._done_bytes += size
        if self._pressed and not self._due:
            self._pay_soon()

    def _pay_soon(self) -> None:
        self._due = True
        self._link.defer(self._pay)

    def _pay(self) -> None:
        self._due = False
        record = wire.dump(self._lane, self._done_messages, self._done_bytes)
        self._messages -= self._done_messages
        self._bytes -= self._done_bytes
        self._done_messages = self._done_bytes = 0
        self._pressed = self._messages * 2 >= self._max_messages or (
            self._bytes * 2 >= self._max_bytes
        )
        self._link.write(wire.CREDIT, 0, 0.0, record, b"")
