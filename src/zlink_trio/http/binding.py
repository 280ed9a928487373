"""Builds a handler's message from the path, the query and the body, in that order of rank."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import orjson

from zlink_trio.codecs import Codecs
from zlink_trio.codecs.base import Invalid, shortened
from zlink_trio.codecs.collector import LARGE, held_back, is_held
from zlink_trio.codecs.json import parse
from zlink_trio.codecs.shapes import Record
from zlink_trio.codecs.text import Parser, text_parser
from zlink_trio.contracts import ConfigurationError, ProtocolError
from zlink_trio.contracts.messages import UNDECLARED
from zlink_trio.hosting.handlers import Handler
from zlink_trio.hosting.signatures import name_of
from zlink_trio.http.request import HttpRequest, parse_query

Bind: TypeAlias = Callable[[HttpRequest], Any]

_is_json = re.compile(rb"application/(?:[\w!#$&^.+-]+\+)?json[ \t]*(?:;|$)", re.IGNORECASE).match


def compile_binding(handler: Handler, names: Sequence[str], codecs: Codecs, free: bool) -> Bind:
    """``names`` are the path's placeholders. Unless ``free``, each must name a field."""
    message = handler.message_type
    shape = None if message in (UNDECLARED, bytes) else codecs.json(message).shape
    fields = shape.fields if isinstance(shape, Record) else []
    by_key = {field.wire_name: text_parser(form) for field, form in fields}
    keys = {field.name: field.wire_name for field, _ in fields} | {key: key for key in by_key}
    from_path: list[tuple[int, str, Parser]] = []
    for index, name in enumerate(names):
        if name in keys:
            if (parser := by_key[keys[name]]) is None:
                raise ConfigurationError(
                    f"{{{name}}} names a field of {name_of(message)} that has no text form"
                )
            from_path.append((index, keys[name], parser))
        elif not free:
            known = f" ({name_of(message)} has {', '.join(by_key)})" if by_key else ""
            raise ConfigurationError(
                f"{{{name}}} names no field of the message that {handler.name} takes{known}; "
                "add the field, or take the zl.HttpRequest"
            )
    if message is UNDECLARED:
        return lambda request: None
    if message is bytes:
        return lambda request: request.body
    codec = codecs.from_clients.json(message)
    if not isinstance(shape, Record):
        return _whole_body(codec.decode)
    return _merged(codec.adopt, from_path, by_key)


def _whole_body(decode: Callable[[bytes], Any]) -> Bind:
    def bind(request: HttpRequest) -> Any:
        if not request.body:
            raise ProtocolError("the request needs a JSON body")
        _check_content_type(request)
        return decode(request.body)

    return bind


def _merged(
    structure: Callable[[Any], Any],
    from_path: Sequence[tuple[int, str, Parser]],
    by_key: dict[str, Parser | None],
) -> Bind:
    loads = orjson.loads
    in_path = {key for _, key, _ in from_path}
    from_query = {key: parser or _no_text for key, parser in by_key.items() if key not in in_path}

    def bind(request: HttpRequest) -> Any:
        if body := request.body:
            if len(body) > LARGE and not is_held():
                return held_back(bind, request)
            if request._fields.get(b"content-type") != b"application/json":
                _check_content_type(request)
            try:
                data = loads(body)
            except orjson.JSONDecodeError:
                data = parse(body)
            if type(data) is not dict:
                raise ProtocolError("the body must be a JSON object")
        else:
            data = {}
        key = ""
        try:
            if request.query_string:
                for key, texts in parse_query(request.query_string).items():
                    if key in from_query:
                        data[key] = from_query[key](texts)
            for index, key, parser in from_path:
                data[key] = parser((request._values[index],))
        except Invalid as error:
            raise error.within(key) from None
        return structure(data)

    return bind


def _no_text(texts: Sequence[str]) -> Any:
    raise Invalid("belongs in the body, not in the query")


def _check_content_type(request: HttpRequest) -> None:
    if not _is_json(request._fields.get(b"content-type", b"")):
        given = shortened(request.content_type, 80)
        raise ProtocolError(
            f"content type {given!r} is not accepted; send application/json"
            if given
            else "a body needs the content type application/json"
        )
