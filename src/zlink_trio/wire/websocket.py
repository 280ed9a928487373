"""WebSocket framing (RFC 6455, section 5) for both sides, without I/O.

STREAM reads binary messages as one byte stream, so payload is handed on as it arrives and no
message is ever assembled: whatever length a frame claims, at most 138 bytes are held here.

wsproto's parser takes several times as long over a small message, which is as much as all the
rest of a request costs. The tests hold this one against it. Masking is that of ``websockets``,
which does it in C.
"""

from __future__ import annotations

import base64
import enum
import hashlib
import struct
from collections.abc import Callable
from typing import Final

# In C, where that is built. The name is not documented, so pyproject.toml caps the version.
from websockets.frames import apply_mask  # type: ignore[attr-defined]

from zlink_trio.contracts import ProtocolError

_CONTINUATION, _TEXT, _BINARY, _CLOSE, _PING, _PONG = 0x0, 0x1, 0x2, 0x8, 0x9, 0xA
_FINAL: Final = 0x80
_MASKED: Final = 0x80
_MAX_CONTROL_BYTES: Final = 125
_HANDSHAKE_GUID: Final = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"

_pack_short = struct.Struct("!BB").pack
_pack_medium = struct.Struct("!BBH").pack
_pack_long = struct.Struct("!BBQ").pack


class CloseCode(enum.IntEnum):
    NORMAL = 1000
    GOING_AWAY = 1001
    PROTOCOL_ERROR = 1002
    UNSUPPORTED_DATA = 1003
    INVALID_TEXT = 1007


class WebSocketError(ProtocolError):
    """The peer broke RFC 6455. ``code`` goes into the close frame."""

    def __init__(self, message: str, code: CloseCode = CloseCode.PROTOCOL_ERROR) -> None:
        super().__init__(message)
        self.code = code


def accept_key(key: bytes) -> bytes:
    """The ``Sec-WebSocket-Accept`` that answers a ``Sec-WebSocket-Key`` (section 4.2.2)."""
    return base64.b64encode(hashlib.sha1(key + _HANDSHAKE_GUID, usedforsecurity=False).digest())


def binary_message(data: bytes, mask: bytes = b"") -> bytes:
    """A client gives this and the other frames a ``mask`` of four unpredictable bytes."""
    return _frame(_FINAL | _BINARY, data, mask)


def pong_frame(data: bytes, mask: bytes = b"") -> bytes:
    return _frame(_FINAL | _PONG, data, mask)


def close_frame(code: int, mask: bytes = b"") -> bytes:
    return _frame(_FINAL | _CLOSE, code.to_bytes(2), mask)


def _frame(first: int, data: bytes, mask: bytes) -> bytes:
    size, flag = len(data), _MASKED if mask else 0
    if size < 126:
        head = _pack_short(first, flag | size)
    elif size < 65536:
        head = _pack_medium(first, flag | 126, size)
    else:
        head = _pack_long(first, flag | 127, size)
    return head + mask + apply_mask(data, mask) if mask else head + data


