"""Frees the ids of a host that died, so that crashes do not fill the store with records."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

import trio

from zlink_trio.contracts import DataLost, FrameworkError
from zlink_trio.locations.lease import lease_key
from zlink_trio.locations.store import ABSENT, LocationStore, Record, pages
from zlink_trio.objects.records import (
    OBJECT_PREFIX,
    OWNER_PREFIX,
    SEATS_PREFIX,
    SPOT,
    ObjectRecord,
    eviction_mark,
)

if TYPE_CHECKING:
    from zlink_trio.objects.runtime import Objects

# A host must be without a lease at two looks this far apart: one that is only paused or cut off
# gets its objects back if it returns before that.
LEASES_BETWEEN_LOOKS = 20


async def keep_tidy(objects: Objects) -> None:
    store = objects.locations.store
    suspects: set[str] = set()
    while True:
        await trio.sleep(LEASES_BETWEEN_LOOKS * objects.locations.lease.seconds)
        try:
            absent = await _hosts_without_lease(store)
            for host_id in absent & suspects:
                await _sweep(store, host_id)
            suspects = absent
        except FrameworkError:
            suspects = set()


async def _hosts_without_lease(store: LocationStore) -> set[str]:
    absent = set()
    async with contextlib.aclosing(pages(store, OWNER_PREFIX)) as listing:
        async for page in listing:
            hosts = [record.key.removeprefix(OWNER_PREFIX) for record in page]
            leases = await store.read([lease_key(host_id) for host_id in hosts])
            absent |= {host for host, lease in zip(hosts, leases, strict=True) if lease is None}
    return absent


async def _sweep(store: LocationStore, host_id: str) -> None:
    dead = {lease_key(host_id): ABSENT}
    async with contextlib.aclosing(pages(store, OBJECT_PREFIX)) as listing:
        async for page in listing:
            freed = {record.key: record.version for record in page if _is_left(record, host_id)}
            if freed and not await store.commit(dead | freed, [eviction_mark(host_id)], [*freed]):
                return
    await _unlist_freed_rooms(store)
    await store.commit(dead, deletes=[OWNER_PREFIX + host_id])


async def _unlist_freed_rooms(store: LocationStore) -> None:
    """A later joiner would use such a listing up, but its matchmaking key may never come again."""
    async with contextlib.aclosing(pages(store, SEATS_PREFIX)) as listing:
        async for page in listing:
            for seat in page:
                spot_id = seat.key.removeprefix(SEATS_PREFIX).partition("/")[2]
                if spot_id:
                    no_room = {OBJECT_PREFIX + SPOT + spot_id: ABSENT, seat.key: seat.version}
                    await store.commit(no_room, deletes=[seat.key])


def _is_left(stored: Record, host_id: str) -> bool:
    try:
        record = ObjectRecord.decode(stored)
    except DataLost:
        return False
    return record.host == host_id and not record.stored
