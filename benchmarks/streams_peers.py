"""The Python peers, on uvloop: ``python -m benchmarks.streams_peers websockets|socketio PORT``."""

from __future__ import annotations

import collections
import sys
from typing import Any

import orjson
import uvloop


async def serve_websockets(port: int) -> None:
    from websockets.asyncio.server import ServerConnection, broadcast, serve

    rooms: dict[str, set[ServerConnection]] = collections.defaultdict(set)
    lines: collections.Counter[str] = collections.Counter()

    async def member(connection: ServerConnection) -> None:
        assert connection.request is not None
        _, room, name = connection.request.path.split("/")
        rooms[room].add(connection)
        try:
            async for message in connection:
                lines[room] += 1
                said = {"name": name, "text": orjson.loads(message)["text"], "line": lines[room]}
                broadcast(rooms[room], orjson.dumps(said))
        finally:
            rooms[room].remove(connection)

    async with serve(member, "127.0.0.1", port, compression=None) as server:
        await server.serve_forever()


def serve_socketio(port: int) -> None:
    import socketio
    from aiohttp import web

    class Json:
        loads = staticmethod(orjson.loads)

        @staticmethod
        def dumps(value: Any, **_: Any) -> str:
            return orjson.dumps(value).decode()

    # Without async_handlers it starts no task for each event, which is its fastest setting.
    server = socketio.AsyncServer(async_mode="aiohttp", async_handlers=False, json=Json)
    lines: collections.Counter[str] = collections.Counter()

    async def echo(sid: str, request: dict[str, Any]) -> dict[str, Any]:
        lines[sid] += 1
        return {"name": sid, "text": request["text"], "line": lines[sid]}

    server.on("echo", echo)
    app = web.Application()
    server.attach(app)
    web.run_app(app, host="127.0.0.1", port=port, loop=uvloop.new_event_loop(), access_log=None)


if __name__ == "__main__":
    if sys.argv[1] == "websockets":
        uvloop.run(serve_websockets(int(sys.argv[2])))
    else:
        serve_socketio(int(sys.argv[2]))
