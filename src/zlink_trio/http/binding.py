"""Builds a handler's inputs from the path, the query and the body, in that order of rank."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import orjson

from zlink_trio.codecs.base import Invalid, shortened
from zlink_trio.codecs.collector import LARGE, held_back, is_held
from zlink_trio.codecs.json import parse
from zlink_trio.codecs.shapes import Record
from zlink_trio.codecs.text import Parser, text_parser
from zlink_trio.contracts import ConfigurationError, ProtocolError
from zlink_trio.hosting.signatures import name_of
from zlink_trio.http.inputs import Inputs, default_of, is_required
from zlink_trio.http.request import HttpRequest, parse_query

Bind: TypeAlias = Callable[[HttpRequest], Any]

_is_json = re.compile(rb"application/(?:[\w!#$&^.+-]+\+)?json[ \t]*(?:;|$)", re.IGNORECASE).match


class _UrlFields:
    """How the path and the query fill the fields of a class. Another type has none."""

    def __init__(self, tp: Any, inputs: Inputs) -> None:
        self.codec = inputs.codecs.from_clients.json(tp)
        fields = self.codec.shape.fields if isinstance(self.codec.shape, Record) else []
        by_key = {field.wire_name: text_parser(form) for field, form in fields}
        keys = {field.name: field.wire_name for field, _ in fields} | {key: key for key in by_key}
        self.keys = list(by_key)
        self.path: dict[str, tuple[int, str, Parser]] = {}
        for index, name in enumerate(inputs.placeholders):
            if name in keys:
                if (parser := by_key[keys[name]]) is None:
                    raise ConfigurationError(
                        f"{{{name}}} names a field of {name_of(tp)} that has no text form"
                    )
                self.path[name] = index, keys[name], parser
        in_path = {key for _, key, _ in self.path.values()}
        self.query = {key: by_key[key] or _no_text for key in by_key if key not in in_path}


def compile_binding(handler: str, inputs: Inputs, *, free: bool) -> Bind:
    """What gives the message. Unless ``free``, each placeholder must name an input."""
    message = inputs.message
    parameters = _UrlFields(inputs.parameters_type, inputs)
    fields = _UrlFields(message and message.type, inputs)
    for name in inputs.placeholders:
        if not (free or name in parameters.path or name in fields.path):
            known = ", ".join(parameters.keys + fields.keys) or "none"
            raise ConfigurationError(
                f"{{{name}}} names no field of the message and no parameter that {handler} takes "
                f"(it has {known}); add one, or take the zl.HttpRequest"
            )
    # A value from the path is never dropped, so a message that alone takes one is always made.
    spare = fields.path.keys() <= parameters.path.keys()
    bind = _message(inputs, fields, spare=spare)
    if message and not is_required(message) and spare:
        bind = _if_given(bind, fields.query, default_of(message))
    if parameters.keys:
        bind = _with_parameters(bind, _merged(parameters, with_body=False))
    return bind


def _message(inputs: Inputs, fields: _UrlFields, *, spare: bool) -> Bind:
    if (message := inputs.message) is None:
        return lambda request: None
    if message.type is bytes:
        return lambda request: request.body
    if isinstance(fields.codec.shape, Record):
        return _merged(fields, with_body=True, nullable=message.optional and spare)
    return _whole_body(inputs.codecs.from_clients.json(message.annotation).decode)


def _with_parameters(bind_message: Bind, bind_parameters: Bind) -> Bind:
    def bind(request: HttpRequest) -> Any:
        request._parameters = bind_parameters(request)
        return bind_message(request)

    return bind


def _if_given(bind_message: Bind, keys: Collection[str], default: Any) -> Bind:
    def bind(request: HttpRequest) -> Any:
        given = request.body or any(key in keys for key in parse_query(request.query_string))
        return bind_message(request) if given else default

    return bind


def _whole_body(decode: Callable[[bytes], Any]) -> Bind:
    def bind(request: HttpRequest) -> Any:
        if not request.body:
            raise ProtocolError("the request needs a JSON body")
        _check_content_type(request)
        return decode(request.body)

    return bind


def _merged(fields: _UrlFields, *, with_body: bool, nullable: bool = False) -> Bind:
    loads, structure = fields.codec.loads, fields.codec.adopt
    from_path, from_query = list(fields.path.values()), fields.query

    def bind(request: HttpRequest) -> Any:
        if with_body and (body := request.body):
            if len(body) > LARGE and not is_held():
                return held_back(bind, request)
            if request._fields.get(b"content-type") != b"application/json":
                _check_content_type(request)
            try:
                data = loads(body)
            except orjson.JSONDecodeError:
                data = parse(body)
            if type(data) is not dict:
                if data is None and nullable:
                    return None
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
