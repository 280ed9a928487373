"""One route: its declaration, its public description and its compiled form."""

from __future__ import annotations

import functools
import operator
import re
import types
import typing
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import attrs

from zlink_trio.codecs import Codecs
from zlink_trio.codecs.base import RAW
from zlink_trio.codecs.fields import has_fields
from zlink_trio.contracts import ConfigurationError, ProtocolError
from zlink_trio.contracts.messages import UNDECLARED
from zlink_trio.hosting.handlers import Handler, Invoke
from zlink_trio.hosting.host import Host
from zlink_trio.hosting.metrics import Counter
from zlink_trio.hosting.signatures import name_of
from zlink_trio.http.binding import Bind, compile_binding
from zlink_trio.http.context import JSON_LINE, HttpContext, context_of
from zlink_trio.http.inputs import Inputs, is_required
from zlink_trio.http.request import HttpRequest
from zlink_trio.http.response import HttpResponse, header_line
from zlink_trio.net.connection import Connection

Upgrade: TypeAlias = Callable[[HttpRequest, Connection, bytes], Awaitable[None]]
"""Takes over a connection, with the bytes that followed the request, and writes the 101 itself.

Before it has written anything it may raise ``HttpError`` or ``FrameworkError`` to refuse.
"""

_PLACEHOLDER = re.compile(r"\{([^\W\d][\w-]*)\}")
_RAW_LINE = header_line("Content-Type", RAW)


@attrs.frozen
class RouteSpec:
    """What the builder records."""

    method: str
    path: str
    handler: Any
    builtin: bool = False
    stream_node: str | None = None


@attrs.frozen
class HttpRoute:
    """A route, as ``HttpRuntime.routes`` describes it."""

    method: str
    path: str
    placeholders: tuple[str, ...]
    name: str
    handler: Any  # The class or function that was mapped.
    function: Callable[..., Any]  # That function, or the class's ``handle``.
    message_type: Any  # ``None`` if the handler takes no message.
    message_is_optional: bool
    parameters_type: Any  # A class whose fields are the parameters that the URL fills, or ``None``.
    reply_type: Any  # ``None`` if it returns no message, ``typing.Any`` if it does not say.
    may_return_none: bool
    may_return_response: bool
    builtin: bool  # Health, metrics, fixed content, stream upgrades and the like.


class Route:
    """``invoke(bind(request), request, scope)`` runs the handler.

    A request that matches nothing gets a route too, with no ``template``.
    """

    __slots__ = (
        "_codecs",
        "bind",
        "counters",
        "encode",
        "invoke",
        "method",
        "name",
        "names",
        "plain_reply",
        "template",
        "upgrade",
    )

    def __init__(self, codecs: Codecs, invoke: Invoke) -> None:
        self._codecs = codecs
        self.invoke = invoke
        self.method = self.name = ""
        self.template: str | None = None
        self.names: tuple[str, ...] = ()
        self.bind: Bind = lambda request: None
        self.encode: Callable[[Any], bytes] = self.encode_any
        self.plain_reply: type | None = None  # A result of exactly this class is a JSON reply.
        self.upgrade: Upgrade | None = None
        self.counters: dict[int, Counter] = {}

    def encode_any(self, value: object) -> bytes:
        return _blaming_us(self._codecs.json(_type_of(value)).encode)(value)

    def encode_reply(self, result: object) -> tuple[bytes, bytes]:
        """The content type's line and the body, for a handler's result."""
        if isinstance(result, bytes):
            return _RAW_LINE, result
        return JSON_LINE, self.encode(result)


def _blaming_us(encode: Callable[[Any], bytes]) -> Callable[[Any], bytes]:
    """A reply that does not fit its type is the server's fault, and must not become a 400."""

    def encode_reply(value: object) -> bytes:
        try:
            return encode(value)
        except ProtocolError as error:
            raise TypeError(f"the reply cannot be written as JSON: {error}") from None

    return encode_reply


def _type_of(value: object) -> Any:
    if isinstance(value, list) and value and has_fields(type(value[0])):
        return types.GenericAlias(list, type(value[0]))
    return Any if isinstance(value, dict | list) else type(value)


def split_template(path: str) -> tuple[list[str | None], tuple[str, ...]]:
    """The segments of a mapped path, with ``None`` for each placeholder, and their names."""
    if not isinstance(path, str) or not path.startswith("/") or "?" in path or "#" in path:
        raise ConfigurationError("a path starts with '/' and has no query, as in '/games/{id}'")
    segments: list[str | None] = []
    names = []
    for segment in path.split("/"):
        if found := _PLACEHOLDER.fullmatch(segment):
            if found[1] in names:
                raise ConfigurationError(f"{segment} appears twice; rename one")
            names.append(found[1])
        elif any(bracket in segment for bracket in "{}<>"):
            raise ConfigurationError(
                f"{segment!r} is no placeholder; write a name in braces as a whole segment"
            )
        segments.append(None if found else segment)
    return segments, tuple(names)


def compile_route(spec: RouteSpec, host: Host) -> tuple[Route, HttpRoute]:
    names = split_template(spec.path)[1]
    given = {
        HttpRequest: lambda request: request,
        HttpContext: lambda request: context_of(request, route),
    }
    inputs = Inputs(spec.method, names, host.codecs)
    handler = host.invoker.node_handler(spec.handler, given, inputs.choose)
    message = inputs.message
    route: Route = Route(host.codecs, handler.invoke)
    route.method, route.template = spec.method, spec.path
    route.name, route.names = handler.name, names
    reply, arms = _reply_of(handler)
    raw = HttpRequest in handler.takes
    if raw and not (message or inputs.parameters_type) and reply not in (None, Any):
        raise ConfigurationError(
            f"{handler.name} takes only the raw request but returns {name_of(reply)}; return a "
            "zl.HttpResponse, or take a message too"
        )
    route.bind = compile_binding(handler.name, inputs, free=raw or spec.builtin)
    if reply not in (None, Any, bytes):
        route.encode = _blaming_us(host.codecs.json(reply).encode)
        route.plain_reply = typing.get_origin(reply) or reply
    return route, HttpRoute(
        spec.method,
        spec.path,
        names,
        handler.name,
        spec.handler,
        handler.function,
        message and message.type,
        message is not None and not is_required(message),
        inputs.parameters_type,
        reply,
        types.NoneType in arms,
        HttpResponse in arms,
        spec.builtin,
    )


def _reply_of(handler: Handler) -> tuple[Any, tuple[Any, ...]]:
    """The type of the messages that the handler returns, and all that it may return."""
    returns = handler.returns
    if returns is UNDECLARED:
        returns = Any if handler.reply_type() is types.NoneType else handler.reply_type()
    union = typing.get_origin(returns) in (typing.Union, types.UnionType)
    arms = typing.get_args(returns) if union else (returns,)
    messages = [arm for arm in arms if arm not in (HttpResponse, types.NoneType)]
    return (functools.reduce(operator.or_, messages) if messages else None), arms
