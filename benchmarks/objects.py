"""Spots and actors, each against a stated baseline. Two nodes are two processes, a core each.

Requests carry 1 KiB each way. Unless a row says otherwise, each write is synced to disk.
"""

from __future__ import annotations

import contextlib
import json
from functools import partial

from benchmarks import mesh
from benchmarks.harness import (
    LOAD_CORE,
    SERVER_CORE,
    Measure,
    Peer,
    Row,
    Run,
    Sample,
    load_json,
    python,
    server,
)
from benchmarks.stores import fresh_store

WORK = "benchmarks.objects_work"
SHARED = ("sqlite", "redis")


def work(name: str, *flags: object, store: str = "memory", second: str = "") -> Measure:
    """``second`` is "remote" if another node hosts the objects, "peer" if both do."""

    def measure(run: Run) -> Sample:
        with contextlib.ExitStack() as stack:
            common = [*flags, "--seconds", run.seconds]
            if store != "memory":
                common += ["--store", stack.enter_context(fresh_store(store))]
            if not second:
                return Sample(**load_json(python("-m", WORK, name, *common), core=SERVER_CORE))
            host = stack.enter_context(
                server(python("-m", WORK, "host", *common), prints="hosting")
            )
            role = ["--remote"] if second == "remote" else []
            sample = load_json(python("-m", WORK, name, *common, *role))
            return Sample(**sample | {"memory": host.rss()})

    return measure


def relocation(store: str, run: Run) -> Sample:
    with fresh_store(store) as url:
        flags = ("--store", url, "--objects", 10_000, "--state", 1024)
        with (
            server(python("-m", WORK, "relocate", *flags), prints="activated") as source,
            server(python("-m", WORK, "host", *flags), prints="hosting", core=LOAD_CORE),
        ):
            source.process.wait(60)
            return Sample(**json.loads(source.output.splitlines()[-1]))


def channel(*flags: object) -> Measure:
    return partial(mesh.measure, mesh.OURS, flags)


def constant(value: float) -> Measure:
    return lambda run: Sample(value)


def durable_rows(store: str) -> list[Row]:
    add = partial(work, "add", store=store)
    remote = partial(add, second="remote")
    spread = ("--objects", 1000)
    return [
        Row(
            f"durable-one-spot-{store}",
            remote("--durable"),
            [Peer("not durable", remote(), floor=0.5)],
        ),
        Row(f"durable-one-local-spot-{store}", add("--durable"), [Peer("not durable", add())]),
        Row(
            f"durable-1000-spots-{store}",
            remote("--durable", *spread),
            [Peer("one write at a time", work("write_each", *spread, store=store), floor=5.0)],
        ),
        *(
            Row(f"durable-turn-{name}-{store}", add("--durable", "--callers", 1, "--state", size))
            for name, size in (("1KiB", 1024), ("100KiB", 100 * 1024), ("5MiB", 5 * 2**20))
        ),
    ]


remote_request = partial(work, "request", store="sqlite", second="remote")
quiet = partial(work, "quiet", store="sqlite", second="remote")

ROWS = [
    Row(
        "remote-request-100-callers",
        remote_request(),
        [Peer("our channel", channel(*mesh.BUSY), floor=0.8)],
    ),
    Row(
        "remote-request-serial",
        remote_request("--callers", 1),
        [Peer("our channel", channel(), floor=0.8)],
    ),
    Row(
        "local-request-100-callers",
        work("request"),
        [Peer("our two-process channel", channel(*mesh.BUSY), floor=1.2)],
    ),
    *(
        Row(
            f"activation-100000-{store}",
            work("activation", "--objects", 100_000, store=store),
            [Peer("of 1,000", work("activation", "--objects", 1000, store=store), floor=1 / 1.5)],
            "objects/s",
        )
        for store in ("memory", *SHARED)
    ),
    Row("idle-100000-spots", work("idle", "--objects", 100_000), unit="% of a core"),
    Row("timers-1000-rooms-20Hz", work("timers", "--objects", 1000), unit="ticks/s"),
    Row("timers-10000-rooms-20Hz", work("timers", "--objects", 10_000), unit="ticks/s"),
    Row(
        "remote-request-nested-10KiB",
        work("nested", "--state", 10 * 1024, store="sqlite", second="remote"),
    ),
    Row("local-request-nested-1KiB", work("nested", "--state", 1024)),
    Row(
        "quiet-spot-beside-a-flooded-one",
        quiet("--callers", 500),
        [Peer("with no flood", quiet("--callers", 0))],
        "1 s / p99",
    ),
    Row("multicast-1000-rooms", work("multicast", "--objects", 1000), unit="events/s"),
    Row("join-one-node", work("join", "--objects", 50), unit="joins/s"),
    Row(
        "join-two-nodes",
        work("join", "--objects", 50, store="sqlite", second="peer"),
        unit="joins/s",
    ),
    durable_rows("redis-everysec")[0],
    *(row for store in SHARED for row in durable_rows(store)),
    *(
        Row(
            f"relocation-10000-{store}",
            partial(relocation, store),
            [Peer("all within 5 s", constant(2000), floor=1.0)],
            "Spots/s",
        )
        for store in SHARED
    ),
]
