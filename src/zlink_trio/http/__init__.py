"""The HTTP server: routes, middleware and limits."""

from zlink_trio.http.builder import HttpBuilder
from zlink_trio.http.context import HttpContext
from zlink_trio.http.cors import Cors
from zlink_trio.http.errors import HttpError
from zlink_trio.http.request import HttpRequest
from zlink_trio.http.response import HttpResponse
from zlink_trio.http.routes import HttpRoute
from zlink_trio.http.runtime import HttpRuntime
from zlink_trio.net.tls import TlsOptions

__all__ = [
    "Cors",
    "HttpBuilder",
    "HttpContext",
    "HttpError",
    "HttpRequest",
    "HttpResponse",
    "HttpRoute",
    "HttpRuntime",
    "TlsOptions",
]
