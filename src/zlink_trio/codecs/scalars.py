"""The standard types that travel as strings."""

from __future__ import annotations

import binascii
import datetime as dt
import decimal
import math
import pathlib
import re
import uuid
from collections.abc import Callable
from typing import Any

from zlink_trio.codecs.shapes import MAX_INT, MIN_INT, Converted, Plain

_INTEGER = re.compile(r"-?[0-9]{1,20}")
_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,4})?")
_UUID = re.compile(r"[0-9a-fA-F]{8}(?:-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}")


def _matching(pattern: re.Pattern[str], text: str) -> str:
    # int(), Decimal() and UUID() also take underscores, spaces and the digits of other scripts.
    if not pattern.fullmatch(text):
        raise ValueError(text)
    return text


def _in_range(number: int) -> int:
    if type(number) is bool or not MIN_INT <= number <= MAX_INT:
        raise ValueError
    return int(number)


def parse_int(text: str) -> int:
    return _in_range(int(_matching(_INTEGER, text)))


def parse_float(text: str) -> float:
    if not math.isfinite(number := float(_matching(_NUMBER, text))):
        raise ValueError(text)
    return number


def _write_decimal(value: decimal.Decimal) -> str:
    return _matching(_NUMBER, str(value))


def _read_decimal(text: str) -> decimal.Decimal:
    value = decimal.Decimal(_matching(_NUMBER, text))
    _write_decimal(value)  # Its exponent may be out of range only once it is normalized.
    return value


def _write_date(value: dt.date) -> str:
    if isinstance(value, dt.datetime):
        raise ValueError
    return value.isoformat()


def _write_seconds(value: dt.timedelta) -> float:
    seconds = value.total_seconds()
    if dt.timedelta(seconds=seconds) != value:  # Past 272 years, a float drops microseconds.
        raise ValueError
    return seconds


def _text(
    classes: tuple[type, ...],
    read: Callable[[str], Any],
    write: Callable[[Any], str],
    expected: str,
    **schema: Any,
) -> Converted:
    return Converted(classes, Plain(str), read, write, expected, schema)


INT_AS_TEXT = _text(
    (int,),
    parse_int,
    lambda value: str(_in_range(value)),
    "a 64-bit integer as a decimal string",
    format="int64",
    pattern=f"^{_INTEGER.pattern}$",
)

NATIVE_BYTES = Converted((bytes, bytearray), Plain(bytes), bytes, bytes, "bytes")

STANDARD: dict[Any, Converted] = {
    bytes: _text(
        (bytes, bytearray),
        lambda text: binascii.a2b_base64(text, strict_mode=True),
        lambda value: binascii.b2a_base64(value, newline=False).decode(),
        "base64",
        format="byte",
        contentEncoding="base64",
    ),
    dt.datetime: _text(
        (dt.datetime,),
        lambda text: dt.datetime.fromisoformat(text.upper()),
        dt.datetime.isoformat,
        "an ISO 8601 date and time",
        format="date-time",
    ),
    dt.date: _text(
        (dt.date,), dt.date.fromisoformat, _write_date, "an ISO 8601 date", format="date"
    ),
    dt.time: _text(
        (dt.time,),
        lambda text: dt.time.fromisoformat(text.upper()),
        dt.time.isoformat,
        "an ISO 8601 time",
        format="time",
    ),
    dt.timedelta: Converted(
        (dt.timedelta,),
        Plain(float),
        lambda seconds: dt.timedelta(seconds=seconds),
        _write_seconds,
        "a number of seconds within range",
    ),
    uuid.UUID: _text(
        (uuid.UUID,), lambda text: uuid.UUID(_matching(_UUID, text)), str, "a UUID", format="uuid"
    ),
    decimal.Decimal: _text(
        (decimal.Decimal,),
        _read_decimal,
        _write_decimal,
        "a finite decimal number as a string",
        format="decimal",
        pattern=f"^{_NUMBER.pattern}$",
    ),
    pathlib.Path: _text((pathlib.Path,), pathlib.Path, str, "a path"),
}
