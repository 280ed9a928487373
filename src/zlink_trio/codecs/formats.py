"""The formats besides JSON. Each imports its library only when it is first used."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

from zlink_trio.codecs.base import MSGPACK, PROTOBUF, RAW, Codec, Invalid, TypeCodec
from zlink_trio.codecs.collector import LARGE, held_back, is_held
from zlink_trio.codecs.fields import type_name
from zlink_trio.codecs.json import depth_checked, encoder
from zlink_trio.codecs.reading import Reader
from zlink_trio.codecs.shapes import Shape
from zlink_trio.contracts.errors import ConfigurationError, FrameworkError


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigurationError(
            f'{module} is not installed: pip install "zlink-trio[{extra}]"'
        ) from error


def _raw(value: bytes) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise Invalid("expected bytes")
    return bytes(value)


RAW_CODEC: TypeCodec[bytes] = TypeCodec(RAW, _raw, bytes)


def msgpack_codec(shape: Shape, *, trusting: bool) -> TypeCodec[Any]:
    """The same data and rules as JSON, with bytes as they are."""
    msgpack = import_extra("msgpack", "msgpack")
    read = depth_checked(Reader(exclusive=False, trusting=trusting).build(shape))
    unpack = msgpack.unpackb

    def decode(payload: bytes) -> Any:
        if len(payload) > LARGE and not is_held():
            return held_back(decode, payload)
        try:
            data = unpack(payload)
        except (ValueError, OverflowError, msgpack.UnpackException) as error:
            raise Invalid("invalid MessagePack") from error
        return read(data)

    return TypeCodec(MSGPACK, encoder(shape, msgpack.packb), decode)


class ProtobufCodec:
    """Carries the classes that ``protoc`` generates."""

    content_type = PROTOBUF

    def supports(self, tp: Any) -> bool:
        # Whoever holds such a class has imported the library already.
        module = sys.modules.get("google.protobuf.message")
        return module is not None and isinstance(tp, type) and issubclass(tp, module.Message)

    def encode(self, value: Any) -> bytes:
        payload: bytes = value.SerializeToString()
        return payload

    def decode(self, data: bytes, tp: Any) -> Any:
        return tp.FromString(data)


def bind(codec: Codec, tp: Any, content_type: str) -> TypeCodec[Any]:
    """``codec`` for one type, with its failures as ``ProtocolError``."""

    def encode(value: Any) -> bytes:
        if isinstance(tp, type) and not isinstance(value, tp):
            raise Invalid(f"expected {type_name(tp)}")
        try:
            return _raw(codec.encode(value))
        except FrameworkError:
            raise
        except Exception as error:
            raise Invalid(f"cannot be written as {content_type}") from error

    def decode(payload: bytes) -> Any:
        try:
            return codec.decode(payload, tp)
        except FrameworkError:
            raise
        except Exception as error:
            raise Invalid(f"invalid {content_type}") from error

    return TypeCodec(content_type, encode, decode)
