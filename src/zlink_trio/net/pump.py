"""The one task that writes for many connections."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import trio

from zlink_trio.net import readiness
from zlink_trio.net.network import Network, Socket, SocketNetwork
from zlink_trio.net.readiness import Readiness

if TYPE_CHECKING:
    from zlink_trio.net.connection import Connection

_FLUSHES_PER_PASS = 512


class Pump:
    """Flushes each connection that was written to, once per loop pass.

    It must be running for as long as its connections are open. A connection gets a task of its
    own here only while its peer is behind. ``many`` makes waiting for input cheaper for a
    crowd of connections, and a little slower for a lone one.
    """

    def __init__(self, network: Network, *, many: bool = False) -> None:
        self.network = network
        self.nursery: trio.Nursery | None = None  # While it runs.
        self._poller = None
        if sys.platform == "linux" and many and type(network) is SocketNetwork:
            self._poller = readiness.Poller()
        self.written: list[Connection] = []
        self._sleeper = trio.lowlevel.ParkingLot()

    def watch(self, sock: Socket) -> Readiness:
        return self._poller.watch(sock) if self._poller else Readiness(self.network, sock)

    def wake(self) -> None:
        """Call this when ``written`` stops being empty."""
        self._sleeper.unpark_all()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with self.running():
            task_status.started()
            await trio.sleep_forever()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run to the very end of the block, so that cancelled tasks in it can still close well."""
        scope = trio.CancelScope()
        async with trio.open_nursery() as nursery:
            try:
                await nursery.start(self._work, scope)
                scope.shield = True  # Not before: a cancelled start waits for its task to end.
                yield
            finally:
                self.nursery = None
                scope.cancel()

    async def _work(self, scope: trio.CancelScope, task_status: trio.TaskStatus[None]) -> None:
        with scope:
            async with trio.open_nursery() as self.nursery:
                if self._poller is not None:
                    await self.nursery.start(self._poller.run)
                task_status.started()
                while True:
                    if self.written:
                        await trio.lowlevel.checkpoint()
                    else:
                        await self._sleeper.park()
                    batch = self.written[:_FLUSHES_PER_PASS]
                    del self.written[:_FLUSHES_PER_PASS]
                    for connection in batch:
                        connection.flush()
