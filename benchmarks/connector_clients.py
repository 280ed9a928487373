"""Prints what one client gets done per CPU-second. With 0 callers it counts pushes.

python -m benchmarks.connector_clients zlink|websockets|socketio PORT CALLERS SIZE SECONDS

Ours decodes strictly into a class and has a timeout on each request. The peers give plain dicts,
and the websockets client has no timeouts.
"""

from __future__ import annotations

import asyncio
import itertools
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any

import orjson
import trio
import uvloop

from benchmarks.connector_servers import Line, Orjson
from zlink_trio.connector import open_connector

BURST = 100


class Work:
    def __init__(self, port: str, callers: str, size: str, seconds: str) -> None:
        self.port = port
        self.callers = int(callers) or 1
        self.line = Line("x" * int(size), 0 if int(callers) else BURST)
        self.fields = {"text": self.line.text, "copies": self.line.copies}
        self._seconds = float(seconds)
        self._replies = self._pushes = 0
        self._began = 0.0

    def count_push(self, push: object) -> None:
        self._pushes += 1

    async def repeat(self, request: Callable[[], Awaitable[object]], reply: object) -> None:
        self._began = self._began or time.process_time()
        end = time.monotonic() + self._seconds
        while time.monotonic() < end:
            assert await request() == reply
            self._replies += 1

    def report(self) -> None:
        assert self._pushes >= (self._replies - 1) * self.line.copies
        print((self._pushes or self._replies) / (time.process_time() - self._began))


async def zlink(work: Work) -> None:
    async with open_connector(f"ws://127.0.0.1:{work.port}") as client:

        async def listen() -> None:
            async for line in client.pushes(Line):
                work.count_push(line)

        async with trio.open_nursery() as listening:
            listening.start_soon(listen)
            async with trio.open_nursery() as nursery:
                for _ in range(work.callers):
                    nursery.start_soon(work.repeat, lambda: client.request(work.line), work.line)
            work.report()
            await client.aclose()


async def websockets(work: Work) -> None:
    from websockets.asyncio.client import connect

    waiting: dict[int, asyncio.Future[Any]] = {}
    numbers = itertools.count(1)
    loop = asyncio.get_running_loop()
    async with connect(f"ws://127.0.0.1:{work.port}", compression=None, proxy=None) as socket:

        async def listen() -> None:
            async for message in socket:
                number, line = orjson.loads(message)
                if number:
                    waiting.pop(number).set_result(line)
                else:
                    work.count_push(line)

        async def request() -> object:
            number = next(numbers)
            reply = waiting[number] = loop.create_future()
            await socket.send(orjson.dumps([number, work.fields]))
            return await reply

        listening = asyncio.create_task(listen())
        await asyncio.gather(*(work.repeat(request, work.fields) for _ in range(work.callers)))
        work.report()
    await listening


async def socketio(work: Work) -> None:
    from socketio import AsyncClient

    client = AsyncClient(json=Orjson)
    client.on("line", work.count_push)
    await client.connect(f"http://127.0.0.1:{work.port}", transports=["websocket"])

    def request() -> Any:
        return client.call("line", work.fields)

    await asyncio.gather(*(work.repeat(request, work.fields) for _ in range(work.callers)))
    work.report()
    await client.disconnect()


if __name__ == "__main__":
    product, work = sys.argv[1], Work(*sys.argv[2:])
    if product == "zlink":
        trio.run(zlink, work)
    else:
        uvloop.run({"websockets": websockets, "socketio": socketio}[product](work))
