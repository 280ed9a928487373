"""The records that hosts keep about the store and themselves: meta, leases and descriptors."""

from __future__ import annotations

from typing import Any, Final
from urllib.parse import quote

import attrs
import orjson

from zlink_trio.contracts import ConfigurationError
from zlink_trio.locations.store import LocationStore, Put, Record, pages

FORMAT: Final = 1
META_KEY: Final = "meta"
LEASES: Final = "lease/"
DESCRIPTORS: Final = "descriptor/"
MAX_DESCRIPTOR_BYTES: Final = 1 << 20


@attrs.frozen
class Descriptor:
    """What one host says about one of its listeners, for as long as its lease lives."""

    kind: str
    name: str
    member: str
    host_id: str
    data: dict[str, Any]

    @property
    def key(self) -> str:
        return f"{descriptor_prefix(self.kind, self.name)}{self.member}/{self.host_id}"

    def encode(self) -> bytes:
        return encode(host=self.host_id, **{name: getattr(self, name) for name in _PLAIN})


_PLAIN = ("kind", "name", "member", "data")


def lease_key(host_id: str) -> str:
    """The key that holds a record exactly while that host's lease lives."""
    return LEASES + host_id


def descriptor_prefix(kind: str, name: str) -> str:
    return f"{DESCRIPTORS}{quote(kind, safe='')}/{quote(name, safe='')}/"


def encode(**fields: object) -> bytes:
    return orjson.dumps({"format": FORMAT, **fields})


def decode(record: Record) -> dict[str, Any]:
    """The fields of a record; none at all if it is not in our format."""
    fields = json_object(record.value)
    return fields if fields.get("format") == FORMAT else {}


async def read_descriptors(store: LocationStore, prefix: str = DESCRIPTORS) -> list[Descriptor]:
    """The descriptors under ``prefix``. One that we cannot read hides none of the others."""
    found = [decode(record) async for page in pages(store, prefix) for record in page]
    return [
        Descriptor(host_id=fields["host"], **{name: fields[name] for name in _PLAIN})
        for fields in found
        if fields.keys() >= {"host", *_PLAIN}
    ]


def meta_put(store_id: str) -> Put:
    return Put(META_KEY, encode(id=store_id))


def store_id_of(store: LocationStore, meta: Record) -> str:
    """The identity in a meta record. Raises ``ConfigurationError`` if we must not use the store."""
    fields = json_object(meta.value)
    version, store_id = fields.get("format"), fields.get("id")
    if isinstance(version, int) and version > FORMAT:
        raise ConfigurationError(
            f"the location store {store!r} has format {version}, and this release reads format "
            f"{FORMAT}: upgrade zlink-trio"
        )
    if version != FORMAT or not isinstance(store_id, str):
        raise ConfigurationError(
            f"the location store {store!r} has a {META_KEY!r} record that zlink-trio did not "
            "write: use another file, database or key prefix"
        )
    return store_id


async def read_store_id(store: LocationStore) -> str | None:
    """Like ``store_id_of``; ``None`` for a store that no host has used."""
    (meta,) = await store.read([META_KEY])
    return store_id_of(store, meta) if meta else None


def json_object(text: bytes) -> dict[str, Any]:
    """The fields of a JSON object; none for anything else."""
    try:
        fields = orjson.loads(text)
    except orjson.JSONDecodeError:
        return {}
    return fields if isinstance(fields, dict) else {}
