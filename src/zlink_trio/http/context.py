"""The response in the making, which middleware and the handler share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self, final

from zlink_trio.codecs.base import JSON
from zlink_trio.contracts import FrameworkError
from zlink_trio.http.errors import HttpError, describe_failure
from zlink_trio.http.request import HttpRequest, RequestHeaders
from zlink_trio.http.response import HttpResponse, ResponseHeaders, header_line

if TYPE_CHECKING:
    from zlink_trio.http.routes import Route

SWITCHING = 101
JSON_LINE = header_line("Content-Type", JSON)
_ABOUT_THE_BODY = (
    "cache-control",
    "content-disposition",
    "content-encoding",
    "content-range",
    "content-type",
    "etag",
    "expires",
    "last-modified",
)


@final
class HttpContext:
    """In an ``after`` hook it holds the finished response, and ``error`` what was raised."""

    __slots__ = (
        "_body",
        "_route",
        "_status",
        "_status_is_set",
        "_type_line",
        "error",
        "request",
        "response_headers",
    )

    def __init__(self, request: HttpRequest, route: Route) -> None:
        self.request = request
        self._route = route
        self._status = 200
        self._status_is_set = False
        self._body: bytes | None = None
        self._type_line = JSON_LINE
        self.response_headers = ResponseHeaders()
        self.error: Exception | None = None

    @property
    def method(self) -> str:
        return self.request.method

    @property
    def path(self) -> str:
        return self.request.path

    @property
    def route(self) -> str | None:
        """The path as it was mapped, such as ``/games/{gameId}``; ``None`` if nothing matched."""
        return self._route.template

    @property
    def correlation_id(self) -> str:
        return self.request.correlation_id

    @property
    def request_headers(self) -> RequestHeaders:
        return self.request.headers

    @property
    def state(self) -> dict[str, Any]:
        """The same dictionary as ``request.state``."""
        return self.request.state

    @property
    def response_status(self) -> int:
        return self._status

    @response_status.setter
    def response_status(self, status: int) -> None:
        if not (isinstance(status, int) and 200 <= status <= 599):
            raise ValueError(f"a response's status is from 200 to 599, not {status!r}")
        self._status, self._status_is_set = status, True

    @property
    def response_body(self) -> bytes | None:
        return self._body

    @response_body.setter
    def response_body(self, body: bytes | str | None) -> None:
        if isinstance(body, str):
            self._body = body.encode()
        else:
            self._body = body if body is None or type(body) is bytes else bytes(memoryview(body))

    def response_header(self, name: str, value: str) -> Self:
        """Set a header. ``Set-Cookie`` adds up; any other replaces."""
        self.response_headers._put(name, value)
        return self

    def json_response(self, status: int, body: object) -> Self:
        """Answer with ``body``: JSON text as ``str`` or ``bytes``, or a value to encode.

        In a ``before`` hook this skips the handler. In a handler it beats a returned message.
        """
        self.response_body = body if isinstance(body, str | bytes) else self._route.encode_any(body)
        self.response_status = status
        self._type_line = JSON_LINE
        return self

    def _adopt(self, response: HttpResponse) -> None:
        self.response_status = response.status
        self.response_body = response.body or b""
        kind = response.content_type
        self._type_line = header_line("Content-Type", kind) if kind else b""
        self.response_headers._lines.pop("content-type", None)
        if response._headers is not None:
            self.response_headers._merge(response._headers)

    def _settle(self, result: object) -> None:
        """Complete the response with what the handler returned."""
        if isinstance(result, HttpResponse):
            self._adopt(result)
        elif self._body is not None:
            pass
        elif result is None:
            self._status = 204 if self._status == 200 and not self._status_is_set else self._status
            self._body = b""
        else:
            self._type_line, self._body = self._route.encode_reply(result)

    def _fail(self, error: Exception, shown: HttpError | FrameworkError) -> None:
        self.error = error
        self._status, self._body = describe_failure(shown)
        self._type_line = JSON_LINE
        if lines := self.response_headers._lines:
            for name in _ABOUT_THE_BODY:
                lines.pop(name, None)
        if isinstance(shown, HttpError) and shown.headers:
            self.response_headers._merge(shown.headers)


def context_of(request: HttpRequest, route: Route) -> HttpContext:
    if request._context is None:
        request._context = HttpContext(request, route)
    return request._context
