"""``zlink-trio import``. The file, then the store, is checked in full before the first write.

Each write is still conditional on what was just read, so an object that a host wakes in the
meantime is never written under it.
"""

from __future__ import annotations

import enum
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import attrs

from zlink_trio.cli import archive
from zlink_trio.cli.archive import Entry
from zlink_trio.cli.console import CommandError, Progress, counted, printable, some
from zlink_trio.locations import ABSENT, LocationStore, Put, Record, layout
from zlink_trio.objects import pools
from zlink_trio.objects.records import (
    OBJECT_PREFIX,
    STATE_PREFIX,
    ObjectRecord,
    eviction_mark,
    label,
)

_MOST_PER_BATCH = 200
_BYTES_PER_BATCH = 4 << 20
_ATTEMPTS = 20


class _Place(enum.Enum):
    """What the store has under an entry's id."""

    FREE = enum.auto()
    SAME = enum.auto()
    TAKEN = enum.auto()
    LIVE = enum.auto()


@attrs.frozen
class _Found:
    entry: Entry
    place: _Place
    expect: dict[str, int]
    owner: str | None


class Importer:
    def __init__(self, store: LocationStore, *, skip_existing: bool, overwrite: bool) -> None:
        self._store = store
        self._writes = {_Place.FREE, _Place.TAKEN} if overwrite else {_Place.FREE}
        self._skips = {_Place.SAME, _Place.TAKEN, _Place.LIVE} if skip_existing else {_Place.SAME}
        self._counts: Counter[_Place] = Counter()

    async def run(self, path: Path) -> None:
        with path.open("rb") as file:
            if not file.seekable():
                raise CommandError(f"{path} is read more than once, so it cannot be a pipe")
            total = sum(map(len, _batches(file, Progress("checking the file"))))
            async with self._store.open():
                unused = await layout.read_store_id(self._store) is None
                await self._check_store(file, total)
                if unused:
                    meta = layout.meta_put(uuid.uuid4().hex)
                    await self._store.commit({meta.key: ABSENT}, [meta])
                for batch in _batches(file, Progress("importing", total)):
                    await self._write(batch)
        print(printable(self._summary()))

    async def _check_store(self, file: IO[bytes], total: int) -> None:
        refused: dict[_Place, list[str]] = {_Place.LIVE: [], _Place.TAKEN: []}
        for batch in _batches(file, Progress("checking the store", total)):
            for found in await self._look(batch):
                if not self._allows(found):
                    refused[found.place].append(label(found.entry.key))
        if live := refused[_Place.LIVE]:
            raise CommandError(
                f"nothing was imported: running hosts own {some(live)}; "
                "stop them, or add --skip-existing"
            )
        if taken := refused[_Place.TAKEN]:
            raise CommandError(
                f"nothing was imported: the store has other state for {some(taken)}; "
                "add --skip-existing or --overwrite"
            )

    def _allows(self, found: _Found) -> bool:
        return found.place in self._writes or found.place in self._skips

    async def _write(self, batch: list[Entry]) -> None:
        for _ in range(_ATTEMPTS):
            looked = await self._look(batch)
            if not all(map(self._allows, looked)):
                break
            wanted = [found for found in looked if found.place in self._writes]
            expect = {key: version for found in wanted for key, version in found.expect.items()}
            puts = [put for found in wanted for put in _puts(found)]
            if await self._store.commit(expect, puts):
                self._counts.update(found.place for found in looked)
                return
        raise CommandError(f"stopped, because hosts are using these objects. {self._summary()}")

    async def _look(self, batch: list[Entry]) -> list[_Found]:
        records = await self._store.read([OBJECT_PREFIX + entry.key for entry in batch])
        present = [ObjectRecord.decode(record) if record else None for record in records]
        # Only a record that matches makes it worth reading the state, which may be large.
        keys = [STATE_PREFIX + e.key for e, r in zip(batch, present, strict=True) if _is_like(e, r)]
        keys += {layout.lease_key(record.host) for record in present if record and record.host}
        others = dict(zip(keys, await self._store.read(keys), strict=True))
        return [_judge(*pair, others) for pair in zip(batch, present, strict=True)]

    def _summary(self) -> str:
        done = sum(self._counts[place] for place in self._writes)
        taken = "replaced" if _Place.TAKEN in self._writes else "kept as they were"
        notes = {_Place.TAKEN: taken, _Place.SAME: "already there", _Place.LIVE: "live and skipped"}
        said = [f"{self._counts[p]:,} {note}" for p, note in notes.items() if self._counts[p]]
        return "; ".join([f"Imported {counted(done)} into {self._store!r}", *said]) + "."


def _is_like(entry: Entry, record: ObjectRecord | None) -> bool:
    return record is not None and attrs.evolve(record, version=ABSENT, expires=None) == entry.record


def _judge(entry: Entry, record: ObjectRecord | None, others: dict[str, Record | None]) -> _Found:
    expect = {OBJECT_PREFIX + entry.key: record.version if record else ABSENT}
    if record is None:
        return _Found(entry, _Place.FREE, expect, None)
    if record.host is not None:
        lease = layout.lease_key(record.host)
        place = _Place.LIVE if others[lease] else _Place.TAKEN
        return _Found(entry, place, expect | {lease: ABSENT}, record.host)
    image = others.get(STATE_PREFIX + entry.key)
    same = image is not None and image.value == entry.image
    return _Found(entry, _Place.SAME if same else _Place.TAKEN, expect, None)


def _puts(found: _Found) -> list[Put]:
    entry = found.entry
    ttl = None if entry.expires is None else max(entry.expires - time.time(), 0.001)
    puts = [entry.record.put(entry.key, ttl), Put(STATE_PREFIX + entry.key, entry.image, ttl)]
    # Without its listing, Join.any would make an empty room instead of waking this one.
    puts += pools.stored_listing(entry.key, entry.record.type, entry.image, open_only=True)
    return [*puts, eviction_mark(found.owner)] if found.owner else puts


def _batches(file: IO[bytes], progress: Progress) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    size = 0
    for entry in archive.read(file):
        if entry.expires is not None and entry.expires <= time.time():
            continue
        batch.append(entry)
        size += len(entry.image)
        if len(batch) >= _MOST_PER_BATCH or size >= _BYTES_PER_BATCH:
            yield batch
            progress.advance(len(batch))
            batch, size = [], 0
    if batch:
        yield batch
