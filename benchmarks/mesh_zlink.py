"""Our side of the mesh rows, with default settings."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import attrs
import trio
from google.protobuf.wrappers_pb2 import StringValue

import zlink_trio as zl
from benchmarks.mesh_load import Tally, arguments, report_delivered

args = arguments()
SECRET = "benchmark" if args.keys else None
ENDPOINT = f"tcp://127.0.0.1:{args.port}"
received = 0


@attrs.frozen
class Text:
    value: str


@attrs.frozen
class Count(zl.Request[int]):
    pass


TEXT = "x" * args.size
MESSAGE: Any = {"protobuf": StringValue(value=TEXT), "raw": TEXT.encode()}.get(
    args.codec, Text(TEXT)
)
Message = type(MESSAGE)


async def echo(message: Message) -> Message:
    return message


async def take(message: Message) -> None:
    global received
    received += 1


async def count(request: Count) -> int:
    return received


def configure(options: zl.Options) -> None:
    if args.codec == "msgpack":
        options.codecs().add_msgpack(default=True)
    options.messaging().secret = SECRET
    options.handlers().group("all").add(echo).add(take).add(count)
    serves = args.role == "server"
    if args.topology == "client-server":
        channel = options.add_client_server_channel("bench")
        if serves:
            channel.server().listen(args.port).add_handler_group("all")
        else:
            channel.client().connect(ENDPOINT)
        return
    mesh = options.add_route_mesh("mesh")
    if serves:
        mesh.listen(args.port).set_routing_id("server").add_handler_group("all")
        mesh.channel("bench").server().add_handler_group("all")
    else:
        mesh.connect(ENDPOINT).channel("bench").client()
    if args.how == "fanout":
        events = options.add_fanout_channel("events")
        if serves:
            events.enable_subscriber().add_handler(take)
            options.handlers().group("all").add(subscribe)
        else:
            events.enable_publisher()


async def subscribe(endpoint: str, live: zl.ChannelRuntimeOptions) -> None:
    live.channel_peers("events").connect(endpoint)


async def requests(call: Callable[[], Awaitable[object]]) -> None:
    assert await call() == MESSAGE
    tally = Tally(args.seconds)

    async def keep_calling() -> None:
        while True:
            began = time.perf_counter()
            await call()
            if not tally.done(began):
                return

    async def call_once(due: float) -> None:
        await call()
        tally.done(due)

    async with trio.open_nursery() as nursery:
        if args.rate:
            for due in tally.schedule(args.rate):
                if (early := due - time.perf_counter()) > 0:
                    await trio.sleep(early)
                nursery.start_soon(call_once, due)
        else:
            for _ in range(args.in_flight):
                nursery.start_soon(keep_calling)
    tally.report()


async def one_way(channels: zl.ChannelClient, call: Callable[[], Awaitable[None]]) -> None:
    """The rate is of messages that reached their handler."""
    began = time.perf_counter()
    while time.perf_counter() < began + args.seconds:
        await call()
    report_delivered(await channels.request("bench", Count()), time.perf_counter() - began)


async def client(app: zl.App) -> None:
    async with app.running():
        channels = app.get(zl.ChannelClient)
        await channels.request("bench", Count())
        if args.how == "request":
            await requests(partial(channels.request, "bench", MESSAGE, reply=Message))
        elif args.how == "direct":
            routes = app.get(zl.RouteClient)
            await requests(partial(routes.request, "mesh", "server", MESSAGE, reply=Message))
        elif args.how == "send":
            await one_way(channels, partial(channels.send, "bench", MESSAGE))
        else:
            status = partial(app.get(zl.FanoutRuntime).status, "events")
            await channels.send("bench", status().endpoint)
            while not status().subscribers:
                await trio.sleep(0.01)
            await one_way(channels, partial(app.get(zl.FanoutClient).publish, "events", MESSAGE))


app = zl.App()
app.add_zlink_framework(configure)
if args.role == "server":
    trio.run(app.run)
else:
    trio.run(client, app)
