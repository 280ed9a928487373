"""Carries along the stored fields that this release's state classes do not know.

The fields stay with the instance they were read for, wherever it moves within the state. If that
instance is gone, a new one standing in its place takes them, since that is how a frozen class is
changed. If there is none, the application has removed the whole entry, and they go with it. Places
in a list shift, so there the heir is the new instance with the most telling values in common.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from typing import Any, TypeAlias
from uuid import UUID

from zlink_trio.codecs import Codecs
from zlink_trio.codecs.fields import fields_of, has_fields

Path: TypeAlias = tuple[Any, ...]


class _Index(int):
    """A step of a path that is a place in a list."""


class Strays:
    def __init__(self, codecs: Codecs, state: Any, stored: Any, rewritten: Any) -> None:
        """Find what is in ``stored`` but not in ``rewritten``, the data that ``state`` gives."""
        self._codecs = codecs
        places = list(self._records(state, rewritten, ()))
        known = {path: data for path, _, data in places}
        self._owners = {path: owner for path, owner, _ in places}  # Held, so no id is reused.
        self._found = {
            path: extra
            for path, _, data in self._records(state, stored, ())
            if (extra := {k: v for k, v in data.items() if k not in known.get(path, data)})
        }

    def __bool__(self) -> bool:
        return bool(self._found)

    def graft(self, state: Any, data: Any) -> None:
        """Add the fields to ``data``, the plain form of ``state``."""
        places = list(self._records(state, data, ()))
        before, self._owners = self._owners, {path: owner for path, owner, _ in places}
        moved = _follow(before, self._owners)
        self._found = {moved[path]: extra for path, extra in self._found.items() if path in moved}
        for path, _, fields in places:
            for name, value in self._found.get(path, {}).items():
                fields.setdefault(name, value)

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
            children = zip(map(_Index, range(len(data))), value, data, strict=False)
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


def _follow(before: dict[Path, Any], now: dict[Path, Any]) -> dict[Path, Path]:
    """Where each record of ``before`` is now, or its heir. Outer records come first in both."""
    where = {id(owner): path for path, owner in now.items()}
    moved = {path: where[id(owner)] for path, owner in before.items() if id(owner) in where}
    taken = set(map(id, before.values()))
    gone = _by_container({path: owner for path, owner in before.items() if path not in moved})
    new = _by_container({path: owner for path, owner in now.items() if id(owner) not in taken})
    if () in before and () not in moved:
        moved[()] = ()
    had, has = (Counter(path[:-1] for path in paths) for paths in (before, now))
    for container, owners in sorted(gone.items(), key=lambda item: len(item[0])):
        outer = next(
            container[:n] for n in range(len(container), -1, -1) if container[:n] in before
        )
        if outer in moved:
            there = moved[outer] + container[len(outer) :]
            heirs = _heirs(owners, new.get(there, {}), has[there] < had[container])
            moved |= {(*container, step): (*there, heir) for step, heir in heirs.items()}
    return moved


def _by_container(records: dict[Path, Any]) -> dict[Path, dict[Any, Any]]:
    containers: dict[Path, dict[Any, Any]] = defaultdict(dict)
    for path, owner in records.items():
        if path:
            containers[path[:-1]][path[-1]] = owner
    return containers


def _heirs(gone: dict[Any, Any], new: dict[Any, Any], shrank: bool) -> dict[Any, Any]:
    """Pair the steps of one container. A value tells only if no other gone record has it."""
    if not isinstance(next(iter(gone)), _Index):
        return {step: step for step in gone if step in new}
    holders = defaultdict(list)
    for step, owner in gone.items():
        for value in _values(owner):
            holders[value].append(step)
    votes = Counter(
        (holders[value][0], step)
        for step, owner in new.items()
        for value in _values(owner)
        if len(holders.get(value, ())) == 1
    )
    pairs = sorted(votes, key=lambda pair: (-votes[pair], pair[0] != pair[1]))
    if not shrank:
        pairs += [(step, step) for step in gone if step in new]
    heirs: dict[Any, Any] = {}
    free = set(new)
    for step, heir in pairs:
        if step not in heirs and heir in free:
            heirs[step] = heir
            free.remove(heir)
    return heirs


def _values(owner: Any) -> Iterator[tuple[str, Hashable]]:
    cls: type = type(owner)
    items = ((n, getattr(owner, n)) for n, _ in _names(cls)) if has_fields(cls) else owner.items()
    return (item for item in items if isinstance(item[1], str | int | UUID))


@functools.cache
def _names(cls: type) -> tuple[tuple[str, str], ...]:
    return tuple((field.name, field.wire_name) for field in fields_of(cls))
