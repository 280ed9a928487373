"""What a type looks like on the wire.

Reading, writing, text conversion and JSON Schema all work from these descriptions, so they agree.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs

from zlink_trio.codecs.fields import Field

MIN_INT = -(2**63)
MAX_INT = 2**64 - 1
INT_RANGE = "expected int that fits 64 bits"


@attrs.define(eq=False)
class Anything:
    """Plain JSON data."""


@attrs.define(eq=False)
class Plain:
    """``None``, ``bool``, ``int``, ``float`` or ``str``."""

    cls: type


@attrs.define(eq=False)
class Converted:
    """A class that travels as another shape, as a UUID does as a string."""

    classes: tuple[type, ...]
    wire: Shape
    read: Callable[[Any], Any]
    write: Callable[[Any], Any]
    expected: str
    schema: Mapping[str, Any] = attrs.Factory(dict)


@attrs.define(eq=False)
class Choice:
    """An enum or a ``Literal``: pairs of wire value and Python value."""

    options: tuple[tuple[Any, Any], ...]
    enum: type | None = None


@attrs.define(eq=False)
class Items:
    """A collection of any length, built by calling ``cls``."""

    cls: type
    item: Shape
    maxlen: int | None = None
    """Of a deque. No annotation can state it, so it comes from the field's default."""


@attrs.define(eq=False)
class Row:
    """A tuple or named tuple with one shape for each place."""

    cls: type
    items: tuple[Shape, ...]


@attrs.define(eq=False)
class Entries:
    """A mapping. Its key is a shape that travels as a string."""

    cls: type
    key: Shape
    value: Shape
    default_factory: Callable[[], Any] | None = None
    """Of a defaultdict. It comes from the field's default."""


@attrs.define(eq=False)
class Record:
    """A class with fields. It may contain itself."""

    cls: type
    tp: Any
    fields: list[tuple[Field, Shape]] = attrs.field(factory=list, repr=False)


@attrs.define(eq=False)
class OneOf:
    """A union whose members can be told apart on the wire."""

    members: tuple[Shape, ...]


Shape = Anything | Plain | Converted | Choice | Items | Row | Entries | Record | OneOf

NoneType = type(None)
_WORDS = {NoneType: "null", list: "array", dict: "object"}


def kinds(shape: Shape) -> tuple[type, ...]:
    """The Python types of the parsed data that ``shape`` is written as."""
    match shape:
        case Plain():
            return (shape.cls,)
        case Converted():
            return kinds(shape.wire)
        case Choice():
            return tuple(dict.fromkeys(type(wire) for wire, _ in shape.options))
        case Items() | Row():
            return (list,)
        case Entries() | Record():
            return (dict,)
        case OneOf():
            return tuple(dict.fromkeys(kind for m in shape.members for kind in kinds(m)))
        case Anything():
            return (NoneType, bool, int, float, str, list, dict)


def parts(shape: Shape) -> Iterator[Shape]:
    """``shape`` and every shape inside it, each once."""
    seen, pending = set(), [shape]
    while pending:
        if (part := pending.pop()) in seen:
            continue
        seen.add(part)
        yield part
        match part:
            case Converted():
                pending.append(part.wire)
            case Items():
                pending.append(part.item)
            case Row():
                pending += part.items
            case Entries():
                pending += part.key, part.value
            case Record():
                pending += (inner for _, inner in part.fields)
            case OneOf():
                pending += part.members


def wanted(shape: Shape) -> str:
    """The end of "expected ...", in words for a client that knows only the wire."""
    match shape:
        case Converted():
            return shape.expected
        case Choice():
            return "one of " + ", ".join(repr(wire) for wire, _ in shape.options)
        case Row():
            return f"array of {len(shape.items)}"
        case OneOf():
            return " or ".join(dict.fromkeys(map(wanted, shape.members)))
        case _:
            return " or ".join(_WORDS.get(kind, kind.__name__) for kind in kinds(shape))


def present(shape: Shape) -> Shape:
    """The ``X`` of ``X | None``; any other shape as it is."""
    if isinstance(shape, OneOf):
        others = [m for m in shape.members if not (isinstance(m, Plain) and m.cls is NoneType)]
        if len(others) == 1:
            return others[0]
    return shape
