"""The OpenAPI 3.1 document of the routes, and the page for trying them."""

from __future__ import annotations

import base64
import functools
import hashlib
import html
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import attrs

from zlink_trio.codecs import Codecs
from zlink_trio.codecs.base import JSON, RAW
from zlink_trio.codecs.fields import Field
from zlink_trio.codecs.json import dump_exactly
from zlink_trio.codecs.shapes import Record, Shape, present
from zlink_trio.codecs.text import text_parser
from zlink_trio.http.openapi_schema import Schema, Schemas, own_docstring, unused_name
from zlink_trio.http.routes import HttpRoute

Fields = list[tuple[Field, Shape]]

_WITHOUT_BODY = ("GET", "DELETE")
_ERROR = {
    "description": "The request failed.",
    "content": {
        JSON: {
            "schema": {
                "type": "object",
                "properties": {"error": {"type": "string"}, "message": {"type": "string"}},
                "required": ["error", "message"],
            }
        }
    },
}


@attrs.frozen
class Page:
    content_type: str
    body: bytes
    headers: Mapping[str, str] = attrs.Factory(dict)


def openapi_pages(
    routes: Sequence[HttpRoute],
    codecs: Codecs,
    *,
    path: str,
    docs: str | None,
    title: str,
    version: str,
) -> dict[str, Page]:
    """What to serve at ``path``, and at ``docs`` unless that is ``None``."""
    document = _Document(codecs)
    for route in routes:
        if not route.builtin:
            document.add(route)
    pages = {path: Page(JSON, dump_exactly(document.finish(title, version)))}
    if docs is not None:
        pages[docs] = _page(path, docs, title)
    return pages


class _Document:
    def __init__(self, codecs: Codecs) -> None:
        self._codecs = codecs
        self._schemas = Schemas()
        self._paths: dict[str, Schema] = {}
        self._templates: dict[str, str] = {}
        self._ids: set[str] = set()

    def finish(self, title: str, version: str) -> Schema:
        return {
            "openapi": "3.1.0",
            "info": {"title": title, "version": version},
            "paths": self._paths,
            "components": {"schemas": self._schemas.components, "responses": {"Error": _ERROR}},
        }

    def add(self, route: HttpRoute) -> None:
        handler = route.handler
        while isinstance(handler, functools.partial):
            handler = handler.func
        name = getattr(handler, "__name__", type(handler).__name__)
        entry: Schema = {"operationId": unused_name(name, self._ids)}
        self._ids.add(entry["operationId"])
        text = own_docstring(handler) or own_docstring(getattr(handler, "handle", handler))
        summary, _, description = text.partition("\n\n")
        entry |= {"summary": " ".join(summary.split()), "description": description}
        # OpenAPI takes /a/{x} and /a/{y} for one path, so the first spelling stands for both.
        outline = re.sub(r"\{[^}]*\}", "{}", route.path)
        template = self._templates.setdefault(outline, route.path)
        entry |= self._input(route, template)
        error = {"$ref": "#/components/responses/Error"}
        entry["responses"] = self._success(route) | {"4XX": error, "5XX": error}
        filled = {key: value for key, value in entry.items() if value}
        self._paths.setdefault(template, {})[route.method.lower()] = filled

    def _success(self, route: HttpRoute) -> Schema:
        if _answers_raw(route):
            return {"default": {"description": "As the handler answers.", "content": {"*/*": {}}}}
        empty: Schema = {"204": {"description": "Done, with nothing to return."}}
        if route.reply_type is None:
            return empty
        content: Schema = {RAW: {}}
        if route.reply_type is not bytes:
            content = {JSON: {"schema": self._schemas.of(self._shape(route.reply_type))}}
        success = {"200": {"description": "Success.", "content": content}}
        nullable = self._codecs.json(route.reply_type).shape is not self._shape(route.reply_type)
        return success | empty if route.may_return_none or nullable else success

    def _shape(self, tp: Any) -> Shape:
        return present(self._codecs.json(tp).shape)

    def _fields(self, tp: Any) -> Fields:
        shape = self._shape(tp)
        return list(shape.fields) if isinstance(shape, Record) else []

    def _input(self, route: HttpRoute, template: str) -> Schema:
        in_url, fields = self._fields(route.parameters_type), self._fields(route.message_type)
        parameters = []
        for own, shown in zip(route.placeholders, _placeholders(template), strict=True):
            schema: Schema = {"type": "string"}
            for pairs in (fields, in_url):
                for pair in [f for f in pairs if own in (f[0].wire_name, f[0].name)][:1]:
                    pairs.remove(pair)
                    schema = self._text_schema(*pair)
            parameters.append({"name": shown, "in": "path", "required": True, "schema": schema})
        if route.method in _WITHOUT_BODY:
            in_url += [(field, inner) for field, inner in fields if text_parser(inner)]
            fields = [(f, inner) for f, inner in fields if f.required and not text_parser(inner)]
        parameters += [
            {
                "name": field.wire_name,
                "in": "query",
                "required": field.required and not route.message_is_optional,
                "schema": self._text_schema(field, inner),
            }
            for field, inner in in_url
        ]
        return {"parameters": parameters, "requestBody": self._body(route, fields)}

    def _text_schema(self, field: Field, shape: Shape) -> Schema:
        """A URL says "none" by leaving the parameter out."""
        return self._schemas.of_field(field, present(shape))

    def _body(self, route: HttpRoute, fields: Fields) -> Schema | None:
        if route.message_type is bytes:
            return {"content": {RAW: {}}}
        if route.message_type is None:
            is_raw = _answers_raw(route) and route.method not in _WITHOUT_BODY
            return {"content": {RAW: {}}} if is_raw else None
        shape, required = self._shape(route.message_type), not route.message_is_optional
        if isinstance(shape, Record):
            if not fields:
                return None
            required = required and any(field.required for field, _ in fields)
        partial = isinstance(shape, Record) and len(fields) < len(shape.fields)
        schema = self._schemas.of_fields(fields) if partial else self._schemas.of(shape)
        return {"required": required, "content": {JSON: {"schema": schema}}}


def _answers_raw(route: HttpRoute) -> bool:
    return route.reply_type is None and route.may_return_response


def _placeholders(template: str) -> list[str]:
    return re.findall(r"\{([^}]*)\}", template)


def _page(path: str, docs: str, title: str) -> Page:
    markup, style, script = (
        resources.files(__package__).joinpath(f"openapi_page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    # Relative, so that the page also works behind a proxy that adds a prefix.
    root = "./" + "../" * (docs.count("/") - 1)
    body = markup.format(
        title=html.escape(title),
        root=html.escape(root),
        document=html.escape(root + path.lstrip("/")),
        style=style,
        script=script,
    )
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
    )
    return Page("text/html; charset=utf-8", body.encode(), {"Content-Security-Policy": policy})


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
