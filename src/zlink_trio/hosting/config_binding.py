"""Merges layers of settings into one typed value, remembering where each part came from.

Merging follows the target type, because only the type tells a field's name, which matches
loosely, from a mapping's key, which is data.
"""

from __future__ import annotations

import datetime as dt
import decimal
import difflib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from zlink_trio.codecs.base import Invalid
from zlink_trio.codecs.json import JsonTypeCodec
from zlink_trio.codecs.shapes import (
    Anything,
    Choice,
    Converted,
    Entries,
    Items,
    OneOf,
    Plain,
    Record,
    Row,
    Shape,
    kinds,
    present,
    wanted,
)
from zlink_trio.codecs.text import text_parser
from zlink_trio.codecs.unions import branches
from zlink_trio.contracts import ConfigurationError

_log = logging.getLogger("zlink.config")

Place = tuple[str | int, ...]

PARSE_ERRORS = (ValueError, ArithmeticError, RecursionError)


class Texts(list[str]):
    """What was typed for one key, still without a type."""


@attrs.frozen
class Setting:
    """``value`` lies at ``path`` below the place that is being read."""

    path: tuple[str, ...]
    value: Any
    source: str


def parse_json(text: str | bytes) -> Any:
    """A fraction stays a ``Decimal`` until the type of its field is known."""
    return json.loads(text, parse_float=decimal.Decimal, object_pairs_hook=_refusing_repeats)


