"""Counts the one-way messages of a link, so that its end can say what became of them."""

from __future__ import annotations

from zlink_trio.contracts import FrameworkError
from zlink_trio.mesh.waiter import ReplyTo


class Tally:
    """Of those ``written``, some were ``sent``, and the peer has ``confirmed`` reading some."""

    __slots__ = ("confirmed", "read", "sent", "written")

    def __init__(self) -> None:
        self.written = self.sent = self.confirmed = 0
        self.read = 0  # Of the peer's.

    @property
    def unconfirmed(self) -> int:
        return self.written - self.confirmed

    def settle(self, read_by_peer: int) -> None:
        """Take the count of the peer's goodbye. It reads nothing after that."""
        self.sent = self.confirmed = max(0, min(read_by_peer, self.written))

    def losses(self) -> tuple[int, int]:
        """How many surely did not arrive, and how many more may not have."""
        return self.written - self.sent, max(0, self.sent - self.confirmed)


class Receipt:
    """Takes the answer to a ping, which confirms all that was written before the ping."""

    __slots__ = ("_tally", "_waiter", "_written")

    def __init__(self, tally: Tally, waiter: ReplyTo | None) -> None:
        self._tally = tally
        self._written = tally.written
        self._waiter = waiter

    def reply(self, head: bytes, body: bytes) -> None:
        self._tally.confirmed = self._written
        if self._waiter is not None:
            self._waiter.reply(head, body)

    def fail(self, error: FrameworkError) -> None:
        if self._waiter is not None:
            self._waiter.fail(error)
