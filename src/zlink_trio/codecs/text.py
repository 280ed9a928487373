"""Text from a path, query, environment or command line, as the plain data of a type."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from zlink_trio.codecs.base import Invalid
from zlink_trio.codecs.scalars import parse_float, parse_int
from zlink_trio.codecs.shapes import (
    Anything,
    Choice,
    Converted,
    Items,
    NoneType,
    OneOf,
    Plain,
    Row,
    Shape,
    kinds,
    present,
    wanted,
)

Parser = Callable[[Sequence[str]], Any]

_BOOLEANS = {
    **dict.fromkeys(("true", "1", "yes", "on"), True),
    **dict.fromkeys(("false", "0", "no", "off"), False),
}
# In the order that a union tries them.
_PARSERS: dict[type, Callable[[str], Any]] = {
    int: parse_int,
    float: parse_float,
    bool: lambda text: _BOOLEANS[text.lower()],
    str: str,
    NoneType: lambda text: {"": None, "null": None}[text.lower()],
}


def text_parser(shape: Shape) -> Parser | None:
    """The parser from the texts given for one key to what ``structure`` takes, if there is one.

    Several texts fill a collection; a single value takes the last. It raises ``ProtocolError``.
    """
    if scalar := _scalar(shape):
        return lambda texts: scalar(texts[-1])
    match inner := present(shape):
        case Converted():
            return text_parser(inner.wire)
        case Items() if item := _scalar(inner.item):
            return lambda texts: [item(text) for text in texts]
        case Row():
            places = [place for place in map(_scalar, inner.items) if place]

            def parse_row(texts: Sequence[str]) -> list[Any]:
                if len(texts) != len(places):
                    raise Invalid(f"expected {len(places)} values")
                return [place(text) for place, text in zip(places, texts, strict=True)]

            return parse_row if len(places) == len(inner.items) else None
    return None


def _options_like(choice: Choice, data: Any) -> list[Any]:
    """People type ``INFO`` for ``info``."""
    wires = [wire for wire, _ in choice.options]
    if data in wires:
        return [data]
    return [w for w in wires if isinstance(w, str) and w.casefold() == str(data).casefold()]


def _parse_fraction(text: str) -> float:
    """Beside an ``int``, a float must not round the whole number that was too long for it."""
    if abs(number := parse_float(text)) > 2**53 and text.lstrip("+-").isdecimal():
        raise ValueError(text)
    return number


def _scalar(shape: Shape) -> Callable[[str], Any] | None:
    if isinstance(shape, Anything) or (kinds(shape) == (str,) and not isinstance(shape, Choice)):
        return str
    if not set(kinds(shape)) <= _PARSERS.keys():
        return None
    members = shape.members if isinstance(shape, OneOf) else (shape,)
    parsers = _PARSERS | {float: _parse_fraction} if int in kinds(shape) else _PARSERS
    attempts = [
        (parser, member)
        for kind, parser in parsers.items()
        for member in members
        if kind in kinds(member)
    ]
    optional = NoneType in kinds(shape)

    def parse(text: str) -> Any:
        for parser, member in attempts:
            try:
                data = parser(text)
            except (ValueError, KeyError):
                continue
            if isinstance(member, Choice):
                if len(matches := _options_like(member, data)) == 1:
                    return matches[0]
                continue
            # An empty box in a form is no date or number, but it is a string.
            if text or not optional or isinstance(member, Plain):
                return data
        raise Invalid(f"expected {wanted(shape)}")

    return parse