def _refusing_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A section that is pasted in twice would lose its first half without a word."""
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} appears twice in one object")
        table[key] = value
    return table


def _loose(name: str) -> str:
    return name.strip().casefold().replace("_", "").replace("-", "")


def _children(settings: Sequence[Setting], *, dotted: bool) -> Iterator[tuple[str, Setting]]:
    """The settings one level down, each with the name it is under."""
    for setting in settings:
        if setting.path:
            yield setting.path[0], attrs.evolve(setting, path=setting.path[1:])
        elif isinstance(setting.value, Mapping):
            for key, value in setting.value.items():
                name, *rest = str(key).split(".") if dotted else [str(key)]
                yield name, Setting(tuple(rest), value, setting.source)
        elif type(setting.value) in (list, tuple):
            for index, value in enumerate(setting.value):
                yield str(index), Setting((), value, setting.source)


def settings_at(settings: Sequence[Setting], key: str) -> Sequence[Setting]:
    for step in filter(None, key.split(".")):
        below = _children(_in_force(settings), dotted=True)
        settings = [setting for name, setting in below if _loose(name) == _loose(step)]
    return settings


def _is_whole(setting: Setting) -> bool:
    return not setting.path and not isinstance(setting.value, Mapping)


def _in_force(settings: Sequence[Setting]) -> Sequence[Setting]:
    """Tables merge; any other value replaces all that came before it."""
    wholes = [index for index, setting in enumerate(settings) if _is_whole(setting)]
    return settings[max(wholes, default=0) :]


def bind(settings: Sequence[Setting], key: str, codec: JsonTypeCodec[Any], *, strict: bool) -> Any:
    """The value at ``key``, or ``ConfigurationError`` with the key and source of each mistake."""
    binder = _Binder(key, strict)
    if key and isinstance(codec.shape, Record):
        _warn_of_run_together(settings, key, codec.shape)
    data = binder.merge(codec.shape, settings_at(settings, key), ())
    if not binder.problems:
        try:
            return codec.structure(data)
        except Invalid as error:
            binder.note(error.path, error.reason)
    raise ConfigurationError(*binder.problems)


def _warn_of_run_together(settings: Sequence[Setting], key: str, section: Record) -> None:
    """``GAME_SERVER_PORT`` is the usual slip for ``GAME_SERVER__PORT``.

    It is no error, because Kubernetes makes up variables of just that form.
    """
    meant = {_loose(key.replace(".", "") + f.wire_name): f.wire_name for f, _ in section.fields}
    for setting in settings:
        if len(setting.path) == 1 and (field := meant.get(_loose(setting.path[0]))):
            hint = "a dot, or __ in a variable's name, goes between the parts"
            _log.warning("%r", f"{setting.source} does not set {key}.{field}: {hint}")


class _Binder:
    def __init__(self, key: str, strict: bool) -> None:
        self._key = key
        self._strict = strict
        self._sources: dict[Place, str] = {}
        self.problems: list[str] = []

    def note(self, place: Place, reason: str) -> None:
        self.problems.append(self._about(place, reason))

    def _about(self, place: Place, reason: str) -> str:
        key = ".".join(map(str, (self._key, *place))).strip(".") or "the configuration"
        source = self._sources.get(place)
        return f"setting {key} (from {source}): {reason}" if source else f"setting {key}: {reason}"

    def merge(self, shape: Shape, settings: Sequence[Setting], place: Place) -> Any:
        """The plain data for ``shape``. Mistakes are noted, not raised."""
        settings = _in_force(settings)
        inner = present(shape)
        if not settings:
            if isinstance(shape, Record):
                return self._record(shape, (), place)
            if inner is shape:
                self.note(place, "is required, and no source sets it")
            return None
        self._sources[place] = settings[-1].source
        try:
            if _is_whole(first := settings[0]):
                first = attrs.evolve(first, value=_typed(shape, first.value))
                settings = [first, *settings[1:]]
                if len(settings) == 1 and type(first.value) not in (list, tuple, dict):
                    JsonTypeCodec[Any](shape).structure(first.value)
                    return first.value
            return self._composite(inner, settings, place)
        except Invalid as error:
            self.note(place, error.reason)
            return None

    def _composite(self, shape: Shape, settings: Sequence[Setting], place: Place) -> Any:
        is_list = not settings[0].path and type(settings[0].value) in (list, tuple)
        match shape:
            case Record() if not is_list:
                return self._record(shape, settings, place)
            case Items() | Row():
                return self._items(shape, settings, place)
            case Entries() if not is_list:
                return self._entries(shape.value, settings, place)
            case Anything() if is_list:
                return self._items(Items(list, shape), settings, place)
            case Anything():
                return self._entries(shape, settings, place)
            case OneOf() if member := _member(shape, list if is_list else dict, settings):
                return self._composite(member, settings, place)
        raise Invalid(f"expected {wanted(shape)}")

    def _record(self, shape: Record, settings: Sequence[Setting], place: Place) -> dict[str, Any]:
        data = {}
        children = list(_children(settings, dotted=True))
        known = {_loose(field.wire_name): field.wire_name for field, _ in shape.fields}
        for field, inner in shape.fields:
            own = [child for name, child in children if _loose(name) == _loose(field.wire_name)]
            if own or field.required:
                data[field.wire_name] = self.merge(inner, own, (*place, field.wire_name))
        for name, child in children:
            if _loose(name) not in known:
                self._unknown((*place, name), child.source, known)
        return data

    def _unknown(self, place: Place, source: str, known: Mapping[str, str]) -> None:
        self._sources[place] = source
        close = difflib.get_close_matches(_loose(str(place[-1])), known, 1, 0.7)
        hint = f"; did you mean {known[close[0]]}?" if close else ""
        text = self._about(place, f"is not a known setting{hint}")
        if self._strict:
            self.problems.append(text)
        # The top level is shared by every section, so only a likely typo is worth a word there.
        elif close or self._key or len(place) > 1:
            _log.warning("%r", text)

    def _entries(self, shape: Shape, settings: Sequence[Setting], place: Place) -> dict[str, Any]:
        groups: dict[str, list[Setting]] = {}
        for name, child in _children(settings, dotted=False):
            if isinstance(child.value, Texts) and name not in groups:
                # The name of an environment variable cannot keep a key's letter case.
                name = next((key for key in groups if _loose(key) == _loose(name)), name)
            groups.setdefault(name, []).append(child)
        return {key: self.merge(shape, group, (*place, key)) for key, group in groups.items()}

    def _items(self, shape: Items | Row, settings: Sequence[Setting], place: Place) -> list[Any]:
        groups: dict[str, list[Setting]] = {}
        for name, child in _children(settings, dotted=True):
            groups.setdefault(name, []).append(child)
        shapes = shape.items if isinstance(shape, Row) else (shape.item,) * len(groups)
        if groups.keys() != set(map(str, range(len(shapes)))):
            raise Invalid(f"expected {wanted(shape)}, or keys numbered from 0 without a gap")
        return [self.merge(item, groups[str(n)], (*place, n)) for n, item in enumerate(shapes)]


def _member(union: OneOf, kind: type, settings: Sequence[Setting]) -> Shape | None:
    for branch in branches(union):
        if branch.kind is not kind:
            continue
        if branch.key is None:
            return branch.member
        if found := settings_at(settings, branch.key):
            tag = found[-1].value
            tag = tag[-1] if isinstance(tag, Texts) else tag
            if branch.values is None or str(tag) in map(str, branch.values):
                return branch.member
    return None


def _typed(shape: Shape, value: Any) -> Any:
    """One source's value as the plain data that ``shape`` expects, where that is unambiguous."""
    inner = present(shape)
    if isinstance(value, dt.date | dt.time):
        return value.isoformat()
    # Only a whole number has one spelling: as text, 1.10 is not 1.1.
    if isinstance(inner, Plain) and inner.cls is str and type(value) is int:
        return str(value)
    if type(value) in (int, float, decimal.Decimal):
        if isinstance(inner, Converted) and inner.classes[0] in (int, decimal.Decimal):
            return str(value)
        return float(value) if isinstance(value, decimal.Decimal) else value
    is_free_text = str in kinds(shape) and not isinstance(inner, Choice)
    if not isinstance(value, Texts | str) or (isinstance(value, str) and is_free_text):
        return value
    texts = value if isinstance(value, Texts) else [value]
    if not is_free_text:
        texts = [text.strip() for text in texts]
    if not is_free_text and {list, dict} & set(kinds(shape)):
        # Not "[::1]:80".
        if texts[-1][:1] + texts[-1][-1:] in ("[]", "{}"):
            try:
                return parse_json(texts[-1])
            except PARSE_ERRORS as error:
                raise Invalid(f"invalid JSON: {error}") from None
        if isinstance(inner, Items | Row):
            if len(texts) == 1:
                texts = [part.strip() for part in texts[0].split(",") if part.strip()]
            return [Texts([text]) for text in texts]
    parser = text_parser(shape)
    return parser(texts) if parser else texts[-1]
