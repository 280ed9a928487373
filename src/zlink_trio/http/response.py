"""A response as handlers build it."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Self, TypeAlias, final

from zlink_trio.codecs.base import JSON

HeaderPairs: TypeAlias = Mapping[str, str] | Iterable[tuple[str, str]]

_is_name = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+").fullmatch
_is_value = re.compile(r"[\t\x20-\x7e\x80-\xff]*").fullmatch


def header_line(name: str, value: str) -> bytes:
    """One header as it is sent, or ``ValueError`` if it could break out of its line."""
    if not isinstance(value, str):
        raise TypeError(f"header {name}: the value must be a str, not {type(value).__name__}")
    if not ((value.isascii() and value.isprintable()) or _is_value(value)):
        raise ValueError(
            f"header {name}: a value cannot hold CR, LF, other control characters or text outside "
            "Latin-1; percent-encode it"
        )
    return _line_start(name) + value.strip(" \t").encode("latin-1") + b"\r\n"


@functools.lru_cache(1024)
def _line_start(name: str) -> bytes:
    if not _is_name(name):
        raise ValueError(f"{name!r} is not a valid header name")
    return f"{name}: ".encode()


class ResponseHeaders(MutableMapping[str, str]):
    """Names ignore case. Assigning replaces a header, and ``add`` repeats it."""

    __slots__ = ("_lines",)

    def __init__(self, headers: HeaderPairs | None = None) -> None:
        self._lines: dict[str, bytes] = {}  # By lower-case name: checked, and ready to send.
        if headers is None:
            return
        if isinstance(headers, ResponseHeaders):
            self._lines.update(headers._lines)
        else:
            for name, value in headers.items() if isinstance(headers, Mapping) else headers:
                self.add(name, value)

    def __getitem__(self, name: str) -> str:
        if name.lower() not in self._lines:
            raise KeyError(name)
        return ", ".join(self.get_all(name))

    def __setitem__(self, name: str, value: str) -> None:
        self._lines[name.lower()] = header_line(name, value)

    def __delitem__(self, name: str) -> None:
        del self._lines[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._lines)

    def __len__(self) -> int:
        return len(self._lines)

    def __repr__(self) -> str:
        return repr(dict(self))

    def add(self, name: str, value: str) -> None:
        key = name.lower()
        self._lines[key] = self._lines.get(key, b"") + header_line(name, value)

    def get_all(self, name: str) -> list[str]:
        lines = self._lines.get(name.lower(), b"").splitlines()
        return [line.partition(b": ")[2].decode("latin-1") for line in lines]

    def _put(self, name: str, value: str) -> None:
        if (key := name.lower()) == "set-cookie":
            self.add(name, value)
        else:
            self._lines[key] = header_line(name, value)

    def _merge(self, other: ResponseHeaders) -> None:
        """Take over ``other``'s headers. Cookies add up."""
        cookies = self._lines.get("set-cookie")
        self._lines.update(other._lines)
        if cookies and "set-cookie" in other._lines:
            self._lines["set-cookie"] = cookies + other._lines["set-cookie"]


@final
class HttpResponse:
    """A whole response. A ``str`` body is sent as UTF-8; ``Content-Length`` is always computed.

    The server never changes one, so a handler may return the same object every time.
    """

    __slots__ = ("_headers", "body", "content_type", "status")

    def __init__(
        self,
        status: int = 200,
        body: bytes | str = b"",
        content_type: str = JSON,
        headers: HeaderPairs | None = None,
    ) -> None:
        self.status = status
        self.body = body
        self.content_type = content_type
        self._headers = ResponseHeaders(headers) if headers else None

    def __repr__(self) -> str:
        return f"<HttpResponse {self.status} {self.content_type!r}, length {len(self.body)}>"

    @property
    def headers(self) -> ResponseHeaders:
        if self._headers is None:
            self._headers = ResponseHeaders()
        return self._headers

    def header(self, name: str, value: str) -> Self:
        """Set a header. ``Set-Cookie`` adds up; any other replaces."""
        self.headers._put(name, value)
        return self
