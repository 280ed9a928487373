"""The limits of the text pairs that may travel beside a message."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Final

from zlink_trio.contracts.errors import ProtocolError

MAX_METADATA_BYTES: Final = 1024
NO_METADATA: Final[Mapping[str, str]] = MappingProxyType({})


def checked_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    """Copy ``metadata``, or raise ``ProtocolError`` naming what is wrong with it."""
    size = 1
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise ProtocolError(f"metadata {key!r}: keys and values must be strings")
        if not key or "\0" in key or "\0" in value:
            raise ProtocolError(f"metadata {key!r}: a key cannot be empty, nor any text hold NUL")
        try:
            size += 3 + len(key.encode()) + len(value.encode())
        except UnicodeEncodeError:
            raise ProtocolError(f"metadata {key!r}: the text is not valid Unicode") from None
    if size > MAX_METADATA_BYTES:
        raise ProtocolError(f"metadata takes {size} bytes; the limit is {MAX_METADATA_BYTES}")
    return dict(metadata)
