"""The rules that generated code calls rather than repeats."""

from __future__ import annotations

import collections
import contextlib
import math
import traceback
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from zlink_trio.codecs.base import Invalid, Key, shortened
from zlink_trio.codecs.shapes import INT_RANGE, MAX_INT, MIN_INT, Record
from zlink_trio.contracts.errors import FrameworkError

TOO_DEEP = "nested too deeply, or contains itself"
MAX_SAME_HASH = 128

_SCALARS = frozenset({str, int, bool, type(None)})


def as_float(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise Invalid("expected float")
    try:
        if math.isfinite(value):
            return float(value)
    except OverflowError:
        pass
    raise Invalid("expected a finite number")


def not_int(value: object) -> str:
    """Why ``value`` is no int. The JSON parser hands over an oversized integer as a float."""
    oversized = isinstance(value, float) and not MIN_INT < value < MAX_INT
    return INT_RANGE if oversized else "expected int"


def spread(items: list[Any]) -> None:
    """Refuse keys that would take quadratic time to put in a set or dict."""
    if len(items) > MAX_SAME_HASH:
        with contextlib.suppress(TypeError):  # Building the set names an unhashable item.
            if max(collections.Counter(map(hash, items)).values()) > MAX_SAME_HASH:
                raise Invalid(f"more than {MAX_SAME_HASH} items are equal or have the same hash")


def plain(value: Any) -> Any:
    """Untyped data for a serializer: itself if it needs no change, which is quicker to see."""
    return value if type(value) in _SCALARS or _are_plain((value,)) else plain_copy(value)


def _are_plain(items: Iterable[Any]) -> bool:
    for item in items:
        kind = type(item)
        if kind in _SCALARS:
            continue
        if kind is dict:
            for key in item:
                if type(key) is not str:
                    return False
            if not _are_plain(item.values()):
                return False
        elif not (_are_plain(item) if kind is list else kind is float and not item - item):
            return False
    return True


def plain_copy(value: Any) -> Any:
    """A copy of untyped data, which must hold only what JSON can."""
    kind = type(value)
    if kind in _SCALARS or (kind is float and not value - value):
        return value
    if kind is not dict and isinstance(value, (list, tuple)):
        items: list[Any] = []
        try:
            for item in value:
                items.append(item if type(item) in _SCALARS else plain_copy(item))
        except Invalid as error:
            error.within(len(items))
            raise
        return items
    if kind is dict or isinstance(value, Mapping):
        entries = {}
        for key, item in value.items():
            if not isinstance(key, str):
                raise Invalid("expected keys that are str")
            try:
                entries[str.__str__(key)] = item if type(item) in _SCALARS else plain_copy(item)
            except Invalid as error:
                error.within(Key(key))
                raise
        return entries
    if isinstance(value, float):
        return as_float(value)
    if isinstance(value, str | int):
        return str.__str__(value) if isinstance(value, str) else int.__int__(value)
    raise Invalid("expected plain JSON data: declare the value's type in place of Any")


def unwritable(data: Any) -> Invalid:
    """Find what a serializer refused in data that passed the generated checks."""
    pending: list[tuple[Any, tuple[str | int, ...]]] = [(data, ())]
    while pending:
        value, path = pending.pop()
        if isinstance(value, int) and not MIN_INT <= value <= MAX_INT:
            return Invalid(INT_RANGE, *path)
        if isinstance(value, str) and not _is_unicode(value):
            return Invalid("expected text without lone surrogates", *path)
        if isinstance(value, dict):
            for key, item in value.items():
                inside = (*path, key if key.isidentifier() else Key(key))
                pending += [(item, inside), (key, inside)]
        elif isinstance(value, list | tuple):
            pending += [(item, (*path, index)) for index, item in enumerate(value)]
    return Invalid(TOO_DEEP)


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def refused(
    error: Exception, record: Record, values: Mapping[str, Any], *path: str | int
) -> Exception:
    """What to raise when a class's own converter, validator or constructor refused ``values``.

    Only a ``ValueError`` is taken to be worded for the sender.
    """
    if isinstance(error, FrameworkError | RecursionError):
        return error
    reason = "is not valid"
    if isinstance(error, ValueError) and error.args and isinstance(error.args[0], str):
        reason = shortened(error.args[0], 200).encode(errors="backslashreplace").decode()
    for field, _ in record.fields:
        if field.attribute and _is_to_blame(field.attribute, error, values):
            reason = reason.removeprefix(f"'{field.name}' ")
            path = (*path, field.wire_name)
            break
    invalid = Invalid(reason, *path)
    invalid.__cause__ = error
    return invalid


def _is_to_blame(attribute: Any, error: Exception, values: Mapping[str, Any]) -> bool:
    # A validator is handed its attribute, so the traceback tells which one raised.
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for name in frame.f_code.co_varnames[: frame.f_code.co_argcount]:
            argument = frame.f_locals.get(name)
            if isinstance(argument, attrs.Attribute):
                return bool(argument.name == attribute.name)
    value = values.get(attribute.name, attrs.NOTHING)
    if callable(attribute.converter) and value is not attrs.NOTHING:
        try:
            attribute.converter(value)
        except Exception as again:
            return type(again) is type(error)
    return False
