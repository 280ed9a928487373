"""Generates the conversion from typed values to plain data, refusing what would not read back."""

from __future__ import annotations

import collections
from collections import abc
from typing import Any

from zlink_trio.codecs import checks
from zlink_trio.codecs.fields import is_frozen_attrs, is_typed_dict
from zlink_trio.codecs.shapes import (
    Anything,
    Choice,
    Converted,
    Entries,
    Items,
    NoneType,
    OneOf,
    Plain,
    Record,
    Row,
    Shape,
    wanted,
)
from zlink_trio.codecs.source import Generator, Path

_SETS = (set, frozenset)


class Writer(Generator):
    """``exclusive`` data goes straight to a serializer, so it may share parts with the value.

    Other data is a copy, in which a subclass of ``str`` or ``int`` has become the class itself.
    ``untyped`` checks and converts what is declared as ``Any``.
    """

    def __init__(
        self, *, exclusive: bool, untyped: abc.Callable[[Any], Any] = checks.plain_copy
    ) -> None:
        super().__init__(exclusive=exclusive)
        self._untyped = untyped

    def inline(self, shape: Shape, value: str, path: Path) -> str:
        match shape:
            case Anything():
                return self.call(self.constant(self._untyped), value, path)
            case OneOf():
                return self._union(shape, value, path)
            case Plain() if shape.cls is float:
                return self.finite(value, path, known_finite=False)
            case Choice():
                table = {(type(member), member): wire for wire, member in shape.options}
                lookup = f"{self.constant(table)}[type({value}), {value}]"
                return self.attempt(lookup, "(KeyError, TypeError)", _expected(shape), path)
        self.refuse_if(f"not ({self._fits(shape, value)})", _expected(shape), path)
        match shape:
            case Plain() if shape.cls in (str, int) and not self.exclusive:
                name = shape.cls.__name__
                return self.assign(
                    f"{value} if type({value}) is {name} else {name}.__{name}__({value})"
                )
            case Plain():
                return value
            case Converted():
                return self.emit(shape.wire, self.convert(shape, shape.write, value, path), path)
            case Items():
                if shape.cls is collections.deque:
                    self._check_bound(shape, value, path)
                items = self.each_item(shape, value, path)
                if shape.cls in _SETS:
                    return self.assign(f"{self.constant(_in_fixed_order)}({items})")
                return self._own(list, value) if items == value else items
            case Entries():
                entries = self.each_entry(shape, value, path)
                return self._own(dict, value) if entries == value else entries
            case Row():
                self.refuse_if(f"len({value}) != {len(shape.items)}", _expected(shape), path)
                return self.assign(f"[{self.each_place(shape, value, path)}]")
            case Record():
                if is_typed_dict(shape.cls):
                    return self._typed_dict(shape, value, path)
                return self._instance(shape, value, path)

    def _fits(self, shape: Shape, value: str) -> str:
        """The test that ``value`` is of a class that ``shape`` writes."""
        classes: tuple[type, ...]
        match shape:
            case Choice():
                members = [member for _, member in shape.options]
                types = self.constant({type(member) for member in members})
                return f"type({value}) in {types} and {value} in {self.constant(members)}"
            case Plain() if shape.cls is NoneType:
                return f"{value} is None"
            case Plain() if shape.cls is int:
                subclass = f"isinstance({value}, int) and type({value}) is not bool"
                return f"type({value}) is int or {subclass}"
            case Plain():
                classes = (float, int) if shape.cls is float else (shape.cls,)
            case Converted():
                classes = shape.classes
            case Items() if shape.cls in _SETS:
                classes = (shape.cls, abc.Set)
            case Items() | Row():
                classes = (shape.cls, list, tuple)
            case Record() if not is_typed_dict(shape.cls):
                # A subclass would lose its class and its own fields on the way.
                return f"type({value}) is {self.constant(shape.cls)}"
            case Record() | Entries():
                classes = (dict, abc.Mapping)
            case _:
                return "True"
        usual, others = self.constant(classes[0]), self.constant(classes)
        return f"type({value}) is {usual} or isinstance({value}, {others})"

    def _check_bound(self, shape: Items, value: str, path: Path) -> None:
        reason = f"expected a deque with maxlen={shape.maxlen}, as the field's default factory sets"
        self.refuse_if(f"getattr({value}, 'maxlen', None) != {shape.maxlen}", reason, path)

    def _own(self, cls: type, value: str) -> str:
        copy = f"{cls.__name__}({value})"
        if self.exclusive:
            return self.assign(f"{value} if type({value}) is {cls.__name__} else {copy}")
        return self.assign(copy)

    def _typed_dict(self, shape: Record, value: str, path: Path) -> str:
        result = self.assign("{}")
        for field, inner in shape.fields:
            inside = (*path, repr(field.wire_name))
            with self.block("if True" if field.required else f"if {field.name!r} in {value}"):
                item = self.attempt(f"{value}[{field.name!r}]", "KeyError", "is required", inside)
                self.line(f"{result}[{field.wire_name!r}] = {self.emit(inner, item, inside)}")
        self.refuse_if(f"len({result}) != len({value})", "has a key that is not declared", path)
        return result

    def _instance(self, shape: Record, value: str, path: Path) -> str:
        entries = []
        frozen = is_frozen_attrs(shape.cls)
        for field, inner in shape.fields:
            inside = (*path, repr(field.wire_name))
            item = self.attempt(f"{value}.{field.name}", "AttributeError", "is not set", inside)
            entries.append(f"{field.wire_name!r}: {self.emit(inner, item, inside)}")
            if not (frozen and isinstance(inner, Plain | Choice)):
                # It may have changed since it was validated, and the reader will validate it.
                self.validate(shape, field, value, item, path)
        return self.assign(f"{{{', '.join(entries)}}}")

    def _union(self, shape: OneOf, value: str, path: Path) -> str:
        result, keyword = self.variable(), "if"
        members = sorted(shape.members, key=_breadth)
        keyed = [m for m in members if isinstance(m, Record) and is_typed_dict(m.cls)]
        for member in members:
            test = self._fits(member, value)
            if len(keyed) > 1 and isinstance(member, Record) and member in keyed:
                test = (
                    f"({test}) and {self.constant(_has_keys_of)}({self.constant(member)}, {value})"
                )
            with self.block(f"{keyword} {test}"):
                self.line(f"{result} = {self.emit(member, value, path)}")
            keyword = "elif"
        self.line(f"else: {self.refusal(_expected(shape), path)}")
        return result


