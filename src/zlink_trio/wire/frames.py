"""What a STREAM frame holds, and how one is written. ``docs/stream-wire.md`` has the layout."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Mapping
from typing import Final

import attrs

from zlink_trio.contracts.errors import CapacityExceeded, ProtocolError
from zlink_trio.contracts.metadata import NO_METADATA, checked_metadata
from zlink_trio.wire.compression import pack

MAX_PAYLOAD_BYTES: Final = 64 * 1024
MARKER: Final = 0xF2
RESERVED_PREFIX: Final = "$zlink."

# Kinds, codecs and flags are plain integers: an enum member costs a lookup on every frame.
SEND: Final = 1
REQUEST: Final = 2
RESPONSE: Final = 3
ERROR: Final = 4
CONTROL: Final = 5

RAW: Final = 0
JSON: Final = 1
MSGPACK: Final = 2
PROTOBUF: Final = 3

CONTENT_TYPES: Final = (
    "application/octet-stream",
    "application/json",
    "application/x-msgpack",
    "application/x-protobuf",
)
"""The content type of each codec number."""

HAS_SEQUENCE: Final = 0x01
HAS_METADATA: Final = 0x02
COMPRESSED: Final = 0x04
HAS_CORRELATION: Final = 0x08
HAS_FLOW: Final = 0x10

FLOW_BYTES: Final = 37
match_flow: Final = re.compile(
    rb"[0-9a-f]{8}-[0-9a-f]{4}-7[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}[\x01-\x04]"
).fullmatch
match_metadata_key: Final = re.compile(r"[ -<>-~]{1,255}").fullmatch

_CODECS: Final = {content_type: codec for codec, content_type in enumerate(CONTENT_TYPES)}
_pack_start: Final = struct.Struct("!HIBBBB").pack
_pack_numbered_start: Final = struct.Struct("!HIBBBBQ").pack


@attrs.define(weakref_slot=False)
class Frame:
    """One packet. ``payload`` is always plain; ``compressed`` tells how it travelled.

    ``sequence`` is 0 where the frame has none. ``flow`` is the flow field as it is on the wire,
    or empty.
    """

    kind: int
    codec: int
    name: str
    sequence: int
    payload: bytes
    flow: bytes = b""
    metadata: Mapping[str, str] = NO_METADATA
    correlation_id: str | None = None
    compressed: bool = False

    @property
    def content_type(self) -> str:
        return CONTENT_TYPES[self.codec]

    @property
    def flow_id(self) -> str | None:
        return self.flow[:-1].decode() if self.flow else None

    @property
    def flow_origin(self) -> int | None:
        return self.flow[-1] if self.flow else None


def codec_of(content_type: str) -> int:
    """The codec number that stands for ``content_type`` on the wire."""
    try:
        return _CODECS[content_type]
    except KeyError:
        raise ProtocolError(
            f"a stream cannot carry {content_type!r}, only {', '.join(CONTENT_TYPES)}"
        ) from None


def shape_fault(kind: int, codec: int, flags: int) -> str | None:
    """What forbids this mix of kind, codec and flags, if anything does."""
    if not SEND <= kind <= CONTROL:
        return f"unknown frame kind {kind}"
    if not RAW <= codec <= PROTOBUF:
        return f"unknown codec {codec}"
    if flags >= HAS_FLOW << 1:
        return f"unknown flag in {flags:#04x}"
    if kind in (REQUEST, RESPONSE) and not flags & HAS_SEQUENCE:
        return "a request or response needs a sequence number"
    if kind == SEND and flags & HAS_SEQUENCE:
        return "a one-way packet cannot have a sequence number"
    if kind == ERROR and codec != JSON:
        return "an error frame must be JSON"
    if kind == CONTROL and (codec or flags):
        return "a control frame must be raw and have no flags"
    return None


def name_fault(kind: int, name: str, size: int) -> str | None:
    """What forbids a name of ``size`` bytes on a frame of this kind, if anything does."""
    if kind in (RESPONSE, ERROR):
        return "a response or error cannot have a name" if size else None
    if not 1 <= size <= 255:
        return f"a packet name must be 1-255 bytes, not {size}"
    if kind != CONTROL and name.startswith(RESERVED_PREFIX):
        return f"packet name {name!r}: the prefix {RESERVED_PREFIX!r} is reserved"
    return None


def encode_frame(
    kind: int,
    codec: int,
    name: str,
    payload: bytes,
    sequence: int = 0,
    *,
    metadata: Mapping[str, str] | None = None,
    compress: bool = False,
    correlation_id: str | None = None,
    flow: bytes = b"",
    max_payload: int = MAX_PAYLOAD_BYTES,
) -> bytes:
    """Write one whole frame.

    Raises ``CapacityExceeded`` if the payload, plain or compressed, is over ``max_payload``, and
    ``ProtocolError`` for anything else that a receiver would refuse.
    """
    size = len(payload)
    flags = HAS_SEQUENCE if sequence else 0
    if compress and size <= max_payload:
        flags |= COMPRESSED
        payload = pack(payload)
        size = len(payload)
    if size > max_payload:
        what = f"packet {name!r}" if name else "the reply"
        raise CapacityExceeded(f"{what} takes {size} bytes; the limit is {max_payload}")
    if metadata or flow or correlation_id is not None:
        more_flags, extras = _extras(metadata, correlation_id, flow)
        flags |= more_flags
        rest = _name_field(kind, codec, flags, name) + extras
    else:
        rest = _name_field(kind, codec, flags, name)
    if not sequence:
        return _pack_start(4 + len(rest), size, MARKER, kind, codec, flags) + rest + payload
    try:
        start = _pack_numbered_start(12 + len(rest), size, MARKER, kind, codec, flags, sequence)
    except struct.error:
        raise ProtocolError(f"sequence number {sequence} does not fit 64 bits") from None
    return start + rest + payload


@functools.lru_cache(maxsize=4096)
def _name_field(kind: int, codec: int, flags: int, name: str) -> bytes:
    text = _utf8(name, "packet name")
    if fault := shape_fault(kind, codec, flags) or name_fault(kind, name, len(text)):
        raise ProtocolError(fault)
    return len(text).to_bytes() + text


def _extras(
    metadata: Mapping[str, str] | None, correlation_id: str | None, flow: bytes
) -> tuple[int, bytes]:
    flags, fields = 0, b""
    if metadata:
        block = _metadata_block(checked_metadata(metadata))
        flags, fields = HAS_METADATA, len(block).to_bytes(2) + block
    if correlation_id is not None:
        text = _utf8(correlation_id, "correlation id")
        if len(text) > 255:
            raise ProtocolError(f"a correlation id takes at most 255 bytes, not {len(text)}")
        flags |= HAS_CORRELATION
        fields += len(text).to_bytes() + text
    if flow:
        if not match_flow(flow):
            raise ProtocolError("a flow is a lowercase UUIDv7 and an origin byte from 1 to 4")
        flags |= HAS_FLOW
        fields += flow
    return flags, fields


def _metadata_block(metadata: Mapping[str, str]) -> bytes:
    block = len(metadata).to_bytes()
    for key, value in metadata.items():
        if not match_metadata_key(key):
            raise ProtocolError(
                f"metadata {key!r}: a key is 1-255 printable ASCII characters, without '='"
            )
        text = value.encode()
        block += len(key).to_bytes() + key.encode() + len(text).to_bytes(2) + text
    return block


def _utf8(text: str, what: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise ProtocolError(f"{what} {text!r} is not valid Unicode") from None
