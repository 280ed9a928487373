"""What each object row does. The last line printed is its sample."""

from __future__ import annotations

import itertools
import json
import logging
import os
import statistics
import time
from collections.abc import Awaitable, Callable

import trio

import zlink_trio as zl
from benchmarks import objects_app
from benchmarks.harness import rss
from benchmarks.mesh_load import Tally
from benchmarks.objects_app import Add, Churn, Event, Inventory, Text, args, items, make_app
from zlink_trio.locations.urls import store_from_url


def report(throughput: float, latencies: list[float], memory: float | None = None) -> None:
    cuts = statistics.quantiles(latencies, n=100, method="inclusive") if latencies else [None] * 99
    print(
        json.dumps({"throughput": throughput, "p50": cuts[49], "p99": cuts[98], "memory": memory})
    )


async def keep_calling(call: Callable[[int], Awaitable[object]], callers: int) -> None:
    tally = Tally(args.seconds)

    async def caller(number: int) -> None:
        while True:
            began = time.perf_counter()
            await call(number)
            if not tally.done(began):
                return

    async with trio.open_nursery() as nursery:
        for number in range(callers):
            nursery.start_soon(caller, number)
    tally.report()


async def for_each(count: int, work: Callable[[str], Awaitable[object]], name: str = "") -> None:
    numbers = iter(range(count))

    async def worker() -> None:
        for number in numbers:
            await work(f"{name}{number}")

    async with trio.open_nursery() as nursery:
        for _ in range(100):
            nursery.start_soon(worker)


async def activate(app: zl.App, count: int, name: str = "") -> None:
    spots = app.get(zl.SpotClient)
    await for_each(count, lambda id: spots.request(id, Add(), activate="counter"), name)


async def linked(app: zl.App) -> None:
    while not app.get(zl.RouteMeshRuntime).status("bench").peers:
        await trio.sleep(0.05)
    await trio.sleep(0.5)


async def host(app: zl.App) -> None:
    print("hosting")
    await trio.sleep_forever()


async def request(app: zl.App) -> None:
    spots, message = app.get(zl.SpotClient), Text("x" * 1024)
    await activate(app, 1)
    await keep_calling(lambda _: spots.request("0", message), args.callers)


async def nested(app: zl.App) -> None:
    spots, message = app.get(zl.SpotClient), Inventory(items())
    await activate(app, 1)
    await keep_calling(lambda _: spots.request("0", message), args.callers)


async def quiet(app: zl.App) -> None:
    """One caller of one Spot, while ``--callers`` others keep a second Spot's mailbox busy."""
    spots = app.get(zl.SpotClient)
    await activate(app, 2)
    latencies = []

    async def flood() -> None:
        while True:
            await spots.request("1", Churn())

    async with trio.open_nursery() as nursery:
        for _ in range(args.callers):
            nursery.start_soon(flood)
        ends = time.perf_counter() + args.seconds
        while (began := time.perf_counter()) < ends:
            await spots.request("0", Add())
            latencies.append(time.perf_counter() - began)
            await trio.sleep(0.002)
        nursery.cancel_scope.cancel()
    report(1 / statistics.quantiles(latencies, n=100)[98], latencies)


async def add(app: zl.App) -> None:
    spots = app.get(zl.SpotClient)
    await activate(app, args.objects)
    ids = itertools.cycle(map(str, range(args.objects)))
    await keep_calling(lambda _: spots.request(next(ids), Add()), args.callers)


async def write_each(app: zl.App) -> None:
    """The baseline for durable adds: a loop that waits for one write of the same size each time."""
    store = store_from_url(args.store)
    keys = itertools.cycle(f"baseline/{n}" for n in range(args.objects))
    async with store.open():
        await keep_calling(lambda _: store.commit({}, [zl.Put(next(keys), b"x" * 50)]), 1)


async def activation(app: zl.App) -> None:
    await activate(app, 200, "warm")
    began = time.perf_counter()
    await activate(app, args.objects)
    report(args.objects / (time.perf_counter() - began), [])


async def idle(app: zl.App) -> None:
    """Gives the percent of a core that they all use, and the memory that they added."""
    await activate(app, 200, "warm")
    before = rss(os.getpid())
    await activate(app, args.objects)
    await trio.sleep(11)  # Until the timeouts of those calls have been swept.
    cpu = time.process_time()
    await trio.sleep(3)
    percent = 100 * (time.process_time() - cpu) / 3
    report(percent, [], rss(os.getpid()) - before)


async def timers(app: zl.App) -> None:
    spots = app.get(zl.SpotManager)
    await for_each(args.objects, lambda id: spots.get_or_create("arena", id))
    objects_app.lateness.clear()
    await trio.sleep(args.seconds)
    report(len(objects_app.lateness) / args.seconds, objects_app.lateness, rss(os.getpid()))


async def multicast(app: zl.App) -> None:
    spots, publisher, heard = app.get(zl.SpotManager), app.get(zl.SpotPublisher), objects_app.events
    await for_each(args.objects, lambda id: spots.get_or_create("room", id))
    began = time.perf_counter()
    for published in itertools.count(1):
        await publisher.publish("news", "all", Event(time.perf_counter()))
        while len(heard) < published * args.objects:
            await trio.lowlevel.checkpoint()
        if time.perf_counter() > began + args.seconds:
            break
    report(len(heard) / (time.perf_counter() - began), heard, rss(os.getpid()))


async def join(app: zl.App) -> None:
    spots, actors = app.get(zl.SpotManager), app.get(zl.ActorManager)
    await for_each(args.objects, lambda id: spots.get_or_create("room", id))
    await for_each(args.callers, lambda id: actors.get_or_create("player", id))
    rooms = itertools.cycle(map(str, range(args.objects)))
    await keep_calling(lambda number: actors.join(str(number), next(rooms)), args.callers)


async def relocate(app: zl.App) -> None:
    """The latencies are the pauses, which the host logs for each move."""
    pauses: list[float] = []
    listener = logging.Handler()
    listener.emit = lambda record: pauses.append(record.zlink_fields["pause"])  # type: ignore
    log = logging.getLogger("zlink.runtime.relocation.changed")
    log.setLevel(logging.DEBUG)
    log.addHandler(listener)
    log.propagate = False
    await activate(app, args.objects)
    print("activated", flush=True)
    await linked(app)
    began = time.perf_counter()
    result = await app.get(zl.FrameworkRuntime).relocate()
    assert result == zl.RelocationResult(args.objects), result
    report(args.objects / (time.perf_counter() - began), pauses, rss(os.getpid()))


async def main() -> None:
    async with make_app(hosts=not args.remote).running() as app:
        if args.work == "join" and args.store:
            await linked(app)
        await globals()[args.work](app)
        print(end="", flush=True)
        os._exit(0)  # Parking 100,000 Spots is no part of the measurement.


trio.run(main)