class WebSocketReader:
    """Turns what the peer sends into the bytes of its binary messages.

    Once the peer has closed or broken a rule, ``close_code`` is what to answer with, ``error``
    is the rule if there was one, and further input is ignored. What came before still counts.
    """

    __slots__ = (
        "_fragmented",
        "_held",
        "_left",
        "_mask",
        "_mask_flag",
        "_mask_size",
        "_on_ping",
        "close_code",
        "error",
        "frames",
    )

    def __init__(self, on_ping: Callable[[bytes], None], *, from_server: bool = False) -> None:
        self._mask_flag, self._mask_size = (0, 0) if from_server else (_MASKED, 4)
        self._on_ping = on_ping
        self._held = b""  # The start of a header, or of a control frame.
        self._left = 0  # Bytes of the present data frame that are still to come.
        self._mask = b""
        self._fragmented = False
        self.frames = 0  # How many began in the last feed.
        self.close_code = 0
        self.error: WebSocketError | None = None

    def feed(self, data: bytes) -> bytes:
        size = len(data) - 2 - self._mask_size
        if (
            0 <= size < 126
            and data[0] == _FINAL | _BINARY
            and data[1] == self._mask_flag | size
            and not (self._held or self._left or self._fragmented or self.close_code)
        ):
            self.frames = 1  # One small, whole message: by far the usual read.
            return apply_mask(data[6:], data[2:6]) if self._mask_size else data[2:]
        return self._read(data)

    def _read(self, data: bytes) -> bytes:
        parts: list[bytes] = []
        if self._held:
            data, self._held = self._held + data, b""
        at = self.frames = 0
        have, flag, mask_size = len(data), self._mask_flag, self._mask_size
        while at < have and not self.close_code:
            if self._left:
                at += self._take_payload(data[at : at + self._left], parts)
                continue
            self.frames += 1
            if data[at] == _FINAL | _BINARY and have - at >= 4 and not self._fragmented:
                # The usual frame, a whole message of under 64 KiB, is taken in one step.
                start, size = at + 2 + mask_size, data[at + 1] ^ flag
                usual = size < 126
                if size == 126:
                    start, size = start + 2, data[at + 2] << 8 | data[at + 3]
                    usual = size >= 126
                if usual and start + size <= have:
                    at = start + size
                    part = data[start:at]
                    parts.append(apply_mask(part, data[start - 4 : start]) if flag else part)
                    continue
            try:
                used = self._begin_frame(data, at)
            except WebSocketError as error:
                self.error, self.close_code = error, error.code
                break
            if not used:
                self._held = data[at:]
                break
            at += used
        return b"".join(parts)

    def _take_payload(self, part: bytes, parts: list[bytes]) -> int:
        parts.append(apply_mask(part, self._mask) if self._mask else part)
        turn = len(part) % 4
        self._mask = self._mask[turn:] + self._mask[:turn]
        self._left -= len(part)
        return len(part)

    def _begin_frame(self, data: bytes, at: int) -> int:
        """Take a data frame's header or a whole control frame. Returns 0 if it is not all there."""
        if len(data) - at < 2:
            return 0
        first, size = data[at], data[at + 1] & 0x7F
        final, opcode = bool(first & _FINAL), first & 0x0F
        if first & 0x70:
            raise WebSocketError("a WebSocket frame sets a reserved bit")
        if data[at + 1] & _MASKED != self._mask_flag:
            raise WebSocketError("a client's WebSocket frames must be masked, and a server's not")
        head = 2 + self._mask_size
        if opcode in (_CLOSE, _PING, _PONG):
            if not final or size > _MAX_CONTROL_BYTES:
                raise WebSocketError("a WebSocket control frame is fragmented or too long")
            if len(data) - at < head + size:
                return 0
            payload, mask = data[at + head : at + head + size], data[at + 2 : at + head]
            self._control(opcode, apply_mask(payload, mask) if mask else payload)
            return head + size
        if opcode == _TEXT:
            raise WebSocketError("send binary messages, not text", CloseCode.UNSUPPORTED_DATA)
        if opcode != (_CONTINUATION if self._fragmented else _BINARY):
            raise WebSocketError(f"WebSocket opcode {opcode} is unknown or out of turn")
        width = 0 if size < 126 else 2 if size == 126 else 8
        if len(data) - at < head + width:
            return 0
        if width:
            size = int.from_bytes(data[at + 2 : at + 2 + width])
            if not (126 if width == 2 else 65536) <= size < 1 << 63:
                raise WebSocketError("a WebSocket frame's length is not in its shortest form")
        self._left, self._fragmented = size, not final
        self._mask = data[at + 2 + width : at + head + width]
        return head + width

    def _control(self, opcode: int, payload: bytes) -> None:
        if opcode == _PING:
            self._on_ping(payload)
        elif opcode == _CLOSE:
            code = int.from_bytes(payload[:2]) if payload else CloseCode.NORMAL
            # Section 7.4, with the codes that IANA has added since.
            if not (1000 <= code <= 1003 or 1007 <= code <= 1014 or 3000 <= code <= 4999):
                raise WebSocketError(f"{code} is not a WebSocket close code")
            try:
                payload[2:].decode()
            except UnicodeDecodeError:
                message = "a WebSocket close reason is not UTF-8"
                raise WebSocketError(message, CloseCode.INVALID_TEXT) from None
            self.close_code = code
