"""Turns listings of descriptors into calls of those who watch them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from math import inf
from typing import TypeAlias

import attrs
import trio

from zlink_trio.locations.layout import Descriptor, descriptor_prefix, read_descriptors
from zlink_trio.locations.lease import Lease
from zlink_trio.locations.store import LocationStore

log = logging.getLogger("zlink.runtime.location")

Watcher: TypeAlias = Callable[[Sequence[Descriptor]], None]


@attrs.define
class _Watch:
    prefix: str
    callback: Watcher
    told: tuple[Descriptor, ...] | None = None


class Discovery:
    """After a wipe or a long outage the store has forgotten hosts that are alive and well.

    Our own lease tells when: a listing without it is not believed, and for a while after it was
    taken anew, hosts that have yet to come back stay listed.
    """

    def __init__(self, store: LocationStore, lease: Lease, host_id: str) -> None:
        self._store = store
        self._lease = lease
        self._host_id = host_id
        self._watches: list[_Watch] = []
        self._term = 1
        self._settled_at = -inf

    def watch(self, kind: str, name: str, callback: Watcher) -> None:
        self._watches.append(_Watch(descriptor_prefix(kind, name), callback))

    async def poll(self) -> bool:
        """List what is watched and report changes. False if the store has lost our lease."""
        watches, term = list(self._watches), self._lease.term
        listings = {
            prefix: await read_descriptors(self._store, prefix)
            for prefix in dict.fromkeys(watch.prefix for watch in watches)
        }
        if await self._store.read([self._lease.key]) == [None] or term != self._lease.term:
            return False
        if term != self._term:
            self._term = term
            self._settled_at = trio.current_time() + self._lease.seconds / 2
        for watch in watches:
            self._tell(watch, listings[watch.prefix])
        return True

    def _tell(self, watch: _Watch, found: list[Descriptor]) -> None:
        if trio.current_time() < self._settled_at:
            members = {one.member for one in found}
            hosts = {self._host_id, *(one.host_id for one in found)}
            away = [
                d for d in watch.told or () if d.member not in members and d.host_id not in hosts
            ]
            found = sorted(found + away, key=lambda one: one.key)
        if tuple(found) != watch.told:
            watch.told = tuple(found)
            try:
                watch.callback(watch.told)
            except Exception:
                log.exception("a watcher of %r failed", watch.prefix)
