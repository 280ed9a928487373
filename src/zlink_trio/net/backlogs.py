"""A cap on what many connections together keep for peers that are behind."""

from __future__ import annotations

import errno
from collections import OrderedDict
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zlink_trio.net.connection import Connection


class Backlogs:
    """Past ``limit`` bytes, the peers that have gone longest without taking any are cut off.

    The last one never is, so a message of any size can be sent. The others' ``error`` is ENOBUFS.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.total = 0
        self._sizes: OrderedDict[Connection, int] = OrderedDict()

    def hold(self, connection: Connection, size: int) -> None:
        """``connection`` now keeps ``size`` bytes. It goes last if it kept none before."""
        sizes = self._sizes
        self.total += size - sizes.get(connection, 0)
        sizes[connection] = size
        while self.total > self.limit and len(sizes) > 1:
            slowest = next(iter(sizes))
            self.release(slowest)
            slowest.abort(OSError(errno.ENOBUFS, f"slow peers held over {self.limit} bytes"))

    def release(self, connection: Connection) -> None:
        self.total -= self._sizes.pop(connection, 0)
