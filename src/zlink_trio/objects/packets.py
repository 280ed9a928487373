"""What is known about a message class, worked out once."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from zlink_trio.codecs import Codecs
from zlink_trio.codecs.base import TypeCodec
from zlink_trio.codecs.fields import is_frozen_attrs
from zlink_trio.codecs.json import JsonTypeCodec
from zlink_trio.codecs.shapes import Choice, OneOf, Plain, Record, Shape
from zlink_trio.contracts import CapacityExceeded, packet_name
from zlink_trio.contracts.messages import reply_type


class Packet:
    __slots__ = ("_encode", "_limit", "content_type", "name", "reply", "shareable")

    def __init__(self, cls: type, codecs: Codecs, limit: int) -> None:
        codec: TypeCodec[Any] = codecs.for_type(cls)
        self.name = packet_name(cls)
        self.content_type = codec.content_type
        self.reply = reply_type(cls)
        self.shareable = is_shareable(codec)
        self._encode: Callable[[Any], bytes] = codec.encode
        self._limit = limit

    def encode(self, message: object) -> bytes:
        payload = self._encode(message)
        if len(payload) > self._limit:
            raise CapacityExceeded(
                f"the message {self.name!r} takes {len(payload)} bytes; the limit is {self._limit}"
            )
        return payload


def is_shareable(codec: TypeCodec[Any]) -> bool:
    """Whether a value that has passed ``encode`` can reach a local receiver without a copy."""
    return isinstance(codec, JsonTypeCodec) and _is_immutable(codec.shape, ())


def _is_immutable(shape: Shape, outer: tuple[Shape, ...]) -> bool:
    if isinstance(shape, Record) and shape not in outer:
        inner = (_is_immutable(field, (*outer, shape)) for _, field in shape.fields)
        return _is_frozen(shape.cls) and all(inner)
    if isinstance(shape, OneOf):
        return all(_is_immutable(member, outer) for member in shape.members)
    # A float is left out, because an int in its place arrives as a float.
    return isinstance(shape, Choice) or (isinstance(shape, Plain) and shape.cls is not float)


def _is_frozen(cls: Any) -> bool:
    """Frozen, and with slots, so that no cached attribute can ride along either."""
    if dataclasses.is_dataclass(cls):
        frozen = bool(cls.__dataclass_params__.frozen)  # type: ignore[union-attr]
    else:
        frozen = is_frozen_attrs(cls)
    return frozen and not cls.__dictoffset__ and not hasattr(cls, "__getattr__")
