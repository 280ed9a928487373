"""A connection in the shape that libraries such as trio-websocket take."""

from __future__ import annotations

import trio

from zlink_trio.net.connection import READ_SIZE, Connection


class ConnectionStream(trio.abc.Stream):
    """What it sends stays in order with direct writes to the connection.

    ``aclose`` only calls ``close``: the connection's owner still finishes it.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        if self._connection.closing:
            raise trio.BrokenResourceError from self._connection.error
        self._connection.send(bytes(data))
        await self._connection.drained()

    async def wait_send_all_might_not_block(self) -> None:
        await self._connection.drained()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        size = max_bytes or READ_SIZE
        data = await self._connection.receive()
        if len(data) > size:
            self._connection.unread(data[size:])
        return data[:size]

    async def aclose(self) -> None:
        self._connection.close()
        await trio.lowlevel.checkpoint()
