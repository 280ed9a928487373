"""From an annotation to its shape. Whatever could not be read back is refused here, at startup."""

from __future__ import annotations

import collections
import enum
import functools
import operator
import types
import typing
from collections import abc
from typing import Annotated, Any, Final, Literal, NoReturn, TypeVar

from zlink_trio.codecs.fields import fields_of, has_fields, hints_of, type_name
from zlink_trio.codecs.scalars import INT_AS_TEXT, STANDARD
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
    kinds,
)
from zlink_trio.codecs.unions import ambiguity
from zlink_trio.contracts.errors import ConfigurationError
from zlink_trio.contracts.generics import substituted
from zlink_trio.contracts.messages import INT64_MARK

_PLAIN = (NoneType, bool, int, float, str)
_COLLECTIONS: dict[Any, type] = {
    **{cls: cls for cls in (list, tuple, set, frozenset, collections.deque)},
    **dict.fromkeys((abc.Sequence, abc.MutableSequence), list),
    abc.Set: frozenset,
    abc.MutableSet: set,
}
_MAPPINGS: dict[Any, type] = {
    **dict.fromkeys((dict, abc.Mapping, abc.MutableMapping), dict),
    **{cls: cls for cls in (collections.OrderedDict, collections.Counter, collections.defaultdict)},
}

Conversions = abc.Mapping[Any, Converted]


def describe(tp: Any, conversions: Conversions = STANDARD) -> Shape:
    """The shape of ``tp``, or ``ConfigurationError`` naming the class and field that has none."""
    describer = _Describer(conversions)
    shape = describer.shape(tp, "")
    # Only now, because a union may hold a class whose fields were still being described.
    for check in describer.checks:
        check()
    return shape


def _refuse(where: str, tp: Any, reason: str) -> NoReturn:
    raise ConfigurationError(f"{where}{type_name(tp)} cannot be encoded: {reason}")


