"""From a call's arguments to the request that is sent."""

from __future__ import annotations

import re
import urllib.parse
from collections.abc import AsyncIterable, Mapping
from typing import Any, TypedDict

import httpx
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from zlink_trio.codecs import Codecs
from zlink_trio.codecs.base import Invalid
from zlink_trio.codecs.fields import has_fields
from zlink_trio.codecs.json import dump_exactly
from zlink_trio.contracts import ProtocolError

_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~]*")
_TRACE = TraceContextTextMapPropagator()


class CallOptions(TypedDict, total=False):
    """The keyword arguments that every call takes."""

    params: Mapping[str, Any]
    query: Any
    headers: Mapping[str, str]
    timeout: float
    content: bytes | AsyncIterable[bytes]
    form: Mapping[str, Any]
    files: Mapping[str, Any]


def checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not (_TOKEN.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
            # Not the value, which may be a secret.
            raise ProtocolError(f"header {name!r} must be printable ASCII on one line")
    return {name: value.strip() for name, value in headers.items()}


class RequestBuilder:
    def __init__(self, base_url: httpx.URL, headers: httpx.Headers, codecs: Codecs) -> None:
        self._base = str(base_url).rstrip("/")
        self._headers = headers
        self._codecs = codecs

    def build(self, method: str, path: str, message: Any, options: CallOptions) -> httpx.Request:
        if unknown := options.keys() - CallOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        bodies = (message is not None, "content" in options, options.keys() & {"form", "files"})
        if sum(map(bool, bodies)) > 1:
            raise ProtocolError("give one body: a message, content=, or form= and files=")
        if not _TOKEN.fullmatch(method):
            raise ProtocolError(f"{method!r} is no HTTP method")
        headers = self._headers.copy()
        _TRACE.inject(headers)
        content = options.get("content")
        if not isinstance(content, bytes | str | AsyncIterable | None):
            kind = type(content).__name__
            raise TypeError(f"content= takes bytes or an async iterable of bytes, not {kind}")
        if message is not None:
            content_type, content = self._encoded(message)
            headers["Content-Type"] = content_type
        headers.update(checked_headers(options.get("headers", {})))
        try:
            return httpx.Request(
                method,
                self._url(path, options),
                headers=headers,
                content=content,
                data=self._texts(options.get("form")),
                files=options.get("files"),
            )
        except (httpx.InvalidURL, UnicodeError) as error:
            raise ProtocolError("the path or query cannot be part of a URL") from error

    def _encoded(self, message: Any) -> tuple[str, bytes]:
        if isinstance(message, list | tuple | dict) and not hasattr(message, "_fields"):
            codec, message = self._codecs.json(Any), self._plain(message)
            return codec.content_type, codec.encode(message)
        own = self._codecs.for_type(type(message))
        return own.content_type, own.encode(message)

    def _plain(self, value: Any) -> Any:
        """Plain data for a value that comes without a declared type."""
        if has_fields(type(value)) or not isinstance(value, list | tuple | Mapping):
            return self._codecs.json(type(value)).unstructure(value)
        if isinstance(value, Mapping):
            return {key: self._plain(item) for key, item in value.items()}
        return [self._plain(item) for item in value]

    def _texts(self, values: Any) -> dict[str, list[str]]:
        """A mapping or a message as query or form fields. ``None`` is left out."""
        data = {} if values is None else self._plain(values)
        if not isinstance(data, dict):
            raise ProtocolError("a query or form must be a mapping or a message")
        return {
            key: [_text(key, item) for item in (value if isinstance(value, list) else [value])]
            for key, value in data.items()
            if value is not None
        }

    def _url(self, path: str, options: CallOptions) -> str:
        if not path.startswith("/"):
            raise ProtocolError("the path must start with '/'; the client has the base URL")
        if "#" in path:
            raise ProtocolError("what follows a '#' would not be sent; write %23, or use params=")
        params = options.get("params", {})

        def fill(placeholder: re.Match[str]) -> str:
            if (name := placeholder[1]) not in params:
                raise ProtocolError(f"the path has {{{name}}}: give it a value in params=")
            # A URL has no spelling of these that stays in its own segment.
            if (text := _text(name, self._plain(params[name]))) in ("", ".", ".."):
                raise Invalid(f"{text!r} cannot be a segment of a path", name)
            return urllib.parse.quote(text, safe="")

        url = self._base + re.sub(r"\{([\w-]+)\}", fill, path)
        query = urllib.parse.urlencode(self._texts(options.get("query")), doseq=True)
        return f"{url}{'&' if '?' in url else '?'}{query}" if query else url


def _text(key: str, data: Any) -> str:
    if data is None or isinstance(data, list | dict):
        raise Invalid("cannot be written as text in a URL or form", key)
    return data if type(data) is str else dump_exactly(data).decode().strip('"')
