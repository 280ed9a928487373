"""What every format offers, and the error that knows where in a message it arose."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final, Generic, Protocol, Self, TypeVar

from zlink_trio.contracts.errors import ProtocolError

T = TypeVar("T")

JSON: Final = "application/json"
MSGPACK: Final = "application/x-msgpack"
PROTOBUF: Final = "application/x-protobuf"
RAW: Final = "application/octet-stream"


class TypeCodec(Generic[T]):
    """One type in one format. Both functions raise ``ProtocolError`` for what does not fit."""

    __slots__ = ("content_type", "decode", "encode")

    def __init__(
        self, content_type: str, encode: Callable[[T], bytes], decode: Callable[[bytes], T]
    ) -> None:
        self.content_type = content_type
        self.encode = encode
        self.decode = decode


class Codec(Protocol):
    """A format of the application's own, for ``options.codecs().add``."""

    @property
    def content_type(self) -> str:
        """The media type that marks this format on the wire."""

    def supports(self, tp: Any, /) -> bool:
        """Whether this format can carry messages of type ``tp``. Asked once for each type."""

    def encode(self, value: Any, /) -> bytes:
        """The bytes of a message."""

    def decode(self, data: bytes, tp: Any, /) -> Any:
        """The message of type ``tp`` in ``data``. Any exception means that it is malformed."""


class Key(str):
    """A step of a path that is a mapping's key, and so is data rather than a field's name."""

    __slots__ = ()


class Invalid(ProtocolError):
    """A value that breaks a rule, with the field names, indexes and keys that lead to it."""

    def __init__(self, reason: str, *path: str | int) -> None:
        super().__init__(reason)
        self.reason = reason
        self.path: tuple[str | int, ...] = ()
        self.within(*path)

    def within(self, *path: str | int) -> Self:
        """Put ``path`` in front of the present one."""
        self.path = (*path, *self.path)
        steps = [_step(step) for step in self.path[:_SHOWN_STEPS]]
        where = "".join(steps).removeprefix(".") + "..." * (len(self.path) > _SHOWN_STEPS)
        self.message = f"{where}: {self.reason}" if where else self.reason
        self.args = (self.message,)
        return self


_SHOWN_STEPS = 16


def _step(step: str | int) -> str:
    if isinstance(step, Key):
        return f"[{shortened(step, 40)!r}]"
    return f"[{step}]" if isinstance(step, int) else f".{step}"


def shortened(text: str, limit: int) -> str:
    """``text`` cut to a length that an error message can carry."""
    return text if len(text) <= limit else text[:limit] + "..."
