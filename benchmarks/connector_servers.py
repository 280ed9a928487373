"""Each answers a ``Line`` with itself, after pushing it ``copies`` times.

python -m benchmarks.connector_servers zlink|websockets|socketio PORT
"""

from __future__ import annotations

import sys
from typing import Any

import attrs
import orjson
import trio
import uvloop

import zlink_trio as zl


@attrs.frozen
class Line(zl.Request["Line"]):
    text: str
    copies: int


class Orjson:
    loads = staticmethod(orjson.loads)

    @staticmethod
    def dumps(value: Any, **_: Any) -> str:
        return orjson.dumps(value).decode()


def zlink(port: int) -> None:
    class Echo(zl.Session):
        @zl.handler
        def line(self, line: Line) -> Line:
            for _ in range(line.copies):
                self.context.push(line)
            return line

    url = f"ws://127.0.0.1:{port}"
    app = zl.App()
    app.add_zlink_framework(lambda options: options.add_stream_node("a").listen(url).session(Echo))
    trio.run(app.run)


def websockets(port: int) -> None:
    from websockets.asyncio.server import ServerConnection, serve

    async def echo(connection: ServerConnection) -> None:
        async for message in connection:
            _, line = orjson.loads(message)
            for _ in range(line["copies"]):
                await connection.send(orjson.dumps([0, line]))
            await connection.send(message)

    async def main() -> None:
        async with serve(echo, "127.0.0.1", port, compression=None) as server:
            await server.serve_forever()

    uvloop.run(main())


def socketio(port: int) -> None:
    from aiohttp import web
    from socketio import AsyncServer

    server = AsyncServer(async_mode="aiohttp", async_handlers=False, json=Orjson)

    async def echo(sid: str, line: dict[str, Any]) -> dict[str, Any]:
        for _ in range(line["copies"]):
            await server.emit("line", line, to=sid)
        return line

    server.on("line", echo)
    app = web.Application()
    server.attach(app)
    web.run_app(app, host="127.0.0.1", port=port, loop=uvloop.new_event_loop(), access_log=None)


if __name__ == "__main__":
    {"zlink": zlink, "websockets": websockets, "socketio": socketio}[sys.argv[1]](int(sys.argv[2]))
