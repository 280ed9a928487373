"""``zlink-trio status``: a cluster as its store sees it. It writes nothing and reads no state."""

from __future__ import annotations

import json
import time
from collections import Counter, defaultdict

import attrs

from zlink_trio.cli.console import Progress, counted, printable, table
from zlink_trio.contracts import DataLost
from zlink_trio.locations import LocationStore, layout
from zlink_trio.locations.store import pages
from zlink_trio.objects.records import OBJECT_PREFIX, ObjectRecord


@attrs.frozen
class Node:
    kind: str
    name: str
    node: str
    endpoint: str | None
    host: str
    objects: int


@attrs.frozen
class Lease:
    host: str
    machine: str | None
    pid: int | None
    seconds: float | None
    renewed_at: float | None


@attrs.frozen
class ObjectType:
    """``live`` objects have an owner with a lease. The others are ``stored``, or else ``lost``."""

    mesh: str
    kind: str
    type: str
    live: int
    stored: int
    lost: int


@attrs.frozen
class Cluster:
    store: str
    store_id: str | None
    nodes: list[Node]
    leases: list[Lease]
    objects: list[ObjectType]
    unreadable: int


async def survey(store: LocationStore) -> Cluster:
    by_type: defaultdict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    by_node: Counter[tuple[str | None, ...]] = Counter()
    unreadable = 0
    async with store.open():
        store_id = await layout.read_store_id(store)
        descriptors = await layout.read_descriptors(store)
        leases = await _leases(store)
        alive = {lease.host for lease in leases}
        progress = Progress("counting")
        async for page in pages(store, OBJECT_PREFIX):
            for stored in page:
                try:
                    record = ObjectRecord.decode(stored)
                except DataLost:
                    unreadable += 1
                    continue
                state = "live" if record.host in alive else "stored" if record.stored else "lost"
                by_type[record.mesh, record.kind, record.type][state] += 1
                by_node[record.host, record.mesh, record.node] += 1
            progress.advance(len(page))
    nodes = [
        Node(
            one.kind,
            one.name,
            one.member,
            one.data.get("endpoint"),
            one.host_id,
            by_node[one.host_id, one.name, one.member],
        )
        for one in descriptors
    ]
    objects = [
        ObjectType(*name, n["live"], n["stored"], n["lost"]) for name, n in sorted(by_type.items())
    ]
    return Cluster(repr(store), store_id, nodes, leases, objects, unreadable)


async def _leases(store: LocationStore) -> list[Lease]:
    return [
        Lease(
            record.key.removeprefix(layout.LEASES),
            *map(layout.decode(record).get, ("machine", "pid", "seconds", "renewed_at")),
        )
        async for page in pages(store, layout.LEASES)
        for record in page
    ]


def as_json(cluster: Cluster) -> str:
    return json.dumps(attrs.asdict(cluster), indent=2)


def as_tables(cluster: Cluster) -> str:
    nodes = [
        (n.node, n.kind, n.name, n.endpoint or "-", n.host[:8], n.objects) for n in cluster.nodes
    ]
    leases = [
        (one.host[:8], one.machine, one.pid, f"{one.seconds} s", _ago(one.renewed_at))
        for one in cluster.leases
    ]
    objects = [(o.type, o.kind, o.mesh, o.live, o.stored, o.lost) for o in cluster.objects]
    identity = f"id {cluster.store_id}" if cluster.store_id else "which no host has used"
    parts = [
        printable(f"Store {cluster.store}, {identity}"),
        table(("NODE", "KIND", "NAME", "ENDPOINT", "HOST", "OBJECTS"), nodes)
        if nodes
        else "No nodes.",
        table(("HOST", "MACHINE", "PID", "LEASE", "RENEWED"), leases) if leases else "No leases.",
        table(("TYPE", "KIND", "MESH", "LIVE", "STORED", "LOST"), objects)
        if objects
        else "No objects.",
    ]
    if cluster.unreadable:
        parts.append(f"Damaged or in a newer format: {counted(cluster.unreadable)}.")
    return "\n\n".join(parts)


def _ago(moment: float | None) -> str:
    return "-" if moment is None else f"{max(0, time.time() - moment):.1f} s ago"
