"""The client's connections, each in an httpx transport of its own.

httpx's own pool looks at every connection and waiter at each change. It also loses a place for
good when a call fails or is cancelled at the wrong moment, as in a TLS handshake through a proxy.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any

import httpx
import trio

from zlink_trio.contracts import CapacityExceeded, InvalidOperation
from zlink_trio.http_client.replies import Call

_IDLE_SECONDS = 5.0  # Below the time for which common servers keep a connection.


class Line:
    """Carries one request at a time, and connects when it has to."""

    def __init__(self, transport: httpx.AsyncHTTPTransport) -> None:
        self._transport = transport
        self._stream: Any = None
        self.idle_since = 0.0

    async def send(self, request: httpx.Request) -> httpx.Response:
        request.extensions["trace"] = self._note_stream
        try:
            return await self._transport.handle_async_request(request)
        except BaseException:
            await self.hang_up()
            raise

    async def _note_stream(self, event: str, details: dict[str, Any]) -> None:
        """httpx would leave the socket open if a TLS handshake is cancelled."""
        if event == "connection.connect_tcp.complete":
            self._stream = details["return_value"]

    async def hang_up(self) -> None:
        with trio.move_on_after(1, shield=True):
            await self._transport.aclose()
            if self._stream is not None:
                await self._stream.aclose()


class Pool:
    def __init__(
        self, transport: Callable[[], httpx.AsyncHTTPTransport], size: int, max_waiting: int
    ) -> None:
        self.is_open = False
        self._transport = transport
        self._slots = trio.Semaphore(size)
        self._max_waiting = max_waiting
        self._idle: deque[Line] = deque()  # Longest idle first.
        self._lent: set[Line] = set()

    def check_open(self) -> None:
        if not self.is_open:
            raise InvalidOperation(
                "the HTTP client is not open: use it in `async with`, or register its factory"
            )

    @contextlib.asynccontextmanager
    async def borrow(self, call: Call) -> AsyncIterator[Line]:
        slots, idle = self._slots, self._idle
        if not slots.value and slots.statistics().tasks_waiting >= self._max_waiting:
            raise call.error(CapacityExceeded, "too many HTTP calls are waiting for a connection")
        with call.step():
            await slots.acquire()
        try:
            while idle and trio.current_time() - idle[0].idle_since > _IDLE_SECONDS:
                await idle.popleft().hang_up()
            self.check_open()
            line = idle.pop() if idle else Line(self._transport())
            self._lent.add(line)
            try:
                yield line
            finally:
                self._lent.remove(line)
                line.idle_since = trio.current_time()
                idle.append(line)
                if not self.is_open:  # It may have connected after ``aclose`` had passed it.
                    await line.hang_up()
        finally:
            slots.release()

    async def aclose(self) -> None:
        self.is_open = False
        for line in [*self._idle, *self._lent]:
            await line.hang_up()
