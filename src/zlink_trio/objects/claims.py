"""Every write of an object's records. Each is conditional on the version that its owner holds.

The store may fail without saying whether it applied a batch. Where two owners or lost state could
come of that, the batch is repeated until the answer is certain.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import trio

from zlink_trio.contracts import DataLost, FrameworkError, Unavailable
from zlink_trio.locations.lease import lease_key
from zlink_trio.locations.store import ABSENT, Put, Record
from zlink_trio.objects.records import (
    EVICTED_PREFIX,
    OBJECT_PREFIX,
    STATE_PREFIX,
    ObjectRecord,
    eviction_mark,
)

if TYPE_CHECKING:
    from zlink_trio.objects.cells import Cell
    from zlink_trio.objects.runtime import Objects

_Batch = tuple[list[Put], list[str]]
_RETRY_SECONDS = 0.1


class Claims:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._store = objects.locations.store

    async def read(self, key: str) -> ObjectRecord | None:
        (record,) = await self._store.read([OBJECT_PREFIX + key])
        return ObjectRecord.decode(record) if record else None

    async def read_for_certain(self, key: str) -> ObjectRecord | None:
        while True:
            with contextlib.suppress(Unavailable):
                return await self.read(key)
            await trio.sleep(_RETRY_SECONDS)

    async def read_many(self, keys: Collection[str]) -> dict[str, ObjectRecord | None]:
        """Leaves out the records that this release cannot read."""
        found = await self._store.read([OBJECT_PREFIX + key for key in keys]) if keys else []
        records = {}
        for key, record in zip(keys, found, strict=True):
            with contextlib.suppress(DataLost):
                records[key] = ObjectRecord.decode(record) if record else None
        return records

    async def read_with_image(self, key: str) -> tuple[ObjectRecord | None, Record | None]:
        record, image = await self._store.read([OBJECT_PREFIX + key, STATE_PREFIX + key])
        return ObjectRecord.decode(record) if record else None, image

    async def is_alive(self, record: ObjectRecord) -> bool:
        """Whether the host in ``record`` has a lease."""
        return record.host is not None and any(await self._store.read([lease_key(record.host)]))

    async def take(self, cell: Cell, record: ObjectRecord | None, image: Record | None) -> bool:
        """Claim an object that nobody owns, as it was read. False if another got there first."""
        expect, puts = self._unowned(cell.key, record)
        expect[STATE_PREFIX + cell.key] = image.version if image else ABSENT
        cell.image_version = image.version if image and cell.durable else ABSENT
        # A parked copy goes in the same batch, or a crash could bring it back out of date.
        deletes = [STATE_PREFIX + cell.key] if image and not cell.durable else []
        return await self._acquire([cell], expect, puts, deletes)

    async def take_over(self, cells: Sequence[Cell], tokens: Sequence[int]) -> bool:
        """Claim objects whose owner has handed over their tokens."""
        expect = {
            OBJECT_PREFIX + cell.key: token for cell, token in zip(cells, tokens, strict=True)
        }
        deletes = []
        for cell in cells:
            if cell.image_version != ABSENT and not cell.durable:
                cell.image_version = ABSENT
                deletes.append(STATE_PREFIX + cell.key)
        return await self._acquire(cells, expect, [], deletes)

    async def erase_unowned(self, key: str, record: ObjectRecord, also: Sequence[str]) -> bool:
        expect, puts = self._unowned(key, record)
        deletes = [OBJECT_PREFIX + key, STATE_PREFIX + key, *also]
        return await self._store.commit(expect, puts, deletes) is not None

    async def save(self, images: Mapping[Cell, bytes]) -> list[Cell] | None:
        """Commit durable state, and give ``None``.

        Otherwise nothing was written: the tokens have been read again, and this gives the objects
        that are no longer ours. Whether the images still stand is for the caller to say.
        """
        if gone := [cell for cell in images if cell.gone]:
            return gone
        puts = [Put(STATE_PREFIX + cell.key, image) for cell, image in images.items()]
        first = [cell for cell in images if not (cell.token and cell.image_version)]
        puts += [self._record(cell, stored=True) for cell in first]
        return None if await self._try(images, puts, []) else await self._refresh(images, True)

    async def release(self, cell: Cell, image: bytes | None, ttl: float | None = None) -> bool:
        """Give an object up, leaving ``image`` to resume from, or nothing at all.

        False means that it was no longer ours. It raises only if the batch surely was not applied.
        """

        def batch() -> _Batch:
            if image is None:
                return [], [OBJECT_PREFIX + cell.key, STATE_PREFIX + cell.key]
            puts = [self._record(cell, stored=True, owned=False, ttl=ttl)]
            if image != cell.saved or cell.unsure or cell.image_version == ABSENT:
                puts.append(Put(STATE_PREFIX + cell.key, image, ttl))
            return puts, []

        unsure = False
        while True:
            try:
                return not await self._write([cell], batch, reclaim=not unsure)
            except FrameworkError as error:
                if not (unsure := unsure or error.may_have_run):
                    raise
            await trio.sleep(_RETRY_SECONDS)

    async def disown(self, cell: Cell) -> None:
        """Give up a durable object that has been dropped, leaving its state as the store has it."""

        def batch() -> _Batch:
            if cell.image_version == ABSENT:
                return [], [OBJECT_PREFIX + cell.key]
            return [self._record(cell, owned=False)], []

        await self._write_for_certain([cell], batch)

    async def keep(self, cells: Collection[Cell], term: int, *, revoke: bool = False) -> list[Cell]:
        """Count ``cells`` as owned after they were changing hands. Gives those that are not.

        ``term`` is the lease's from before: the check after a gap leaves such cells out. With
        ``revoke`` the tokens change, so that a peer who was given them is too late.
        """
        lease = self._objects.locations.lease
        lost: list[Cell] = []
        while revoke or term != lease.term:
            revoke, term = False, lease.term
            lost += await self._renew_tokens([cell for cell in cells if cell not in lost])
        for cell in cells:
            cell.owned = cell not in lost
        return lost

    async def _renew_tokens(self, cells: Collection[Cell]) -> list[Cell]:
        lost: list[Cell] = []
        while kept := [cell for cell in cells if cell not in lost]:
            more = await self._write_for_certain(kept, lambda: (list(map(self._record, kept)), []))
            if not more:
                break
            lost += more
        return lost

    async def restore(self, cells: Collection[Cell], reclaim: bool) -> list[Cell]:
        """Check ownership after a gap in the lease, and write again what the store has lost."""
        lost = await self._refresh(cells, reclaim)
        gone = set(lost)
        while missing := [cell for cell in cells if cell.token == ABSENT and cell not in gone]:

            def batch() -> _Batch:
                puts = [self._record(cell, stored=cell.saved is not None) for cell in missing]
                return puts + [Put(STATE_PREFIX + c.key, c.saved) for c in missing if c.saved], []

            lost += await self._write(missing, batch, reclaim)
            gone.update(lost)
        return lost

    def _record(
        self,
        cell: Cell,
        stored: bool | None = None,
        *,
        owned: bool = True,
        ttl: float | None = None,
    ) -> Put:
        blueprint = cell.blueprint
        return ObjectRecord(
            blueprint.type,
            blueprint.kind,
            blueprint.mesh,
            cell.generation,
            cell.durable,
            cell.image_version != ABSENT if stored is None else stored,
            self._objects.host_id if owned else None,
            cell.home.node if owned else None,
            cell.stay,
        ).put(cell.key, ttl)

    def _unowned(self, key: str, record: ObjectRecord | None) -> tuple[dict[str, int], list[Put]]:
        """The conditions under which nobody owns ``key``, and the mark for an owner that wakes."""
        expect = {OBJECT_PREFIX + key: record.version if record else ABSENT}
        if record is None or record.host is None or record.host == self._objects.host_id:
            return expect, []
        return expect | {lease_key(record.host): ABSENT}, [eviction_mark(record.host)]

    async def _acquire(
        self, cells: Sequence[Cell], expect: dict[str, int], puts: list[Put], deletes: list[str]
    ) -> bool:
        term = self._objects.locations.lease.term
        puts = [*map(self._record, cells), *puts]
        unsure = False
        while True:
            try:
                version = await self._store.commit(expect, puts, deletes)
                if version is None and unsure:
                    (found,) = await self._store.read([puts[0].key])
                    version = found.version if found and found.value == puts[0].value else None
                break
            except FrameworkError as error:
                if not (unsure := unsure or error.may_have_run):
                    raise
            await trio.sleep(_RETRY_SECONDS)
        if version is None:
            return False
        for cell in cells:
            cell.token = version
        return not await self.keep(cells, term)

    async def _write(
        self, cells: Collection[Cell], batch: Callable[[], _Batch], reclaim: bool
    ) -> list[Cell]:
        """Apply a batch as the owner of ``cells``, or give those that are lost, unwritten."""
        while not await self._try(cells, *batch()):
            if lost := await self._refresh(cells, reclaim):
                return lost
        return []

    async def _write_for_certain(
        self, cells: Collection[Cell], batch: Callable[[], _Batch]
    ) -> list[Cell]:
        while True:
            with contextlib.suppress(FrameworkError):
                return await self._write(cells, batch, reclaim=False)
            await trio.sleep(_RETRY_SECONDS)

    async def _try(self, cells: Collection[Cell], puts: list[Put], deletes: list[str]) -> bool:
        expect = {}
        for cell in cells:
            expect[OBJECT_PREFIX + cell.key] = cell.token
            expect[STATE_PREFIX + cell.key] = cell.image_version
        version = await self._store.commit(expect, puts, deletes)
        if version is None:
            return False
        written = {put.key for put in puts}
        for cell in cells:
            if OBJECT_PREFIX + cell.key in written:
                cell.token = version
            if STATE_PREFIX + cell.key in written:
                cell.image_version = version
        return True

    async def _refresh(self, cells: Collection[Cell], reclaim: bool) -> list[Cell]:
        """Read the tokens again, and give the cells that are no longer ours.

        A missing record means either that the store lost it, or that another node took the object
        and ended it. Whoever takes one from us leaves a mark, so without the mark it is the first.
        """
        host_id = self._objects.host_id
        keys = [prefix + cell.key for cell in cells for prefix in (OBJECT_PREFIX, STATE_PREFIX)]
        evicted, *found = await self._store.read([EVICTED_PREFIX + host_id, *keys])
        lost = []
        for cell, stored, image in zip(cells, found[::2], found[1::2], strict=True):
            if stored is None:
                ours = reclaim and evicted is None
            else:
                ours = _names(stored, host_id, cell.stay)
            if ours:
                cell.token = stored.version if stored else ABSENT
                cell.image_version = image.version if image else ABSENT
                if cell.durable and stored is not None and (image and image.value) != cell.saved:
                    cell.unsure = True
            else:
                lost.append(cell)
        return lost


def _names(stored: Record, host_id: str, stay: str) -> bool:
    try:
        record = ObjectRecord.decode(stored)
    except FrameworkError:
        return False
    return record.host == host_id and record.claim == stay