class _Describer:
    def __init__(self, conversions: Conversions) -> None:
        self._conversions = conversions
        self._records: dict[Any, Record] = {}
        self._expanding: list[Any] = []
        self.checks: list[abc.Callable[[], None]] = []

    def shape(self, tp: Any, where: str) -> Shape:
        tp = NoneType if tp is None else tp
        origin, args = typing.get_origin(tp) or tp, typing.get_args(tp)
        if origin is Annotated and args[0] is int and INT64_MARK in args[1:]:
            return INT_AS_TEXT
        if origin in (Annotated, Final) and args:
            return self.shape(args[0], where)
        if origin in self._conversions:
            return self._conversions[origin]
        if tp in _PLAIN:
            return Plain(tp)
        if tp is Any or tp is object:
            return Anything()
        if isinstance(tp, typing.NewType):
            return self.shape(tp.__supertype__, where)
        if isinstance(tp, TypeVar):
            return self.shape(tp.__bound__ or Any, where)
        if origin in (typing.Union, types.UnionType):
            return self._union(tp, where)
        if origin is Literal:
            return self._choice(tp, args, where)
        if origin is tuple and hasattr(tp, "__args__") and ... not in args:
            return Row(tuple, tuple(self.shape(arg, where) for arg in args))
        if origin in _COLLECTIONS:
            return self._items(tp, _COLLECTIONS[origin], args[0] if args else Any, where)
        if origin in _MAPPINGS:
            return self._entries(tp, _MAPPINGS[origin], args, where)
        if has_fields(tp):
            return self._record(tp, origin)
        if isinstance(tp, type) and issubclass(tp, enum.Flag):
            return Converted((tp,), Plain(int), tp, operator.attrgetter("value"), "flag bits")
        if isinstance(tp, type) and issubclass(tp, enum.Enum):
            return self._choice(tp, tuple(tp), where)
        return self._expansion(tp, origin, where)

    def _expansion(self, tp: Any, origin: Any, where: str) -> Shape:
        """A ``type`` alias or a named tuple."""
        if tp is type:
            _refuse(where, tp, "pass a message such as Ping(), not its class")
        if tp in self._expanding:
            _refuse(where, tp, "only an attrs class, dataclass or TypedDict may contain itself")
        self._expanding.append(tp)
        shape: Shape
        if type(origin).__name__ == "TypeAliasType":
            bound = dict(zip(origin.__type_params__, typing.get_args(tp), strict=False))
            shape = self.shape(substituted(origin.__value__, bound), where)
        elif isinstance(origin, type) and issubclass(origin, tuple) and hasattr(origin, "_fields"):
            hints = hints_of(tp, origin._fields)
            places = (self.shape(hints.get(name, Any), where) for name in origin._fields)
            shape = Row(origin, tuple(places))
        else:
            _refuse(
                where,
                tp,
                "make it an attrs class or a dataclass, or say how it travels with "
                "options.codecs().add_type()",
            )
        self._expanding.pop()
        return shape

    def _record(self, tp: Any, cls: type) -> Record:
        if tp not in self._records:
            record = self._records[tp] = Record(cls, tp)
            outer, self._expanding = self._expanding, []
            for field in fields_of(tp):
                shape = self.shape(field.type, f"{cls.__name__}.{field.name}: ")
                if field.factory:
                    _follow_default(shape, field.factory)
                record.fields.append((field, shape))
            self._expanding = outer
        return self._records[tp]

    def _choice(self, tp: Any, values: tuple[Any, ...], where: str) -> Choice:
        options = tuple((v.value if isinstance(v, enum.Enum) else v, v) for v in values)
        if not options or any(type(wire) not in _PLAIN for wire, _ in options):
            _refuse(where, tp, "its values must be strings, numbers, booleans or None")
        return Choice(options, tp if isinstance(tp, type) else None)

    def _items(self, tp: Any, cls: type, item: Any, where: str) -> Items:
        shape = Items(cls, self.shape(item, where))
        if cls in (set, frozenset) and not _is_hashable(shape.item):
            _refuse(where, tp, "its items must be hashable: use a list, or frozen items")
        return shape

    def _entries(self, tp: Any, cls: type, args: tuple[Any, ...], where: str) -> Entries:
        key, value = (*args, int)[:2] if args else (str, Any)  # Counter names only its key.
        shape = Entries(cls, self._key(key, where), self.shape(value, where))
        self.checks.append(functools.partial(_check_entries, shape, tp, where))
        return shape

    def _key(self, tp: Any, where: str) -> Shape:
        shape = Plain(str) if tp is Any else self.shape(tp, where)
        if kinds(shape) == (str,):
            return shape
        if isinstance(shape, Plain) and shape.cls is int:
            return INT_AS_TEXT
        if isinstance(shape, Choice) and kinds(shape) == (int,):
            return Choice(tuple((str(wire), value) for wire, value in shape.options))
        _refuse(where, tp, "a key must be an int, an enum or a type that travels as a string")

    def _union(self, tp: Any, where: str) -> Shape:
        members: list[Shape] = []
        for arg in typing.get_args(tp):
            member = self.shape(arg, where)
            if isinstance(member, Anything):
                return member
            members += member.members if isinstance(member, OneOf) else [member]
        union = OneOf(tuple(members))
        self.checks.append(functools.partial(_check_union, union, tp, where))
        return union


def _follow_default(shape: Shape, factory: abc.Callable[[], Any]) -> None:
    """A collection comes back like its field's default: no annotation states a deque's bound."""
    if isinstance(shape, Items) and shape.cls in (list, collections.deque):
        if isinstance(default := factory(), collections.deque):
            shape.cls, shape.maxlen = collections.deque, default.maxlen
    elif isinstance(shape, Entries) and type(default := factory()) in _MAPPINGS:
        shape.cls, shape.default_factory = type(default), getattr(default, "default_factory", None)


def _check_entries(shape: Entries, tp: Any, where: str) -> None:
    if shape.cls is collections.defaultdict and shape.default_factory is None:
        _refuse(where, tp, "make it a field with a factory, such as lambda: defaultdict(list)")


def _check_union(union: OneOf, tp: Any, where: str) -> None:
    if reason := ambiguity(union):
        _refuse(where, tp, reason)


def _is_hashable(shape: Shape) -> bool:
    match shape:
        case Items() | Row() | Entries() | Record():
            return shape.cls.__hash__ is not None
        case OneOf():
            return all(map(_is_hashable, shape.members))
        case _:
            return True