def _breadth(shape: Shape) -> int:
    """Narrow members are tested first: an ``IntEnum`` is an int too, and a float takes ints."""
    if not isinstance(shape, Plain):
        return 1
    return 0 if shape.cls is bool else 3 if shape.cls is float else 2


def _has_keys_of(shape: Record, value: abc.Mapping[str, Any]) -> bool:
    for field, inner in shape.fields:
        if field.name not in value:
            if field.required:
                return False
        elif isinstance(inner, Choice) and value[field.name] not in [m for _, m in inner.options]:
            return False
    return value.keys() <= {field.name for field, _ in shape.fields}


def _expected(shape: Shape) -> str:
    """In Python's words, since whoever writes a value is this program."""
    return "expected " + " or ".join(
        dict.fromkeys(map(_name, shape.members if isinstance(shape, OneOf) else [shape]))
    )


def _name(shape: Shape) -> str:
    match shape:
        case Converted():
            return shape.classes[0].__name__
        case Choice() if shape.enum:
            return shape.enum.__name__
        case Record() | Items() | Entries():
            return shape.cls.__name__
        case _:
            return wanted(shape)


def _in_fixed_order(items: abc.Iterable[Any]) -> list[Any]:
    """Equal sets give equal bytes, whatever the process's hash seed."""
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=repr)
