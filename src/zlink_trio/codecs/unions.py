"""How the members of a union are told apart.

A member is picked by looking at the data, never by trying each in turn: trying costs exponential
time on nested unions, and may read a value back as another class than was written.
"""

from __future__ import annotations

import attrs

from zlink_trio.codecs.shapes import Choice, OneOf, Plain, Record, Shape, kinds, wanted


@attrs.frozen
class Branch:
    """Data of type ``kind`` is a ``member`` if it passes the tests that are not ``None``."""

    member: Shape
    kind: type
    key: str | None = None
    """The data has this key."""
    values: tuple[object, ...] | None = None
    """The data, or what it has under ``key``, is one of these."""


class _Ambiguous(Exception):
    pass


def ambiguity(union: OneOf) -> str | None:
    """Why ``union`` cannot be read, if it cannot."""
    try:
        branches(union)
    except _Ambiguous as error:
        return str(error)
    return None


def branches(union: OneOf) -> list[Branch]:
    """The tests that pick a member, in the order to apply them."""
    found: list[Branch] = []
    for kind in kinds(union):
        rivals = [member for member in union.members if kind in kinds(member)]
        records = [rival for rival in rivals if isinstance(rival, Record)]
        if len(rivals) == 1:
            found.append(Branch(rivals[0], kind))
        elif len(records) == len(rivals):
            found += _by_tag(records) or _by_own_field(records)
        else:
            found += _by_value(rivals, kind)
    if int not in kinds(union):
        found += [Branch(branch.member, int) for branch in found if branch.kind is float]
    return found


def _values(choice: Choice) -> tuple[object, ...]:
    return tuple(wire for wire, _ in choice.options)


def _are_distinct(choices: list[Choice]) -> bool:
    values = [value for choice in choices for value in _values(choice)]
    return len(set(values)) == len(values)


def _by_value(rivals: list[Shape], kind: type) -> list[Branch]:
    choices = [rival for rival in rivals if isinstance(rival, Choice)]
    plain = [rival for rival in rivals if isinstance(rival, Plain)]
    if len(choices) == len(rivals) and _are_distinct(choices):
        return [Branch(choice, kind, values=_values(choice)) for choice in choices]
    literals = [c for c in choices if all(wire is value for wire, value in c.options)]
    if plain and len(plain) + len(literals) == len(rivals):
        return [Branch(plain[0], kind)]
    raise _Ambiguous(
        f"several members travel as {wanted(Plain(kind))}, so a reader cannot tell which was "
        "written: keep one, or wrap them in classes"
    )


def _by_tag(records: list[Record]) -> list[Branch]:
    tags = [
        {field.wire_name: shape for field, shape in record.fields if isinstance(shape, Choice)}
        for record in records
    ]
    for key in tags[0]:
        choices = [tag[key] for tag in tags if key in tag]
        if len(choices) == len(records) and _are_distinct(choices):
            pairs = zip(records, choices, strict=True)
            return [Branch(record, dict, key, _values(choice)) for record, choice in pairs]
    return []


def _by_own_field(records: list[Record]) -> list[Branch]:
    if len(records) == 1:
        return [Branch(records[0], dict)]
    for record in records:
        others = [other for other in records if other is not record]
        taken = {field.wire_name for other in others for field, _ in other.fields}
        for field, _ in record.fields:
            if field.required and field.wire_name not in taken:
                return [Branch(record, dict, field.wire_name), *_by_own_field(others)]
    names = " and ".join(record.cls.__name__ for record in records)
    raise _Ambiguous(
        f"a reader cannot tell {names} apart: give each a field such as "
        "kind: Literal['a'] = 'a', with a value of its own"
    )
