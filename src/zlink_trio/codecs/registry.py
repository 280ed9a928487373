"""Which format carries which type."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable
from typing import Any, Self, overload

from zlink_trio.codecs.base import JSON, MSGPACK, PROTOBUF, RAW, Codec, T, TypeCodec, shortened
from zlink_trio.codecs.describe import describe
from zlink_trio.codecs.fields import type_name
from zlink_trio.codecs.formats import RAW_CODEC, ProtobufCodec, bind, import_extra, msgpack_codec
from zlink_trio.codecs.json import JsonTypeCodec
from zlink_trio.codecs.scalars import NATIVE_BYTES, STANDARD
from zlink_trio.codecs.shapes import Converted, wanted
from zlink_trio.contracts.errors import ConfigurationError, ProtocolError

_MEDIA_TYPE = re.compile(r"[a-z0-9][\w!#$&^.+-]{0,126}/[a-z0-9][\w!#$&^.+-]{0,126}", re.ASCII)


class Codecs:
    """The formats that a host or a connector speaks. Add to it before the first message."""

    def __init__(self) -> None:
        self._conversions = dict(STANDARD)
        self._added: dict[str, Codec] = {PROTOBUF: ProtobufCodec()}
        self._reads_msgpack = False
        self._sends_msgpack: Callable[[Any], bool] = lambda tp: False
        self._trusting = True
        self._changed()

    def _changed(self) -> Self:
        self._for_clients: Codecs | None = None
        self._defaults: dict[Any, TypeCodec[Any]] = {}
        self._by_content: dict[tuple[Any, str], TypeCodec[Any] | None] = {}
        self._json: dict[Any, JsonTypeCodec[Any]] = {}
        return self

    def add(self, codec: Codec) -> Self:
        """Send the types that ``codec`` supports in its format. The last one added wins."""
        content_type = codec.content_type.lower()
        if not _MEDIA_TYPE.fullmatch(content_type) or content_type in (JSON, MSGPACK, RAW):
            raise ConfigurationError(
                f"{type(codec).__name__}.content_type is {codec.content_type!r}: give it a media "
                "type of its own, such as 'application/cbor'"
            )
        self._added.pop(content_type, None)
        self._added[content_type] = codec
        return self._changed()

    def add_msgpack(self, *types: Any, default: bool = False) -> Self:
        """Accept MessagePack, and send ``types`` in it, or with ``default`` every type."""
        import_extra("msgpack", "msgpack")
        earlier = self._sends_msgpack
        self._reads_msgpack = True
        self._sends_msgpack = lambda tp: default or tp in types or earlier(tp)
        return self._changed()

    def add_protobuf(self) -> Self:
        """Check that Protobuf is installed. Generated classes travel as Protobuf in any case."""
        import_extra("google.protobuf", "protobuf")
        return self

    def add_type(
        self,
        cls: type[T],
        wire: Any,
        *,
        encode: Callable[[T], Any],
        decode: Callable[[Any], T],
    ) -> Self:
        """Let ``cls`` travel as the type ``wire``, wherever it appears in a message or in state."""
        shape = describe(wire, self._conversions)
        self._conversions[cls] = Converted(
            (cls,), shape, decode, encode, f"a valid {wanted(shape)}"
        )
        return self._changed()

    @property
    def from_clients(self) -> Codecs:
        """The same formats for what clients send, which cannot set an ``init=False`` field."""
        if self._for_clients is None:
            self._for_clients = copy.copy(self)._changed()
            self._for_clients._trusting = False
        return self._for_clients

    def json(self, tp: Any) -> JsonTypeCodec[Any]:
        """``tp`` as JSON, or ``ConfigurationError`` naming the field that cannot be."""
        try:
            return self._json[tp]
        except KeyError:
            pass
        shape = describe(tp, self._conversions)
        return self._json.setdefault(tp, JsonTypeCodec(shape, trusting=self._trusting))

    @overload
    def for_type(self, tp: type[T]) -> TypeCodec[T]: ...
    @overload
    def for_type(self, tp: Any) -> TypeCodec[Any]: ...
    def for_type(self, tp: Any) -> TypeCodec[Any]:
        """The codec that ``tp`` is sent with, or ``ConfigurationError`` if there is none."""
        try:
            return self._defaults[tp]
        except KeyError:
            pass
        return self._defaults.setdefault(tp, self._default(tp))

    def for_content(self, tp: Any, content_type: str) -> TypeCodec[Any]:
        """The codec that reads ``tp`` from ``content_type``, or ``ProtocolError``."""
        codec = self._by_content.get((tp, content_type)) or self._find(tp, content_type)
        if codec is None:
            raise ProtocolError(
                f"content type {shortened(content_type, 80)!r} is not accepted for this message",
                detail=f"no codec reads {type_name(tp)} from it",
            )
        return codec

    def for_reply(self, tp: Any, request_content_type: str) -> TypeCodec[Any]:
        """The request's format if it can carry ``tp``, else the one that ``tp`` is sent with."""
        if tp is bytes:
            return RAW_CODEC
        return (
            self._by_content.get((tp, request_content_type))
            or self._find(tp, request_content_type)
            or self.for_type(tp)
        )

    def _default(self, tp: Any) -> TypeCodec[Any]:
        if tp is bytes:
            return RAW_CODEC
        for content_type, codec in reversed(self._added.items()):
            if codec.supports(tp):
                return bind(codec, tp, content_type)
        return self._msgpack(tp) if self._sends_msgpack(tp) else self.json(tp)

    def _msgpack(self, tp: Any) -> TypeCodec[Any]:
        shape = describe(tp, self._conversions | {bytes: NATIVE_BYTES})
        return msgpack_codec(shape, trusting=self._trusting)

    def _find(self, tp: Any, content_type: str) -> TypeCodec[Any] | None:
        # Only known media types are cached, so a peer cannot grow the cache by inventing them.
        media_type = content_type.partition(";")[0].strip().lower()
        if media_type.endswith("+json") and media_type not in self._added:
            media_type = JSON
        if media_type not in (JSON, MSGPACK, RAW, *self._added):
            return None
        if (tp, media_type) not in self._by_content:
            self._by_content[tp, media_type] = self._fitting(tp, media_type)
        return self._by_content[tp, media_type]

    def _fitting(self, tp: Any, media_type: str) -> TypeCodec[Any] | None:
        if codec := self._added.get(media_type):
            return bind(codec, tp, media_type) if codec.supports(tp) else None
        if media_type == RAW:
            return RAW_CODEC if tp is bytes else None
        try:
            if media_type == JSON:
                return self.json(tp)
            return self._msgpack(tp) if self._reads_msgpack else None
        except ConfigurationError:
            return None
