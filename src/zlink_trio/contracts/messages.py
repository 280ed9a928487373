"""What a message class says about itself: its packet name, field spelling and reply type."""

from __future__ import annotations

import functools
import sys
import typing
from collections.abc import Callable
from typing import Annotated, Any, Final, Generic, Literal, TypeAlias, TypeVar

from zlink_trio.contracts.generics import type_arguments

Reply_co = TypeVar("Reply_co", covariant=True)
Class = TypeVar("Class", bound=type)

Naming: TypeAlias = Literal["snake", "camel"]

INT64_MARK: Final = "zlink.int64"
Int64: TypeAlias = Annotated[int, INT64_MARK]
"""An integer that travels as a decimal string, because browsers round numbers past 2**53."""

UNDECLARED: Final[Any] = object()
"""Stands for a type that nobody stated, since ``None`` is a valid reply type."""


class Request(Generic[Reply_co]):
    """Base of a message that is answered: ``class Add(zl.Request[Total])``."""

    __slots__ = ()


def packet(name: str | None = None, *, naming: Naming | None = None) -> Callable[[Class], Class]:
    """Set a class's packet name, the spelling of its fields on the wire, or both.

    A subclass inherits the spelling but not the name. With neither, it only marks a message.
    """
    if name is not None and not isinstance(name, str):
        raise TypeError("zl.packet needs parentheses: @zl.packet('Name')")
    if name is not None and (not 1 <= len(name.encode()) <= 255 or name.startswith("$zlink.")):
        raise ValueError(f"packet name {name!r} must be 1-255 bytes and not start with '$zlink.'")
    if naming not in (None, "snake", "camel"):
        raise ValueError(f"naming must be 'snake' or 'camel', not {naming!r}")

    def mark(cls: Class) -> Class:
        setattr(cls, "__zlink_message__", True)  # noqa: B010
        if name is not None:
            setattr(cls, "__zlink_packet__", name)  # noqa: B010
        if naming is not None:
            setattr(cls, "__zlink_naming__", naming)  # noqa: B010
        return cls

    return mark


def is_marked_message(cls: type) -> bool:
    """Whether ``cls`` says that it is a message. An unmarked class may be one too, or a service."""
    return issubclass(cls, Request) or hasattr(cls, "__zlink_message__")


def packet_name(cls: type) -> str:
    """The name that picks the handler for messages of ``cls``."""
    return str(vars(cls).get("__zlink_packet__", cls.__name__))


def wire_name(cls: type, field: str) -> str:
    """How ``cls`` spells ``field`` on the wire."""
    if getattr(cls, "__zlink_naming__", "snake") == "snake":
        return field
    first, *rest = field.strip("_").split("_")
    return first + "".join(word[:1].upper() + word[1:] for word in rest)


@functools.cache
def reply_type(cls: type) -> Any:
    """The ``T`` of a ``Request[T]`` (``NoneType`` for ``None``), else ``UNDECLARED``."""
    declared = (bound for base, bound in type_arguments(cls) if base is Request and bound)
    if (bound := next(declared, None)) is None:
        return UNDECLARED
    # A quoted name, as in Request["T"], belongs to the module of whichever class wrote it.
    names: dict[str, Any] = {}
    for owner in reversed(cls.__mro__):
        if any(map(_is_request, vars(owner).get("__orig_bases__", ()))):
            names |= getattr(sys.modules.get(owner.__module__), "__dict__", {})
            names[owner.__name__] = owner
    holder = type("Holder", (), {"__annotations__": {"reply": bound[Reply_co]}})
    return typing.get_type_hints(holder, names, {}, include_extras=True)["reply"]


def _is_request(base: Any) -> bool:
    origin = typing.get_origin(base)
    return isinstance(origin, type) and issubclass(origin, Request)


def no_reply_declared(message: object) -> TypeError:
    """The error for a request whose reply type is neither declared nor given."""
    name = type(message).__name__
    return TypeError(f"{name} declares no reply: make it a zl.Request[T], or pass reply=T")
