"""The frames that the protocol itself sends: heartbeats, the closing notice and errors."""

from __future__ import annotations

import enum
from typing import Final

import orjson

from zlink_trio.contracts.errors import ErrorKind, FrameworkError, InternalFailure, ProtocolError
from zlink_trio.wire.frames import CONTROL, ERROR, JSON, RAW, encode_frame

PING_NAME: Final = "$zlink.heartbeat.ping"
PONG_NAME: Final = "$zlink.heartbeat.pong"
CLOSING_NAME: Final = "session-closing"

PING: Final = encode_frame(CONTROL, RAW, PING_NAME, b"")
PONG: Final = encode_frame(CONTROL, RAW, PONG_NAME, b"")

REPLACED: Final = "replaced"
"""The closing text of a session whose actor was bound to a newer one."""

_CLOSING_VERSION: Final = 1
_MAX_CLOSING_TEXT: Final = 512
_MAX_ERROR_TEXT: Final = 4096


class CloseReason(enum.IntEnum):
    """Why a session ended."""

    ClientClose = 1
    IdleTimeout = 2
    HeartbeatTimeout = 3
    ServerDrain = 4
    ProtocolError = 5
    TransportError = 6


def encode_closing(reason: CloseReason, text: str = "") -> bytes:
    """The frame that goes out just before the server closes. Long text is cut to 512 bytes."""
    cut = _cut(text, _MAX_CLOSING_TEXT).encode()
    payload = bytes((_CLOSING_VERSION, reason)) + len(cut).to_bytes(2) + cut
    return encode_frame(CONTROL, RAW, CLOSING_NAME, payload)


def decode_closing(payload: bytes) -> tuple[CloseReason, str]:
    """The reason and text in the payload of a closing notice."""
    size = int.from_bytes(payload[2:4])
    if len(payload) != 4 + size or size > _MAX_CLOSING_TEXT or payload[0] != _CLOSING_VERSION:
        raise ProtocolError("the closing notice has a wrong version or length")
    try:
        return CloseReason(payload[1]), payload[4:].decode()
    except ValueError:
        raise ProtocolError("the closing notice has an unknown reason or bad text") from None


def encode_error(error: FrameworkError, sequence: int = 0) -> bytes:
    """The frame that fails request ``sequence``, or with 0 reports a fault outside any request.

    It holds the kind and the first 4 KiB of the message, and never the detail.
    """
    payload = {"code": error.kind.name, "message": _cut(error.message, _MAX_ERROR_TEXT)}
    return encode_frame(ERROR, JSON, "", orjson.dumps(payload), sequence)


def decode_error(payload: bytes) -> FrameworkError:
    """The error in an error frame. A code that is no error kind makes an ``InternalFailure``.

    The wire does not say whether the handler ran, so ``may_have_run`` is true.
    """
    try:
        fields = orjson.loads(payload)
    except orjson.JSONDecodeError:
        fields = None
    match fields:
        case {"code": str(code), "message": str(message)}:
            if code in ErrorKind.__members__:
                return FrameworkError.of(ErrorKind[code], message, may_have_run=True)
            return InternalFailure(message, detail=f"code {code!r}", may_have_run=True)
    return ProtocolError("the peer sent an error without a code and message", may_have_run=True)


def _cut(text: str, max_bytes: int) -> str:
    return text.encode(errors="replace")[:max_bytes].decode(errors="ignore")
