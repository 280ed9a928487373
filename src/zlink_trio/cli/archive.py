"""The export file: JSON lines. A header, one line for each object, and a trailer.

The trailer holds the count and a SHA-256 of the object lines without their line endings, so a file
that was cut short or changed is known before anything is imported.
"""

from __future__ import annotations

import base64
import codecs
import hashlib
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import IO, Final

import attrs
import orjson

from zlink_trio.cli.console import CommandError
from zlink_trio.locations import ABSENT, Record
from zlink_trio.locations.layout import json_object
from zlink_trio.objects.records import OBJECT_PREFIX, ObjectRecord

FORMAT: Final = 1
_MARK: Final = "zlink-trio export"
_MAX_HEADER_BYTES: Final = 4096
_MAX_LINE_BYTES: Final = 384 << 20


@attrs.frozen
class Entry:
    """A stored object with no owner."""

    key: str
    record: ObjectRecord
    image: bytes
    expires: float | None

    @classmethod
    def of(cls, key: str, record: ObjectRecord, image: bytes) -> Entry:
        bare = attrs.evolve(record, host=None, node=None, version=ABSENT, expires=None)
        return cls(key, bare, image, record.expires)


class Writer:
    def __init__(self, file: IO[bytes], store_id: str) -> None:
        self.count = 0
        self._file = file
        self._digest = hashlib.sha256()
        self._line(file=_MARK, format=FORMAT, store=store_id, written=datetime.now(UTC))

    def add(self, entry: Entry) -> None:
        record = json_object(entry.record.put(entry.key).value)
        if entry.expires is not None:
            record["expires"] = entry.expires
        image = base64.b64encode(entry.image).decode()
        self._digest.update(self._line(key=entry.key, record=record, state=image))
        self.count += 1

    def finish(self) -> None:
        self._line(objects=self.count, sha256=self._digest.hexdigest())

    def _line(self, **fields: object) -> bytes:
        line = orjson.dumps(fields)
        self._file.writelines((line, b"\n"))
        return line


def read(file: IO[bytes]) -> Iterator[Entry]:
    """The entries, from the file's start. Raises ``CommandError``, perhaps only at the end."""
    file.seek(0)
    _check_header(file.name, file.readline(_MAX_HEADER_BYTES).removeprefix(codecs.BOM_UTF8))
    digest, count = hashlib.sha256(), 0
    while line := file.readline(_MAX_LINE_BYTES):
        fields = json_object(line)
        if "sha256" in fields:
            if fields != {"objects": count, "sha256": digest.hexdigest()}:
                raise CommandError(f"{file.name} was changed or damaged: its checksum is wrong")
            if any(rest.strip() for rest in iter(lambda: file.read(1 << 16), b"")):
                raise CommandError(f"{file.name} goes on after the end of its export")
            return
        try:
            key = fields["key"]
            stored = Record(OBJECT_PREFIX + key, orjson.dumps(fields["record"]), ABSENT)
            image = base64.b64decode(fields["state"], validate=True)
        except (KeyError, TypeError, ValueError):
            if not line.endswith(b"\n"):
                break
            raise CommandError(f"{file.name} is damaged at line {count + 2}") from None
        digest.update(line.rstrip())
        count += 1
        yield Entry.of(key, ObjectRecord.decode(stored), image)
    raise CommandError(f"{file.name} is truncated: it ends at line {count + 2}, with no checksum")


def _check_header(name: str, line: bytes) -> None:
    header = json_object(line)
    if header.get("file") != _MARK:
        raise CommandError(f"{name} is not a file that zlink-trio export wrote")
    if header.get("format") != FORMAT:
        raise CommandError(
            f"{name} has format {header.get('format')}, and this release reads format {FORMAT}: "
            "upgrade zlink-trio"
        )
