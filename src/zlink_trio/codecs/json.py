"""The strict JSON codec."""

from __future__ import annotations

import functools
import json
from codecs import BOM_UTF8
from collections.abc import Callable
from typing import Any

import orjson

from zlink_trio.codecs.base import JSON, Invalid, T, TypeCodec
from zlink_trio.codecs.checks import TOO_DEEP, plain, plain_copy, unwritable
from zlink_trio.codecs.collector import LARGE, held_back, is_held
from zlink_trio.codecs.integers import may_have_long_integer, spelled_out, takes_either_number
from zlink_trio.codecs.reading import Reader
from zlink_trio.codecs.shapes import NoneType, Plain, Shape
from zlink_trio.codecs.writing import Writer

_REFUSALS = (TypeError, ValueError, OverflowError)


class JsonTypeCodec(TypeCodec[T]):
    """One type as JSON, with the halfway point exposed: plain data of dicts, lists and scalars.

    ``loads`` gives the data that ``adopt`` takes. If it raises ``orjson.JSONDecodeError``, ask
    ``parse``, which drops a BOM or words the error.
    """

    def __init__(self, shape: Shape, *, trusting: bool = True) -> None:
        self.shape = shape
        wide = takes_either_number(shape)
        read = self._read = Reader(exclusive=True, trusting=trusting, wide=wide).build(shape)
        loads = self.loads = parse_exactly if wide else orjson.loads
        may_be_empty = isinstance(shape, Plain) and shape.cls is NoneType

        def decode(payload: bytes) -> Any:
            if len(payload) > LARGE and not is_held():
                return held_back(decode, payload)
            try:
                data = loads(payload)
            except orjson.JSONDecodeError:
                data = None if may_be_empty and not payload else parse(payload)
            try:
                return read(data)
            except RecursionError:
                raise Invalid(TOO_DEEP) from None

        super().__init__(JSON, encoder(shape, orjson.dumps, _exact_copy), decode)

    def adopt(self, data: Any) -> T:
        """Like ``structure`` without the copying, for data from ``loads`` that nobody keeps."""
        try:
            value: T = self._read(data)
        except RecursionError:
            raise Invalid(TOO_DEEP) from None
        return value

    @functools.cached_property
    def structure(self) -> Callable[[Any], T]:
        """Plain data to a value that shares nothing with it."""
        return depth_checked(Reader(exclusive=False).build(self.shape))

    @functools.cached_property
    def unstructure(self) -> Callable[[T], Any]:
        """A value to plain data that shares nothing with it."""
        return depth_checked(Writer(exclusive=False).build(self.shape))


def parse(payload: bytes) -> Any:
    """JSON text to plain data, or ``ProtocolError`` saying where it is malformed."""
    try:
        return orjson.loads(bytes(payload).removeprefix(BOM_UTF8))
    except orjson.JSONDecodeError as error:
        if "not valid UTF-8" in error.msg:
            raise Invalid("invalid JSON: the text is not UTF-8") from None
        raise Invalid(
            f"invalid JSON at line {error.lineno}, column {error.colno}: {error.msg}"
        ) from None


def parse_exactly(payload: bytes) -> Any:
    """Like ``parse``, but an integer beyond 64 bits does not become a float."""
    text = bytes(payload).removeprefix(BOM_UTF8)
    data = parse(text)  # In any case, since it is the stricter of the two.
    return depth_checked(json.loads)(text) if may_have_long_integer(text) else data


def dump_exactly(data: Any) -> bytes:
    """The JSON text of what ``parse_exactly`` gave."""
    try:
        return orjson.dumps(data)
    except orjson.JSONEncodeError:
        return orjson.dumps(spelled_out(data))


def _exact_copy(value: Any) -> Any:
    return spelled_out(plain_copy(value))


def encoder(
    shape: Shape, serialize: Callable[[Any], bytes], untyped: Callable[[Any], Any] = plain_copy
) -> Callable[[Any], bytes]:
    """The ``encode`` of a format that takes plain data. ``untyped`` serves its second attempt."""
    write = Writer(exclusive=True, untyped=plain).build(shape)
    copier = functools.cache(
        lambda: depth_checked(Writer(exclusive=False, untyped=untyped).build(shape))
    )
    large = False  # Nothing tells a value's size beforehand, so the type's last one stands for it.

    def encode(value: Any) -> bytes:
        nonlocal large
        if large and not is_held():
            return held_back(encode, value)
        try:
            data = write(value)
        except RecursionError:
            raise Invalid(TOO_DEEP) from None
        try:
            payload = serialize(data)
            large = len(payload) > LARGE
            return payload
        except _REFUSALS:
            # It may be only that a key is a subclass of str, as a StrEnum is, or an integer long.
            data = copier()(value)
        try:
            return serialize(data)
        except _REFUSALS:
            raise unwritable(data) from None

    return encode


def depth_checked(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def checked(value: Any) -> Any:
        try:
            return convert(value)
        except RecursionError:
            raise Invalid(TOO_DEEP) from None

    return checked
