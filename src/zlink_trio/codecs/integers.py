"""Integers beyond 64 bits, which orjson reads as floats and refuses to write.

Untyped data carries them exactly, and a declared ``int`` refuses them. Only a type that could
mistake such a float for what was sent pays for a look at the text.
"""

from __future__ import annotations

import sys
from typing import Any

import orjson

from zlink_trio.codecs.shapes import MAX_INT, MIN_INT, Shape, kinds, parts

_DIGITS, _BEFORE_A_VALUE = b"-0123456789", b":,[ \t\r\n"
_OUTLINE = bytes(
    ord("0" if byte in _DIGITS else " " if byte in _BEFORE_A_VALUE else "x") for byte in range(256)
)
_LONG = b"0" * len(str(MAX_INT))  # As long as MIN_INT with its sign.
_LONG_VALUE = b" " + _LONG


def takes_either_number(shape: Shape) -> bool:
    """Whether some place in ``shape`` keeps an int an int and a float a float."""
    return any({int, float} <= set(kinds(part)) for part in parts(shape))


def may_have_long_integer(text: bytes) -> bool:
    """A quick look at JSON text that errs only towards yes."""
    outline = text.translate(_OUTLINE)
    return _LONG_VALUE in outline or outline.startswith(_LONG)


def spelled_out(data: Any) -> Any:
    """Plain data with its long integers in a form that orjson writes."""
    if isinstance(data, dict):
        return {key: spelled_out(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [spelled_out(item) for item in data]
    if type(data) is not int or MIN_INT <= data <= MAX_INT or abs(data) > sys.float_info.max:
        return data  # Past the largest float, orjson would not read it back.
    return orjson.Fragment(str(data))
