"""``zlink-trio export``: durable and parked objects to a file, without their owners."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from zlink_trio.cli import archive
from zlink_trio.cli.console import CommandError, Progress, complain, counted, printable, some
from zlink_trio.contracts import DataLost
from zlink_trio.locations import LocationStore, Record, SqliteStore, layout
from zlink_trio.locations.store import pages
from zlink_trio.objects.records import OBJECT_PREFIX, STATE_PREFIX, ObjectRecord, label

_MOST_PER_READ = 16
_BYTES_PER_READ = 4 << 20


async def export(store: LocationStore, path: Path, overwrite: bool) -> None:
    if isinstance(store, SqliteStore):
        own = [f"{store.path.resolve()}{suffix}" for suffix in ("", "-wal", "-shm")]
        if str(path.resolve()) in own:
            raise CommandError(f"{path} is part of the store itself: name another file")
    if not overwrite and os.path.lexists(path):
        raise CommandError(f"{path} exists: name another file, or add --overwrite")
    async with store.open():
        if (store_id := await layout.read_store_id(store)) is None:
            raise CommandError(f"no host has used {store!r}: check the URL")
        with _replacing(path) as file:
            exporter = _Exporter(store, archive.Writer(file, store_id))
            await exporter.run()
        running = await store.scan(layout.LEASES, limit=1)
    print(printable(f"Exported {counted(exporter.writer.count)} to {path}."))
    if running:
        complain(
            f"note: hosts are running, so objects may have changed since, and "
            f"{counted(exporter.unsaved)} had nothing stored; stop the hosts for a full copy"
        )
    if exporter.unreadable:
        raise CommandError(f"left out, damaged or in a newer format: {some(exporter.unreadable)}")


class _Exporter:
    def __init__(self, store: LocationStore, writer: archive.Writer) -> None:
        self.writer = writer
        self.unsaved = 0
        self.unreadable: list[str] = []
        self._store = store

    async def run(self) -> None:
        progress = Progress("exporting")
        step = 1
        async with contextlib.aclosing(pages(self._store, OBJECT_PREFIX)) as listing:
            async for page in listing:
                keys = [record.key.removeprefix(OBJECT_PREFIX) for record in page]
                while part := keys[:step]:
                    del keys[:step]
                    largest = await self._copy(part)
                    progress.advance(len(part))
                    step = max(1, min(_MOST_PER_READ, _BYTES_PER_READ // (largest + 1)))
        self.writer.finish()

    async def _copy(self, keys: list[str]) -> int:
        """Read each record again with its state, so that the pair is of one moment."""
        found = await self._store.read([p + k for k in keys for p in (OBJECT_PREFIX, STATE_PREFIX)])
        for key, stored, image in zip(keys, found[::2], found[1::2], strict=True):
            try:
                if stored is not None:
                    self._add(key, ObjectRecord.decode(stored), image)
            except DataLost:
                self.unreadable.append(label(key))
        return max((len(image.value) for image in found[1::2] if image), default=0)

    def _add(self, key: str, record: ObjectRecord, image: Record | None) -> None:
        if not record.stored:
            self.unsaved += 1
        elif image is None:
            raise DataLost
        else:
            self.writer.add(archive.Entry.of(key, record, image.value))


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that only its owner can read, and that appears at ``path`` whole or not at all."""
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise CommandError(f"{path} is not a regular file")
    try:
        handle, draft = tempfile.mkstemp(dir=path.parent, prefix=".zlink-export-")
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
    try:
        with open(handle, "wb") as file:
            yield file
            file.flush()
            os.fsync(handle)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
