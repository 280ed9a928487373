"""Compressed payloads: a short size field and one LZ4 block."""

from __future__ import annotations

from typing import Final

import lz4.block

from zlink_trio.contracts.errors import ProtocolError

_WIDTHS: Final = (0, 1, 2, 4)


def pack(plain: bytes) -> bytes:
    """Compress ``plain``, or store it behind one byte if that would not make it smaller."""
    if not plain:
        return b""
    block: bytes = lz4.block.compress(plain, store_size=False)
    saved = len(plain) - len(block)
    code = 1 if saved <= 0xFF else 2 if saved <= 0xFFFF else 3
    if saved <= _WIDTHS[code]:
        return b"\0" + plain
    return (code << 6).to_bytes() + saved.to_bytes(_WIDTHS[code], "little") + block


def unpack(packed: bytes, max_bytes: int) -> bytes:
    """Undo ``pack``. A stated size over ``max_bytes`` is refused before anything is allocated."""
    if not packed:
        return b""
    start = 1 + _WIDTHS[packed[0] >> 6]
    if packed[0] & 0x07 or start > len(packed):
        raise ProtocolError("the compressed payload has a bad size field")
    saved = int.from_bytes(packed[1:start], "little")
    size = saved + len(packed) - start
    if size > max_bytes:
        raise ProtocolError(f"the payload expands to {size} bytes; the limit is {max_bytes}")
    if not saved:
        return packed[start:]
    try:
        plain: bytes = lz4.block.decompress(packed[start:], uncompressed_size=size)
    except (lz4.block.LZ4BlockError, OverflowError):
        raise ProtocolError("the compressed payload is not an LZ4 block") from None
    # The library takes the size as a ceiling only.
    if len(plain) != size:
        raise ProtocolError(f"the payload expands to {len(plain)} bytes, not the stated {size}")
    return plain
