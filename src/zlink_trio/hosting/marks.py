"""Marks on the methods of Spots and sessions, and the search for them."""

from __future__ import annotations

import difflib
import logging
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar, overload

import attrs

log = logging.getLogger("zlink.hosting")

Method = TypeVar("Method", bound=Callable[..., Any])
Mark = TypeVar("Mark")


@attrs.frozen
class HandlerMark:
    name: str | None = None


def marking(mark: object) -> Callable[[Method], Method]:
    def decorate(method: Method) -> Method:
        vars(method).setdefault("__zlink_marks__", []).append(mark)
        return method

    return decorate


def marked(cls: type, kind: type[Mark]) -> Iterator[tuple[Callable[..., Any], Mark]]:
    """The methods of ``cls`` with a mark of ``kind``. An override inherits its base's marks."""
    seen = set()
    for owner in cls.__mro__:
        for name, member in vars(owner).items():
            marks = getattr(member, "__zlink_marks__", ()) if callable(member) else ()
            if marks and name not in seen:
                seen.add(name)
                yield from ((getattr(cls, name), m) for m in marks if isinstance(m, kind))


def warn_of_misspelt_callbacks(cls: type, callbacks: Collection[str]) -> None:
    """Callbacks are found by name, so nothing else would notice an ``on_actor_leave``."""
    for name in dir(cls):
        if not name.startswith("on_") or name in callbacks:
            continue
        close = difflib.get_close_matches(name, callbacks, n=1, cutoff=0.8)
        if close and not hasattr(getattr(cls, name), "__zlink_marks__"):
            log.warning("%s.%s is no callback; is it meant to be %s?", cls.__name__, name, *close)


@overload
def handler(method: Method, /) -> Method: ...
@overload
def handler(*, name: str | None = None) -> Callable[[Method], Method]: ...
def handler(method: Any = None, /, *, name: str | None = None) -> Any:
    """Mark a method of a Spot or session as the handler of its message parameter's packet."""
    decorate = marking(HandlerMark(name))
    return decorate if method is None else decorate(method)
