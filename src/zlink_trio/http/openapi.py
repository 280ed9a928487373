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
import orjson

from zlink_trio.codecs import Codecs
from zlink_trio.codecs.base import JSON, RAW
from zlink_trio.codecs.fields import Field
from zlink_trio.codecs.shapes import NoneType, Record, Shape, present
from zlink_trio.codecs.text import text_parser
from zlink_trio.contracts.messages import UNDECLARED
from zlink_trio.http.openapi_schema import Schema, Schemas, own_docstring, unused_name

_WITHOUT_BODY = ("GET", "HEAD", "DELETE")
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
class Operation:
    """One route. ``message`` is ``None`` if it takes none; ``reply`` is ``UNDECLARED`` if raw."""

    method: str
    template: str
    handler: Any
    message: Any
    reply: Any


@attrs.frozen
class Page:
    content_type: str
    body: bytes
    headers: Mapping[str, str] = attrs.Factory(dict)


def openapi_pages(
    operations: Sequence[Operation],
    codecs: Codecs,
    *,
    path: str,
    docs: str | None,
    title: str,
    version: str,
) -> dict[str, Page]:
    """What to serve at ``path``, and at ``docs`` unless that is ``None``."""
    document = _Document(codecs)
    for operation in operations:
        document.add(operation)
    pages = {path: Page(JSON, orjson.dumps(document.finish(title, version)))}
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

    def add(self, operation: Operation) -> None:
        handler = operation.handler
        while isinstance(handler, functools.partial):
            handler = handler.func
        name = getattr(handler, "__name__", type(handler).__name__)
        entry: Schema = {"operationId": unused_name(name, self._ids)}
        self._ids.add(entry["operationId"])
        text = own_docstring(handler) or own_docstring(getattr(handler, "handle", handler))
        summary, _, description = text.partition("\n\n")
        entry |= {"summary": " ".join(summary.split()), "description": description}
        # OpenAPI takes /a/{x} and /a/{y} for one path, so the first spelling stands for both.
        outline = re.sub(r"\{[^}]*\}", "{}", operation.template)
        template = self._templates.setdefault(outline, operation.template)
        entry |= self._input(operation, template)
        error = {"$ref": "#/components/responses/Error"}
        entry["responses"] = self._success(operation.reply) | {"4XX": error, "5XX": error}
        filled = {key: value for key, value in entry.items() if value}
        self._paths.setdefault(template, {})[operation.method.lower()] = filled

    def _success(self, reply: Any) -> Schema:
        if reply is UNDECLARED:
            return {"default": {"description": "As the handler answers.", "content": {"*/*": {}}}}
        empty = {"204": {"description": "Done, with nothing to return."}}
        if reply in (None, NoneType):
            return empty
        if reply is bytes:
            return {"200": {"description": "Success.", "content": {RAW: {}}}}
        shape = self._codecs.json(reply).shape
        content = {JSON: {"schema": self._schemas.of(present(shape))}}
        success: Schema = {"200": {"description": "Success.", "content": content}}
        return success if present(shape) is shape else success | empty

    def _input(self, operation: Operation, template: str) -> Schema:
        is_typed = operation.message not in (None, bytes)
        shape = self._codecs.json(operation.message).shape if is_typed else None
        fields = list(shape.fields) if isinstance(shape, Record) else []
        parameters = []
        for own, shown in zip(*map(_placeholders, (operation.template, template)), strict=True):
            schema: Schema = {"type": "string"}
            for pair in [f for f in fields if own in (f[0].wire_name, f[0].name)][:1]:
                fields.remove(pair)
                schema = self._text_schema(*pair)
            parameters.append({"name": shown, "in": "path", "required": True, "schema": schema})
        if operation.method in _WITHOUT_BODY:
            parameters += [
                {
                    "name": field.wire_name,
                    "in": "query",
                    "required": field.required,
                    "schema": self._text_schema(field, inner),
                }
                for field, inner in fields
                if text_parser(inner)
            ]
            fields = [(f, inner) for f, inner in fields if f.required and not text_parser(inner)]
        return {"parameters": parameters, "requestBody": self._body(operation, shape, fields)}

    def _text_schema(self, field: Field, shape: Shape) -> Schema:
        """A URL says "none" by leaving the parameter out."""
        return self._schemas.of_field(field, present(shape))

    def _body(
        self, operation: Operation, shape: Shape | None, fields: list[tuple[Field, Shape]]
    ) -> Schema | None:
        if shape is None:
            is_raw = operation.reply is UNDECLARED and operation.method not in _WITHOUT_BODY
            return {"content": {RAW: {}}} if is_raw or operation.message is bytes else None
        required = True
        if isinstance(shape, Record):
            if not fields:
                return None
            required = any(field.required for field, _ in fields)
        partial = isinstance(shape, Record) and len(fields) < len(shape.fields)
        schema = self._schemas.of_fields(fields) if partial else self._schemas.of(shape)
        return {"required": required, "content": {JSON: {"schema": schema}}}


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
