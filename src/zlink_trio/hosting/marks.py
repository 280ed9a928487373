"""Marks on the methods of Spots and sessions, and the search for them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar, overload

import attrs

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


@overload
def handler(method: Method, /) -> Method: ...
@overload
def handler(*, name: str | None = None) -> Callable[[Method], Method]: ...
def handler(method: Any = None, /, *, name: str | None = None) -> Any:
    """Mark a method of a Spot or session as the handler of its message parameter's packet."""
    decorate = marking(HandlerMark(name))
    return decorate if method is None else decorate(method)
