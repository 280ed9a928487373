"""The location stores: what sharing a transaction gains, and that size costs nothing."""

from __future__ import annotations

import contextlib
import itertools
import random
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

import trio

import zlink_trio as zl
from benchmarks.harness import Peer, Row, Run, Sample, free_port, server

VALUE = bytes(1024)

Operation = Callable[[int], Awaitable[None]]
Workload = Callable[[zl.LocationStore, Run], Awaitable[Sample]]


@contextlib.contextmanager
def fresh_store(kind: str) -> Iterator[str]:
    """The URL of an empty store. Redis, like SQLite, syncs each write to disk before it answers.

    With "redis-everysec" it syncs once a second, which is its default.
    """
    with tempfile.TemporaryDirectory() as folder:
        if not kind.startswith("redis"):
            yield f"sqlite:///{folder}/store.db" if kind == "sqlite" else "memory://"
            return
        port = free_port()
        command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--dir", folder]
        command += [
            "--save",
            "",
            "--appendonly",
            "yes",
            "--appendfsync",
            kind.partition("-")[2] or "always",
        ]
        with server(command, port=port, core=None):
            yield f"redis://127.0.0.1:{port}"


async def timed(operation: Operation, callers: int, seconds: float) -> Sample:
    async def call(caller: int) -> None:
        while (sent := time.perf_counter()) < began + seconds:
            await operation(caller)
            latencies.append(time.perf_counter() - sent)

    latencies: list[float] = []
    began = time.perf_counter()
    async with trio.open_nursery() as nursery:
        for caller in range(callers):
            nursery.start_soon(call, caller)
    return Sample.of(len(latencies) / (time.perf_counter() - began), latencies, None)


async def fill(store: zl.LocationStore, keys: list[str]) -> dict[str, int]:
    versions = {}
    for at in range(0, len(keys), 1000):
        part = keys[at : at + 1000]
        version = await store.commit({}, [zl.Put(key, VALUE[:200]) for key in part])
        assert version
        versions.update(dict.fromkeys(part, version))
    return versions


async def writes(callers: int, store: zl.LocationStore, run: Run) -> Sample:
    """Conditional writes of 1 KiB over 1,000 keys, each caller to its own share."""
    keys = [f"state/{n}" for n in range(1000)]
    versions = await fill(store, keys)
    shares = [itertools.cycle(keys[caller::callers]) for caller in range(callers)]

    async def write(caller: int) -> None:
        key = next(shares[caller])
        version = await store.commit({key: versions[key]}, [zl.Put(key, VALUE)])
        assert version
        versions[key] = version

    return await timed(write, callers, run.seconds)


async def claims(size: int, store: zl.LocationStore, run: Run) -> Sample:
    """Look a random new key up and claim it. Freeing the last one keeps the store at ``size``."""
    rng = random.Random(1)
    await fill(store, [f"object/{rng.getrandbits(64):x}" for _ in range(size)])

    async def claim(caller: int) -> None:
        key = f"object/{rng.getrandbits(64):x}"
        assert await store.read([key]) == [None]
        assert await store.commit({key: zl.ABSENT}, [zl.Put(key, VALUE[:200])], held[caller])
        held[caller] = [key]

    held: list[list[str]] = [[] for _ in range(100)]
    return await timed(claim, len(held), run.seconds)


def measure(kind: str, workload: Workload, run: Run) -> Sample:
    async def main(store: zl.LocationStore) -> Sample:
        async with store.open():
            return await workload(store, run)

    with fresh_store(kind) as url:
        return trio.run(main, zl.store_from_url(url))


ROWS = [
    *(
        Row(
            f"{kind} writes, 100 callers",
            partial(measure, kind, partial(writes, 100)),
            [Peer("one at a time", partial(measure, kind, partial(writes, 1)), floor=5)],
            unit="writes/s",
        )
        for kind in ("sqlite", "redis")
    ),
    *(
        Row(
            f"{kind} claims among 100,000 keys",
            partial(measure, kind, partial(claims, 100_000)),
            [Peer("among 1,000", partial(measure, kind, partial(claims, 1000)), floor=1 / 1.5)],
            unit="claims/s",
        )
        for kind in ("memory", "sqlite", "redis")
    ),
]
