"""The node-to-node format, without I/O. ``docs/mesh-wire.md`` describes it."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any, Final

import attrs
import orjson

from zlink_trio.contracts import ErrorKind, FrameworkError

MAGIC: Final = b"ZLTM"
VERSION: Final = 1

ACCEPT: Final = 1
BYE: Final = 2
PING: Final = 3
FACTS: Final = 4
CREDIT: Final = 5
REPLY: Final = 6
ERROR: Final = 7
CHANNEL: Final = 16
FIRST_OBJECT_OP: Final = 64
MESSAGE_OPS: Final = frozenset((CHANNEL, FIRST_OBJECT_OP))
"""The ops that carry users' messages. Both sides count those that are one-way."""
BODY_FOLLOWS: Final = 128
"""Added to the op of a batch's last frame when its body is the next message, to save copying it."""

HEAD_ROOM: Final = 1024 * 1024
"""How far a frame's head and body together may exceed the message size limit."""
BATCH_BYTES: Final = 256 * 1024
BATCH_FRAMES: Final = 64
"""A batch leaves once it has this much, so that the peer works while the next one is filled."""

DEPTHS: Final = 64
"""A call made by a handler is one deeper than the handler's own, modulo this."""
NODE_DIRECT: Final = ""
"""The channel name of calls to a node by its id."""

_HEADER: Final = struct.Struct("<BQdII")  # op, id, seconds left, head length, body length
HEADER_BYTES: Final = _HEADER.size
pack_header: Final = _HEADER.pack
_unpack_header: Final = _HEADER.unpack_from

_ERROR_TEXT_LIMIT = 8192


class WireError(Exception):
    """A peer broke the format. It costs that peer its link."""


def largest_batch(max_message_bytes: int) -> int:
    """The largest frame, and 32 KiB of others before it."""
    return 32 * 1024 + HEADER_BYTES + HEAD_ROOM + max_message_bytes


def frames(batch: bytes) -> Iterator[tuple[int, int, float, bytes, bytes]]:
    """Split a batch into op, id, seconds left, head and body."""
    end, size = 0, len(batch)
    while end < size:
        start = end + HEADER_BYTES
        if start > size:
            raise WireError("a frame's header is cut short")
        op, number, seconds, head_size, body_size = _unpack_header(batch, end)
        middle = start + head_size
        end = middle + body_size
        if end > size:
            raise WireError("a frame is longer than its batch")
        if seconds != seconds:
            raise WireError("a frame's timeout is not a number")
        yield op, number, seconds, batch[start:middle], batch[middle:end]


def dump(*values: Any) -> bytes:
    """A control record: a JSON array on one line."""
    return orjson.dumps(values)


def load(record: bytes, *types: type) -> list[Any]:
    """Read a control record that starts with values of ``types``. Later ones are ignored."""
    try:
        values = orjson.loads(record)
    except ValueError:
        raise WireError("a control record is not JSON") from None
    if type(values) is not list or tuple(map(type, values[: len(types)])) != types:
        raise WireError("a control record has the wrong shape")
    return values[: len(types)]


def lane_name(channel: str, depth: int) -> str:
    return f"{depth}/{channel}"


def dump_error(error: FrameworkError) -> bytes:
    message, detail = (
        str(text)[:_ERROR_TEXT_LIMIT].encode(errors="backslashreplace").decode()
        for text in (error.message, error.detail)
    )
    return dump(int(error.kind), bool(error.may_have_run), message, detail)


def load_error(record: bytes) -> FrameworkError:
    code, ran, message, detail = load(record, int, bool, str, str)
    kind = ErrorKind(code) if 0 <= code < len(ErrorKind) else ErrorKind.InternalFailure
    return FrameworkError.of(kind, message, detail=detail, may_have_run=ran)


@attrs.frozen
class Hello:
    """The first message on a connection, from each side."""

    role: str
    name: str
    node_id: str
    host_id: str
    store_id: str
    endpoint: str
    max_message_bytes: int
    credit_messages: int
    credit_bytes: int
    facts: dict[str, Any]

    def encode(self) -> bytes:
        return MAGIC + bytes([VERSION]) + dump(*attrs.astuple(self, recurse=False))

    @classmethod
    def decode(cls, message: bytes) -> Hello:
        if not message.startswith(MAGIC) or len(message) == len(MAGIC):
            raise WireError("the other side is not a zlink-trio node")
        if (version := message[len(MAGIC)]) != VERSION:
            raise WireError(f"the other side speaks wire version {version}, and we {VERSION}")
        hello = cls(*load(message[len(MAGIC) + 1 :], *[str] * 6, *[int] * 3, dict))
        if min(hello.max_message_bytes, hello.credit_messages, hello.credit_bytes) < 1:
            raise WireError("a limit in the hello is not positive")
        _check_facts(hello.facts)
        return hello


def dump_fact(key: str, value: Any) -> bytes:
    return dump({key: value})


def load_facts(record: bytes) -> dict[str, Any]:
    facts: dict[str, Any] = load(record, dict)[0]
    _check_facts(facts)
    return facts


def _check_facts(facts: dict[str, Any]) -> None:
    """Refuse malformed values of the facts that the mesh itself reads."""
    weights, topics = facts.get("channels", {}), facts.get("topics", [])
    if type(weights) is not dict or any(type(weight) is not int for weight in weights.values()):
        raise WireError("the channel weights have the wrong shape")
    if type(topics) is not list or any(type(topic) is not str for topic in topics):
        raise WireError("the topics have the wrong shape")
