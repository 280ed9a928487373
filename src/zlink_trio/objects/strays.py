"""Carries along the stored fields that this release's state classes do not know.

The fields stay with the instance they were read for, wherever it moves within the state. If that
instance is gone, a new one standing in its place takes them, since that is how a frozen class is
changed. If there is none, the application has removed the whole entry, and they go with it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, TypeAlias

from zlink_trio.codecs import Codecs
from zlink_trio.codecs.fields import fields_of, has_fields

Path: TypeAlias = tuple[Any, ...]


class Strays:
    def __init__(self, codecs: Codecs, state: Any, stored: Any, rewritten: Any) -> None:
        """Find what is in ``stored`` but not in ``rewritten``, the data that ``state`` gives."""
        self._codecs = codecs
        places = list(self._records(state, rewritten, ()))
        known = {path: data for path, _, data in places}
        self._seen = {id(owner): owner for _, owner, _ in places}  # Held, so that no id is reused.
        self._found = [
            (path, owner, extra)
            for path, owner, data in self._records(state, stored, ())
            if (extra := {k: v for k, v in data.items() if k not in known.get(path, data)})
        ]

    def __bool__(self) -> bool:
        return bool(self._found)

    @property
    def are_nested(self) -> bool:
        """Whether some belong to records that the application may move or replace."""
        return any(path for path, _, _ in self._found)

    def graft(self, state: Any, data: Any) -> None:
        """Add the fields to ``data``, the plain form of ``state``."""
        places = {place[0]: place for place in self._records(state, data, ())}
        by_owner = {id(place[1]): place for place in places.values()}
        taken, self._seen = self._seen, {key: place[1] for key, place in by_owner.items()}
        kept = []
        for path, owner, extra in self._found:
            place = by_owner.get(id(owner))
            if place is None and path in places and id(places[path][1]) not in taken:
                place = places[path]
            if place is not None:
                place[2].update({k: v for k, v in extra.items() if k not in place[2]})
                kept.append((place[0], place[1], extra))
        self._found = kept

    def _records(self, value: Any, data: Any, path: Path) -> Iterator[tuple[Path, Any, Any]]:
        """Each record within ``value``, with its path and its dict within ``data``."""
        children: Iterator[tuple[Any, Any, Any]]
        if isinstance(data, dict):
            if has_fields(type(value)):
                yield path, value, data
                cls: type = type(value)
                names = _names(cls)
                children = ((n, getattr(value, n), data.get(wire)) for n, wire in names)
            elif isinstance(value, Mapping):
                if all(type(key) is str for key in value):
                    yield path, value, data  # It may be a TypedDict.
                    children = ((key, item, data.get(key)) for key, item in value.items())
                else:
                    children = zip(value, value.values(), data.values(), strict=False)
            else:
                return
        elif isinstance(data, list) and isinstance(value, Sequence):
            children = zip(range(len(data)), value, data, strict=False)
        elif isinstance(data, list) and isinstance(value, Set):
            children = self._members(value, data)
        else:
            return
        for step, child, child_data in children:
            if isinstance(child_data, dict | list):
                yield from self._records(child, child_data, (*path, step))

    def _members(self, value: Set[Any], data: list[Any]) -> Iterator[tuple[Any, Any, Any]]:
        """A set has no order, so its members are paired with their data by reading it again."""
        members = {member: member for member in value}
        kinds = {type(member) for member in members}
        if len(kinds) == 1 and has_fields(kind := kinds.pop()):
            for item in data:
                if (member := members.get(self._codecs.json(kind).structure(item))) is not None:
                    yield member, member, item


@functools.cache
def _names(cls: type) -> tuple[tuple[str, str], ...]:
    return tuple((field.name, field.wire_name) for field in fields_of(cls))
