"""The peer of the mesh rows: grpc.aio on uvloop, with Protobuf messages.

Its one-way message is a client stream, which is the fastest that gRPC has.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import grpc
import uvloop
from google.protobuf.wrappers_pb2 import Int64Value, StringValue

from benchmarks.mesh_load import Tally, arguments, report_delivered

args = arguments()
ADDRESS = f"127.0.0.1:{args.port}"
MESSAGE = StringValue(value="x" * args.size)


def key_file(name: str) -> bytes:
    return (Path(args.keys) / name).read_bytes()


async def echo(message: StringValue, context: object) -> StringValue:
    return message


async def take(messages: AsyncIterator[StringValue], context: object) -> Int64Value:
    count = 0
    async for _ in messages:
        count += 1
    return Int64Value(value=count)


async def server() -> None:
    read = StringValue.FromString
    methods = {
        "Echo": grpc.unary_unary_rpc_method_handler(echo, read, StringValue.SerializeToString),
        "Take": grpc.stream_unary_rpc_method_handler(take, read, Int64Value.SerializeToString),
    }
    host = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Bench", methods)])
    if args.keys:
        pair = key_file("key.pem"), key_file("cert.pem")
        host.add_secure_port(ADDRESS, grpc.ssl_server_credentials([pair]))
    else:
        host.add_insecure_port(ADDRESS)
    await host.start()
    await host.wait_for_termination()


async def requests(call: Any) -> None:
    assert await call(MESSAGE) == MESSAGE
    tally = Tally(args.seconds)

    async def keep_calling() -> None:
        while True:
            began = time.perf_counter()
            await call(MESSAGE)
            if not tally.done(began):
                return

    async def call_once(due: float) -> None:
        await call(MESSAGE)
        tally.done(due)

    async with asyncio.TaskGroup() as tasks:
        if args.rate:
            for due in tally.schedule(args.rate):
                if (early := due - time.perf_counter()) > 0:
                    # uvloop rounds a timer to the nearest millisecond; trio rounds up.
                    await asyncio.sleep(early + 0.0005)
                tasks.create_task(call_once(due))
        else:
            for _ in range(args.in_flight):
                tasks.create_task(keep_calling())
    tally.report()


async def one_way(stream: Any) -> None:
    began = time.perf_counter()
    while time.perf_counter() < began + args.seconds:
        await stream.write(MESSAGE)
    await stream.done_writing()
    report_delivered((await stream).value, time.perf_counter() - began)


async def client() -> None:
    options = [("grpc.enable_http_proxy", 0)]
    if args.keys:
        trusted = grpc.ssl_channel_credentials(key_file("ca.pem"))
        channel = grpc.aio.secure_channel(ADDRESS, trusted, options)
    else:
        channel = grpc.aio.insecure_channel(ADDRESS, options)
    async with channel:
        await channel.channel_ready()
        write = StringValue.SerializeToString
        if args.how in ("request", "direct"):
            await requests(channel.unary_unary("/Bench/Echo", write, StringValue.FromString))
        else:
            await one_way(channel.stream_unary("/Bench/Take", write, Int64Value.FromString)())


uvloop.run(server() if args.role == "server" else client())
