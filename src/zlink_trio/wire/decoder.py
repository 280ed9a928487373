"""Frames out of a byte stream that may be split anywhere."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from typing import Final

from zlink_trio.contracts.errors import ProtocolError
from zlink_trio.wire.compression import unpack
from zlink_trio.wire.frames import (
    COMPRESSED,
    CONTROL,
    FLOW_BYTES,
    HAS_CORRELATION,
    HAS_FLOW,
    HAS_METADATA,
    HAS_SEQUENCE,
    MARKER,
    MAX_PAYLOAD_BYTES,
    PROTOBUF,
    Frame,
    match_flow,
    match_metadata_key,
    name_fault,
    shape_fault,
)

_LENGTHS: Final = 6
_SHORTEST_HEADER: Final = 5
_RARE: Final = HAS_METADATA | HAS_CORRELATION | COMPRESSED
_MAX_KNOWN_NAMES: Final = 1024

_read_lengths: Final = struct.Struct("!HI").unpack_from
_read_sequence: Final = struct.Struct("!Q").unpack_from

# The first four bytes of every legal header, each with the names already seen and checked on its
# kind. Peers choose the names, so a full table starts afresh.
_SHAPES: Final[dict[bytes, tuple[int, int, int, dict[bytes, str]]]] = {
    bytes((MARKER, kind, codec, flags)): (kind, codec, flags, names)
    for kind, names in enumerate([dict[bytes, str]() for _ in range(CONTROL)], start=1)
    for codec, flags in itertools.product(range(PROTOBUF + 1), range(HAS_FLOW << 1))
    if not shape_fault(kind, codec, flags)
}


class FrameDecoder:
    """``feed`` it bytes, then call ``next_frame`` until that gives ``None`` (or iterate).

    Frames are decoded and decompressed one at a time, so a reader may pause between them, and all
    that precede a bad one are handed out. After a ``ProtocolError`` the stream is unusable.
    """

    __slots__ = ("_at", "_data", "_fresh", "_missing", "max_payload")

    def __init__(self, max_payload: int = MAX_PAYLOAD_BYTES) -> None:
        self.max_payload = max_payload
        self._data = b""
        self._at = 0
        # While a frame is unfinished, its bytes gather here and are copied only once it is whole.
        self._fresh: bytearray | None = None
        self._missing = 0

    @property
    def buffered(self) -> int:
        """How many bytes were fed and not yet handed out."""
        return len(self._data) - self._at + len(self._fresh or b"")

    def footprint(self) -> int:
        """``buffered``, and the bytes already handed out that share its memory."""
        return len(self._fresh or self._data)

    def feed(self, data: bytes) -> None:
        if self._fresh is not None:
            self._fresh += data
            self._missing -= len(data)
            if self._missing <= 0:
                self._data, self._fresh = bytes(self._fresh), None
        elif self._data:
            self._data, self._at = self._data[self._at :] + data, 0
        else:
            self._data = data

    def __iter__(self) -> Iterator[Frame]:
        return iter(self.next_frame, None)

    def next_frame(self) -> Frame | None:
        """The next whole frame. Lengths are refused as soon as their six bytes are in."""
        data, at = self._data, self._at
        have = len(data)
        if have - at < _LENGTHS:
            if at:
                self._data, self._at = data[at:], 0
            return None
        header_size, size = _read_lengths(data, at)
        if size > self.max_payload:
            raise ProtocolError(f"a payload of {size} bytes is over the limit, {self.max_payload}")
        if header_size < _SHORTEST_HEADER:
            raise ProtocolError(f"a header cannot be as short as {header_size} bytes")
        body = at + _LENGTHS + header_size
        end = body + size
        if end > have:
            self._fresh, self._missing = bytearray(data[at:]), end - have
            self._data, self._at = b"", 0
            return None

        at += _LENGTHS + 4
        shape = _SHAPES.get(data[at - 4 : at])
        if shape is None:
            raise _bad_shape(*data[at - 4 : at])
        kind, codec, flags, names = shape
        sequence = 0
        if flags & HAS_SEQUENCE:
            if at + 8 >= body:
                raise ProtocolError("the header ends inside its fields")
            (sequence,) = _read_sequence(data, at)
            if not sequence:
                raise ProtocolError("a sequence number cannot be 0")
            at += 8
        name_end = at + 1 + data[at]
        last = body - FLOW_BYTES if flags & HAS_FLOW else body
        if name_end > last:
            raise ProtocolError("the header ends inside its fields")
        name = names.get(data[at + 1 : name_end])
        if name is None:
            name = _learn_name(kind, data[at + 1 : name_end], names)
        frame = Frame(kind, codec, name, sequence, data[body:end])
        if last != body:
            frame.flow = flow = data[last:body]
            if not match_flow(flow):
                raise ProtocolError("the flow is not a lowercase UUIDv7 with a known origin")
        if flags & _RARE or name_end != last:
            self._read_rare(frame, flags, _Fields(data[name_end:last]))
        if end == have:
            self._data, self._at = b"", 0
        else:
            self._at = end
        return frame

    def _read_rare(self, frame: Frame, flags: int, fields: _Fields) -> None:
        if flags & HAS_METADATA:
            frame.metadata = _read_metadata(_Fields(fields.sized(2)))
        if flags & HAS_CORRELATION:
            frame.correlation_id = _text(fields.sized(1))
        fields.finish()
        if flags & COMPRESSED:
            frame.payload, frame.compressed = unpack(frame.payload, self.max_payload), True


class _Fields:
    """Reads the length-prefixed fields of a header."""

    __slots__ = ("_at", "_data")

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    def take(self, size: int) -> bytes:
        self._at += size
        if self._at > len(self._data):
            raise ProtocolError("the header ends inside its fields")
        return self._data[self._at - size : self._at]

    def sized(self, width: int) -> bytes:
        return self.take(int.from_bytes(self.take(width)))

    def finish(self) -> None:
        if self._at != len(self._data):
            raise ProtocolError("the header has bytes left over")


def _read_metadata(block: _Fields) -> dict[str, str]:
    metadata: dict[str, str] = {}
    for _ in range(block.take(1)[0]):
        key = _text(block.sized(1))
        if not match_metadata_key(key) or key in metadata:
            raise ProtocolError("metadata keys must be unique, printable ASCII and without '='")
        metadata[key] = _text(block.sized(2))
    block.finish()
    return metadata


def _learn_name(kind: int, field: bytes, names: dict[bytes, str]) -> str:
    name = _text(field)
    if fault := name_fault(kind, name, len(field)):
        raise ProtocolError(fault)
    if len(names) >= _MAX_KNOWN_NAMES:
        names.clear()
    names[field] = name
    return name


def _text(field: bytes) -> str:
    try:
        return field.decode()
    except UnicodeDecodeError:
        raise ProtocolError("the header has text that is not UTF-8") from None


def _bad_shape(marker: int, kind: int, codec: int, flags: int) -> ProtocolError:
    if marker != MARKER:
        return ProtocolError(f"a header starts with {MARKER:#04x}, not {marker:#04x}")
    return ProtocolError(shape_fault(kind, codec, flags) or "")
