"""The shape of what peers say about objects, checked at the door.

A value of the wrong type would otherwise fail later, in a task that the whole host depends on. Here
it is a ``WireError``, which costs the peer its link. Unknown fields pass, so that versions can mix.
"""

from __future__ import annotations

from collections.abc import Callable
from types import NoneType
from typing import Any, Final, TypeAlias

import orjson

from zlink_trio.mesh.wire import WireError
from zlink_trio.objects import letters
from zlink_trio.objects.edge import Unbound

Form: TypeAlias = Callable[[Any], bool]


def _of(*types: type) -> Form:
    return lambda value: type(value) in types


def _row(*forms: Form) -> Form:
    return lambda value: (
        type(value) is list
        and len(value) == len(forms)
        and all(fits(item) for fits, item in zip(forms, value, strict=True))
    )


def _list(fits: Form) -> Form:
    return lambda value: type(value) is list and all(map(fits, value))


def _map(fits: Form) -> Form:
    return lambda value: type(value) is dict and all(map(fits, value.values()))


def _record(required: dict[str, Form], **optional: Form) -> Form:
    forms = required | optional
    return lambda value: (
        type(value) is dict
        and value.keys() >= required.keys()
        and all(forms[name](item) for name, item in value.items() if name in forms)
    )


_TEXT, _INT, _FLAG, _NUMBER = _of(str), _of(int), _of(bool, int), _of(int, float)
_ANY_TEXT: Final = _of(str, NoneType)
_SEAT: Final = _row(_TEXT, _TEXT, _TEXT)

_ARGS: Final[dict[str, Form]] = {
    **dict.fromkeys(("accept", "actor", "actor_type", "chain", "channel", "gateway"), _TEXT),
    **dict.fromkeys(("generation", "mesh", "pool", "text", "topic", "type"), _TEXT),
    **dict.fromkeys(("binding", "max_payload", "placements", "state_version"), _INT),
    "any": _row(_TEXT, _TEXT),
    "metadata": _map(_TEXT),
    "number": _row(_TEXT, _INT),
    "parting": _row(_TEXT, _INT),
    "push": _row(_FLAG, _FLAG, _ANY_TEXT),
    "refused": _list(_TEXT),
    "spot": _TEXT,
    "trace": _ANY_TEXT,
}
_NEEDED: Final = {
    letters.CLIENT_SEND: {"binding"},
    letters.CLIENT_REQUEST: {"binding"},
    letters.EVENT: {"channel", "topic", "number"},
    letters.JOIN: {"spot"},
    letters.ADMIT: {"actor", "actor_type", "mesh"},
    letters.LEAVE: {"spot"},
    letters.BIND: {"binding", "gateway", "generation", "max_payload", "replace"},
    letters.UNBIND: {"binding"},
    letters.CHECK: {"binding"},
    letters.PUSH: {"push"},
    letters.DISCONNECT: {"text"},
}
_PLACING: Final = {"type", "new"}
_CELL: Final = _record(
    {
        **dict.fromkeys(("key", "type", "generation", "stay"), _TEXT),
        **dict.fromkeys(("token", "image_version", "size"), _INT),
    },
    timers=_map(_row(_NUMBER, _INT, _INT)),
    session=_row(_TEXT, _INT, _INT, _FLAG),
    grace=_NUMBER,
)

ADDRESS: Final = _row(_TEXT, _TEXT, _TEXT)
FACTS: Final = _record(
    {
        **dict.fromkeys(("types", "full"), _list(_TEXT)),
        **dict.fromkeys(("weight", "willing", "version"), _INT),
        "started": _NUMBER,
    }
)
OPS: Final[dict[str, Form]] = {
    **dict.fromkeys(("STALE", "PAUSE", "RESUME"), _row(_TEXT, _TEXT)),
    "PART": _TEXT,
    "ARRIVE": _record(
        {"cells": lambda cells: bool(cells) and _list(_CELL)(cells), "chain": _TEXT},
        seat=lambda seat: seat is None or _SEAT(seat),
    ),
    "UNSEAT": _SEAT,
    "PUSH": _row(_TEXT, _TEXT, _FLAG, _FLAG, _ANY_TEXT, _list(_INT)),
    "UNBOUND": _row(_INT, lambda reason: reason in tuple(Unbound), _TEXT),
    "REBOUND": _list(_INT),
    "PUBLISH": _row(
        _TEXT, _TEXT, _record({"channel": _TEXT, "topic": _TEXT}, **_ARGS), _TEXT, _INT
    ),
}
"""By the op's name. The others have no arguments."""


def read(text: bytes, fits: Form | None) -> Any:
    try:
        value = orjson.loads(text)
    except ValueError:
        raise WireError("a message about objects is not JSON") from None
    if fits is not None and not fits(value):
        raise WireError("a message about objects has the wrong shape")
    return value


def read_letter(head: bytes) -> list[Any]:
    """Written out, because every remote call passes here."""
    try:
        fields: list[Any] = orjson.loads(head)
        verb, key, name, content_type, activate, args, stay, place = fields
        if (
            type(verb) is int
            and type(key) is type(name) is type(content_type) is type(stay) is str
            and (activate is None or type(activate) is str)
            and ((args is None and verb < 2 and not place) or _args_fit(verb, args or {}, place))
        ):
            return fields
    except (ValueError, TypeError):
        pass
    raise WireError("a letter has the wrong shape")


def _args_fit(verb: int, args: Any, place: bool) -> bool:
    if type(args) is not dict or (place and not args.keys() >= _PLACING):
        return False
    if verb == letters.CAUGHT_UP:
        return _map(_INT)(args)
    for name, value in args.items():
        if name in _ARGS and not _ARGS[name](value):
            return False
    return verb not in _NEEDED or args.keys() >= _NEEDED[verb]
