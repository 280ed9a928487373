"""A host's lease: one expiring record, whose absence lets others take over its objects.

Every write is conditional on the version before it, so a record that we renewed has lived without
a gap, and a renewal that lands late cannot bring an expired lease back. Descriptors are rewritten
in the same batch with the same ttl, so they exist exactly while the lease does.
"""

from __future__ import annotations

import logging
import os
import socket
import time
import uuid
from collections.abc import Callable
from math import inf

import trio

from zlink_trio.contracts import Unavailable
from zlink_trio.locations import layout
from zlink_trio.locations.layout import META_KEY, lease_key
from zlink_trio.locations.store import ABSENT, LocationStore, Put

__all__ = ["Lease", "lease_key"]

log = logging.getLogger("zlink.runtime.location")

_ATTEMPTS = 5


class Lease:
    """``held_until`` is the trio time until which this host may act as an owner.

    ``term`` rises whenever the lease had to be taken anew, before ``held_until`` moves: others may
    have taken objects in between.
    """

    def __init__(self, store: LocationStore, host_id: str, seconds: float) -> None:
        self.seconds = seconds
        self.held_until = -inf
        self.term = 0
        self.key = lease_key(host_id)
        self.store_id = ""
        self._store = store
        self._holder = {"host": host_id, "machine": socket.gethostname(), "pid": os.getpid()}
        self._watchers: list[Callable[[], None]] = []
        # Records that live and die with the lease. None marks one that is yet to be deleted.
        self._attached: dict[str, Put | None] = {}
        self._meta_version = self._version = ABSENT
        self._sent = self._confirmed = 0
        self._broken = True

    @property
    def held(self) -> bool:
        return self.held_until > -inf and trio.current_time() < self.held_until

    def watch(self, callback: Callable[[], None]) -> None:
        """Call ``callback`` after each good renewal."""
        self._watchers.append(callback)

    def attach(self, key: str, value: bytes | None) -> None:
        """Write ``value`` with each renewal from the next on; ``None`` deletes the record."""
        self._attached[key] = None if value is None else Put(key, value, self.seconds)

    async def renew(self) -> None:
        """Extend the lease, or take it anew.

        Raises ``Unavailable``, or ``ConfigurationError`` if the store is in a newer format.
        """
        for attempt in range(_ATTEMPTS):
            if attempt or self._broken:
                await self._look()
            if await self._write():
                for watcher in self._watchers:
                    try:
                        watcher()
                    except Exception:
                        log.exception("a watcher of the lease failed")
                return
        raise Unavailable("the location store is unavailable", detail="the lease keeps changing")

    async def release(self) -> None:
        self.held_until = -inf
        if self._sent:
            await self._store.commit({}, deletes=[self.key, *self._attached])

    async def _look(self) -> None:
        """Learn what the store holds, and whether the lease has lived on."""
        meta, record = await self._store.read([META_KEY, self.key])
        store_id = layout.store_id_of(self._store, meta) if meta else self.store_id
        # A renewal whose answer we missed is no gap. An older one is a restored snapshot.
        ours = record is not None and layout.decode(record).get("renewal", 0) >= self._confirmed
        if not (ours and meta and store_id == self.store_id):
            self._broken = True
            self.held_until = -inf
        self.store_id = store_id or uuid.uuid4().hex
        self._meta_version = meta.version if meta else ABSENT
        self._version = record.version if record else ABSENT

    async def _write(self) -> bool:
        self._sent += 1
        value = layout.encode(
            **self._holder, seconds=self.seconds, renewal=self._sent, renewed_at=time.time()
        )
        puts = [Put(self.key, value, self.seconds), *filter(None, self._attached.values())]
        if self._meta_version == ABSENT:
            puts.append(layout.meta_put(self.store_id))
        deletes = [key for key, put in self._attached.items() if put is None]
        sent_at = trio.current_time()
        expect = {META_KEY: self._meta_version, self.key: self._version}
        version = await self._store.commit(expect, puts, deletes)
        if version is None:
            return False
        for key in deletes:
            if self._attached[key] is None:
                del self._attached[key]
        self._version = version
        self._meta_version = self._meta_version or version
        self._confirmed = self._sent
        if self._broken:
            self._broken = False
            self.term += 1
        self.held_until = sent_at + self.seconds * 2 / 3
        return True
