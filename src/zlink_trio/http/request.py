"""A request as handlers see it. Most parts are worked out only when asked for."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, final
from urllib.parse import unquote

from zlink_trio.contracts import ProtocolError
from zlink_trio.http.heads import Fields
from zlink_trio.http.proxies import Client

if TYPE_CHECKING:
    from zlink_trio.http.context import HttpContext

_ABSOLUTE = re.compile(r"https?://[^/]*/?", re.IGNORECASE)


class RequestHeaders(Mapping[str, str]):
    """Names ignore case and are listed in lower case. A repeated header's values are joined."""

    __slots__ = ("_fields",)

    def __init__(self, fields: Fields) -> None:
        self._fields = fields

    def __getitem__(self, name: str) -> str:
        if (value := self._fields.get(name.encode().lower())) is None:
            raise KeyError(name)
        return value.decode("latin-1")

    def __iter__(self) -> Iterator[str]:
        return map(bytes.decode, self._fields)

    def __len__(self) -> int:
        return len(self._fields)


class QueryValues(Mapping[str, str]):
    """A repeated key gives its last value; ``get_all`` gives each."""

    __slots__ = ("_values",)

    def __init__(self, query: str) -> None:
        self._values = parse_query(query)

    def __getitem__(self, key: str) -> str:
        return self._values[key][-1]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(dict(self))

    def get_all(self, key: str) -> list[str]:
        return list(self._values.get(key, ()))


@final
class HttpRequest:
    """The server makes these. ``target`` and ``query_string`` are as sent, not decoded."""

    __slots__ = (
        "_client",
        "_context",
        "_fields",
        "_names",
        "_parameters",
        "_path",
        "_state",
        "_values",
        "body",
        "correlation_id",
        "method",
        "query_string",
        "target",
    )

    _parameters: Any  # Set only for a handler whose parameters the URL fills.

    def __init__(
        self, method: bytes, target: bytes, fields: Fields, client: Client, correlation_id: str = ""
    ) -> None:
        self.method = method.decode()
        self.target = target.decode()
        path, _, self.query_string = self.target.partition("?")
        if path[:1] != "/" and (origin := _ABSOLUTE.match(path)):
            path = "/" + path[origin.end() :]
        self._path = path
        self._fields = fields
        self._client = client
        self.correlation_id = correlation_id
        self.body = b""
        self._names: Sequence[str] = ()
        self._values: Sequence[str] = ()
        self._context: HttpContext | None = None
        self._state: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return f"<HttpRequest {self.method} {self._path!r}>"

    @property
    def path(self) -> str:
        """Decoded as the router reads it. ``%2F`` stays, because it separates no segments."""
        if "%" not in self._path:
            return self._path
        return "/".join(unquote(part).replace("/", "%2F") for part in self._path.split("/"))

    @property
    def headers(self) -> RequestHeaders:
        return RequestHeaders(self._fields)

    @property
    def route_values(self) -> dict[str, str]:
        return dict(zip(self._names, self._values, strict=True))

    @property
    def query_values(self) -> QueryValues:
        return QueryValues(self.query_string)

    @property
    def cookies(self) -> dict[str, str]:
        """A repeated name gives its first value, which browsers take from the closest path."""
        pairs = (pair.partition("=") for pair in self.headers.get("cookie", "").split(";")[::-1])
        return {name.strip(): value.strip().strip('"') for name, sign, value in pairs if sign}

    @property
    def content_type(self) -> str:
        return self.headers.get("content-type", "")

    @property
    def scheme(self) -> str:
        """``http`` or ``https``: what the client used, if a trusted proxy says so."""
        return self._client.scheme(self._fields)

    @property
    def client_address(self) -> str:
        """The client's IP address, looking through trusted proxies."""
        return self._client.address(self._fields)

    @property
    def remote_endpoint(self) -> str:
        """``client_address`` with its port. Behind a trusted proxy it has none."""
        return self._client.endpoint(self._fields)

    @property
    def state(self) -> dict[str, Any]:
        """For middleware and the handler to share during this request."""
        if self._state is None:
            self._state = {}
        return self._state


def decoded(text: str, where: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:
        raise ProtocolError(f"the {where} is not valid UTF-8") from None


def parse_query(query: str) -> dict[str, list[str]]:
    """What ``urllib.parse.parse_qs`` does with blank values kept, at a third of its cost."""
    values: dict[str, list[str]] = {}
    for pair in query.replace("+", " ").split("&"):
        if pair:
            key, _, value = pair.partition("=")
            if "%" in pair:
                key, value = decoded(key, "query"), decoded(value, "query")
            if key in values:
                values[key].append(value)
            else:
                values[key] = [value]
    return values
