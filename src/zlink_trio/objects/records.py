"""How objects are laid out in the location store. ``docs/stored-format.md`` describes it.

``object/<key>`` says who owns an object, and its version is the ownership token. ``state/<key>``
holds its image, and exists exactly when that record says ``stored``.
"""

from __future__ import annotations

import time
from typing import Any, Final

import attrs
import orjson
import trio

from zlink_trio.contracts import DataLost, ProtocolError
from zlink_trio.locations.store import ABSENT, Put, Record
from zlink_trio.net.alarms import clock_is_virtual

FORMAT: Final = 1

OBJECT_PREFIX: Final = "object/"
STATE_PREFIX: Final = "state/"
OWNER_PREFIX: Final = "owner/"
EVICTED_PREFIX: Final = "evicted/"
SEATS_PREFIX: Final = "seats/"

EVICTION_MEMORY: Final = 3600.0
"""For how long the store remembers that objects were taken from a host without a lease."""

SPOT: Final = "spot/"
ACTOR: Final = "actor/"


def wall_time() -> float:
    """Unix time, for what is stored. On a virtual clock it passes as that clock's does."""
    return time.time() + (trio.current_time() if clock_is_virtual() else 0)


def key_of(namespace: str, object_id: str) -> str:
    """The cluster-wide name of an object, or ``ProtocolError`` for an id that cannot be one."""
    return namespace + checked_name(f"{namespace[:-1]} id", object_id)


def checked_name(what: str, text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"the {what} must be a str, not {type(text).__name__}")
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise ProtocolError(f"the {what} is not valid Unicode") from None
    if not 1 <= size <= 255:
        raise ProtocolError(f"the {what} must be 1 to 255 bytes of UTF-8, not {size}")
    return text


def label(key: str) -> str:
    """An object's name for messages and logs."""
    namespace, _, object_id = key.partition("/")
    return f"{namespace} {object_id!r}"


@attrs.frozen
class ObjectRecord:
    type: str
    kind: str  # "user", "instance", "entry" or "actor".
    mesh: str
    generation: str
    durable: bool
    stored: bool
    host: str | None
    node: str | None
    claim: str  # Names the stay: one stretch of the object's life on one node.
    version: int = ABSENT
    expires: float | None = None  # In Unix time. The store's own ttl is what removes the record.

    def put(self, key: str, ttl: float | None = None) -> Put:
        fields = {name: getattr(self, name) for name in _FIELDS}
        if ttl is not None:
            fields["expires"] = wall_time() + ttl
        # orjson's result keeps its whole 4 KiB buffer, and the memory store keeps what it gets.
        value = bytes(memoryview(orjson.dumps({"format": FORMAT, **fields})))
        return Put(OBJECT_PREFIX + key, value, ttl)

    @classmethod
    def decode(cls, record: Record) -> ObjectRecord:
        key = record.key.removeprefix(OBJECT_PREFIX)
        fields = read_fields(key, record.value)
        try:
            required = {name: fields[name] for name in _FIELDS}
            return cls(**required, version=record.version, expires=fields.get("expires"))
        except KeyError as error:
            raise DataLost(f"the record of {label(key)} lacks {error}") from None


_FIELDS = tuple(f.name for f in attrs.fields(ObjectRecord) if f.default is attrs.NOTHING)


def read_fields(key: str, text: bytes) -> dict[str, Any]:
    """Parse a stored JSON object, refusing one in a newer format."""
    try:
        fields: dict[str, Any] = orjson.loads(text)
        newer = fields["format"] > FORMAT
    except (ValueError, TypeError, KeyError):
        raise DataLost(f"what is stored for {label(key)} is damaged") from None
    if newer:
        raise DataLost(
            f"{label(key)} is stored in format {fields['format']}, and this release reads {FORMAT}"
        )
    return fields


def join_image(header: dict[str, Any], state: bytes) -> bytes:
    """An image is one line of JSON for the framework, then the state's own JSON."""
    return orjson.dumps({"format": FORMAT, **header}, option=orjson.OPT_APPEND_NEWLINE) + state


def split_image(key: str, image: bytes) -> tuple[dict[str, Any], bytes]:
    header, _, state = image.partition(b"\n")
    return read_fields(key, header), state


def eviction_mark(host_id: str) -> Put:
    return Put(EVICTED_PREFIX + host_id, orjson.dumps({"format": FORMAT}), EVICTION_MEMORY)
